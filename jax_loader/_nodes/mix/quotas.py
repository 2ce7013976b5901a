"""Which child gives each row of a mixture. The order is frozen.

The children are the leaves of a balanced tree. Of the first `n` rows that reach a fork, its left side gets `n` times
its share, rounded. So a child is never further from its quota than half a row for each fork above it.
"""

import functools
import itertools
from fractions import Fraction

import numpy as np

from jax_loader._base.columns import Indices

_LOW = 2**32 - 1


class QuotaTree:
    """Nodes are numbered: first the children, then the forks, each before those beneath it."""

    def __init__(self, weights: tuple[float, ...]) -> None:
        used = [at for at, weight in enumerate(weights) if weight > 0]
        sums = [Fraction(0), *itertools.accumulate(Fraction(weights[at]) for at in used)]
        self._children, self._forks = len(weights), list[tuple[int, int, int]]()

        def build(start: int, stop: int) -> int:
            if stop - start == 1:
                return used[start]
            at, middle = len(self._forks), start + (stop - start) // 2
            self._forks.append((0, 0, 0))
            share = round((sums[middle] - sums[start]) / (sums[stop] - sums[start]) * 2**64)  # The left side's.
            self._forks[at] = share, build(start, middle), build(middle, stop)
            return self._children + at

        self._root = build(0, len(used))
        table = [(share >> 32, share & _LOW, left, right) for share, left, right in self._forks]
        self._table = np.array(table, np.int64).reshape(-1, 4).T
        self._descent = functools.lru_cache(8)(self._descend)

    def _descend(self, rows: int) -> tuple[list[int], np.ndarray]:
        """How many of the first `rows` rows each child gives, and what each fork's rounding leaves over."""
        counts, remainders = [0] * (self._children + len(self._forks)), []
        counts[self._root] = rows
        for at, (share, left, right) in enumerate(self._forks, self._children):
            counts[left], remainder = divmod(counts[at] * share + 2**63, 2**64)
            counts[right] = counts[at] - counts[left]
            remainders.append(remainder)
        return counts[: self._children], np.array(remainders, np.uint64)

    def shares(self, start: int, stop: int) -> list[int]:
        """How many of these rows each child gives."""
        return [late - early for early, late in zip(self._descent(start)[0], self._descent(stop)[0], strict=True)]

    def assign(self, first: int, rows: Indices) -> tuple[Indices, Indices]:
        """For the rows `first + rows`: the child, and how many rows it has given since row `first`."""
        node, given, remainders = np.full_like(rows, self._root), rows.copy(), self._descent(first)[1]
        while (own := np.flatnonzero(node >= self._children)).size:
            fork, passed = node[own] - self._children, given[own]
            (high, low, left, right), remainder = self._table[:, fork], remainders[fork]
            # (remainder + n * share) >> 64, in halves that cannot overflow.
            steps = np.stack([passed, passed + 1])
            carry = (steps * low + (remainder & _LOW).view(np.int64)) >> 32
            before, after = (steps * high + (remainder >> 32).view(np.int64) + carry) >> 32
            node[own], given[own] = np.where(after > before, (left, before), (right, passed - before))
        return node, given


class RunQuotas:
    """The same turns, each of which gives `run` rows in place of one."""

    def __init__(self, turns: QuotaTree, run: int) -> None:
        self._turns, self._run = turns, run

    def shares(self, start: int, stop: int) -> list[int]:
        shares = [turns * self._run for turns in self._turns.shares(start // self._run, stop // self._run)]
        shares[self._giver(start)] -= start % self._run
        shares[self._giver(stop)] += stop % self._run
        return shares

    def assign(self, first: int, rows: Indices) -> tuple[Indices, Indices]:
        turn, begun = divmod(first, self._run)
        turns, within = np.divmod(rows + begun, self._run)
        child, given = self._turns.assign(turn, turns)
        return child, given * self._run + within - begun * (child == self._giver(first))

    def _giver(self, row: int) -> int:
        return int(self._turns.assign(row // self._run, np.zeros(1, np.int64))[0][0])


@functools.lru_cache(maxsize=256)
def quotas(weights: tuple[float, ...], run: int) -> QuotaTree | RunQuotas:
    return QuotaTree(weights) if run == 1 else RunQuotas(QuotaTree(weights), run)
