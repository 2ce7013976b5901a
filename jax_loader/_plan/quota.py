"""Which child of a mixture gives each row, in closed form. The order is frozen.

The children are the leaves of a balanced tree. Of the first `n` rows that reach a fork, its left side gets `n` times
its share, rounded. So a child is never further from its quota than half a row for each fork above it.
"""

from __future__ import annotations

import functools
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jax_loader._base.columns import Indices

_LOW = 2**32 - 1


class _Fork(NamedTuple):
    share: int  # The left side's, out of 2**64.
    left: _Fork | int
    right: _Fork | int


@functools.lru_cache(maxsize=256)
def _tree(weights: tuple[float, ...]) -> _Fork | int:
    def build(children: list[int]) -> _Fork | int:
        if len(children) == 1:
            return children[0]
        left, right = children[: len(children) // 2], children[len(children) // 2 :]
        share = sum(Fraction(weights[at]) for at in left) / sum(Fraction(weights[at]) for at in children)
        return _Fork(round(share * 2**64), build(left), build(right))

    return build([at for at, weight in enumerate(weights) if weight > 0])


def counts(weights: tuple[float, ...], rows: int) -> list[int]:
    """How many of the first `rows` rows each child gives."""
    result = [0] * len(weights)
    pending = [(_tree(weights), rows)]
    while pending:
        fork, rows = pending.pop()
        if isinstance(fork, int):
            result[fork] = rows
        else:
            left = (rows * fork.share + 2**63) >> 64
            pending += [(fork.left, left), (fork.right, rows - left)]
    return result


def assign(weights: tuple[float, ...], first: int, rows: Indices) -> tuple[Indices, Indices]:
    """For the rows `first + rows`: the child, and how many rows it has given since row `first`."""
    child, given = np.empty_like(rows), np.empty_like(rows)
    pending = [(_tree(weights), first, np.arange(len(rows)), rows)]
    while pending:
        fork, first, own, rows = pending.pop()
        if isinstance(fork, int):
            child[own], given[own] = fork, rows
        elif own.size:
            left_first, remainder = divmod(first * fork.share + 2**63, 2**64)
            # (remainder + n * share) >> 64, in halves that cannot overflow.
            steps = np.stack([rows, rows + 1])
            carry = (steps * (fork.share & _LOW) + (remainder & _LOW)) >> 32
            before, after = (steps * (fork.share >> 32) + (remainder >> 32) + carry) >> 32
            left = after > before
            pending.append((fork.left, left_first, own[left], before[left]))
            pending.append((fork.right, first - left_first, own[~left], (rows - before)[~left]))
    return child, given
