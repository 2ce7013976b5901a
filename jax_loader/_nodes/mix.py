"""`mix`: an endless blend in which each child cycles through its own epochs.

The children are the leaves of a balanced tree. Of the first `n` rows that reach a fork, its left side gets `n` times
its share, rounded. So a child is never further from its quota than half a row for each fork above it.
"""

from __future__ import annotations

import bisect
import functools
import math
import struct
from collections.abc import Mapping
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.checks import whole_number
from jax_loader._base.columns import Indices, Kind
from jax_loader._plan.graph import by_name, common_fields
from jax_loader._plan.node import BeforeTheStart, Node, Stream, scoped_inputs
from jax_loader._plan.rows import RowRange, Rows, chain, gather
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor

_LOW = 2**32 - 1


class _MixState(NamedTuple):
    """What the cursor remembers."""

    since: int  # The row at which these weights came into force.
    edited: int  # The row at which a user last changed weights or children. What came before cannot be worked out.
    weights: tuple[float, ...]

    def pack(self) -> bytes:
        return struct.pack(f"<2Q{len(self.weights)}d", self.since, self.edited, *self.weights)

    @staticmethod
    def of(cursor: Cursor) -> _MixState:
        since, edited, *weights = struct.unpack(f"<2Q{len(cursor.children)}d", cursor.extra)
        return _MixState(since, edited, tuple(weights))


class Mix(Stream):
    kind = "mix"
    endless = True

    def __init__(self, children: Mapping[str, Node], weights: Any) -> None:
        self.children = by_name(children, "mix")
        for name, child in self.children.items():
            if child.indexed and child.length() == 0:
                raise ValueError(f"mix's source {name!r} is empty. Leave it out")
        if weights is None:
            weights = dict.fromkeys(self.children, 1)
        if not isinstance(weights, Mapping):
            raise TypeError(
                'weights must be a dict by name, such as {"a": 0.7, "b": 0.3}, or a schedule of such dicts by row, '
                f"such as {{row: weights_at(row) for row in range(0, 10**8, 10**6)}}, not a {type(weights).__name__}"
            )
        scheduled = weights and all(isinstance(value, Mapping) for value in weights.values())
        by_row = weights if scheduled else {0: weights}
        schedule = {whole_number("A schedule's row", row): own for row, own in by_row.items()}
        if 0 not in schedule:
            raise ValueError(f"A schedule of weights must begin at row 0, not at {min(schedule)}")
        self._turns = sorted(schedule)
        self._weights = [self._normalised(schedule[row]) for row in self._turns]
        self.tunables = tuple(zip(self._turns, self._weights, strict=True))

    def _normalised(self, weights: Mapping[str, Any]) -> tuple[float, ...]:
        if set(weights) != set(self.children):
            raise ValueError(f"weights must name exactly the sources {list(self.children)}, not {list(weights)}")
        for name, weight in weights.items():
            if not (isinstance(weight, Real) or getattr(weight, "shape", None) == ()) or not 0 <= weight < math.inf:
                raise ValueError(f"The weight of {name!r} must be a finite number, zero or more, not {weight!r}")
        if not (total := math.fsum(weights.values())):
            raise ValueError("mix's weights are all zero. At least one must be positive")
        return tuple(float(weights[name]) / total for name in self.children)

    def label(self) -> str:
        shares = ", ".join(f"{name}={weight:.3g}" for name, weight in zip(self.children, self._weights[0], strict=True))
        return f"mix({shares}{f', and {len(self._turns) - 1} later' if self._turns[1:] else ''})"

    def fields(self) -> Mapping[str, Kind] | None:
        return common_fields(self)

    def is_valid(self, cursor: Cursor) -> bool:
        if cursor.epoch or len(cursor.extra) != 16 + 8 * len(cursor.children):
            return False
        since, edited, weights = _MixState.of(cursor)
        return edited <= since <= cursor.offset and all(0 <= weight <= 1 for weight in weights) and any(weights)

    def start(self, scope: Scope) -> Cursor:
        return super().start(scope)._replace(extra=self._scheduled(0, 0).pack())

    def apply_tunables(self, scope: Scope, cursor: Cursor) -> Cursor:
        cursor = super().apply_tunables(scope, cursor)
        unchanged = _MixState.of(cursor).weights == self._scheduled(cursor.offset, 0).weights
        return cursor if unchanged else self.after_input_change(scope, cursor)

    def after_input_change(self, scope: Scope, cursor: Cursor) -> Cursor:
        return cursor._replace(extra=self._scheduled(cursor.offset, cursor.offset).pack())

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        if epoch:
            raise ValueError("A mixture is endless and stays in epoch 0. Give it epochs with .take(n)")
        return self.skip(scope, cursor, -cursor.offset)

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        spans, end = [], cursor.offset + count
        while cursor.offset < end:
            span, cursor = self._take_steady(scope, cursor, self._next_turn(cursor.offset, end))
            spans.append(span)
        return chain(spans), cursor

    def _take_steady(self, scope: Scope, cursor: Cursor, end: int) -> tuple[RowRange, Cursor]:
        blend, spans, after = _MixState.of(cursor), {}, list(cursor.children)
        shares = self._shares(blend, cursor.offset, end)
        for at, (name, child) in enumerate(self.children.items()):
            if shares[at]:
                spans[at], after[at] = child.cycle(scope.child(name), after[at], shares[at])

        def at_rows(rows: Indices, attempt: int) -> Rows:
            which, given = assign_rows(blend.weights, cursor.offset - blend.since, rows)
            return gather(which, lambda child, own: spans[child].at(given[own], attempt))

        return RowRange(end - cursor.offset, at_rows), Cursor(0, end, self._arrived(blend, end).pack(), tuple(after))

    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        blend, row, end = _MixState.of(cursor), cursor.offset, cursor.offset + count
        if end < 0:
            raise BeforeTheStart
        if end < blend.edited:
            raise ValueError(
                f"The mixture's weights or sources were changed at row {blend.edited}, and the state does not keep the "
                "old ones. To go back further, seek from an earlier checkpoint with the loader that wrote it"
            )
        moves = [0] * len(self.children)
        while row != end:
            if end < row == blend.since:
                blend = self._scheduled(row - 1, blend.edited)
            stop = self._next_turn(row, end) if row < end else max(end, blend.since)
            moves = [so_far + more for so_far, more in zip(moves, self._shares(blend, row, stop), strict=True)]
            row, blend = stop, self._arrived(blend, stop)
        parts = zip(scoped_inputs(self, scope), cursor.children, moves, strict=True)
        children = tuple(child.skip(inner, own, move) if move else own for (child, inner), own, move in parts)
        return Cursor(0, end, blend.pack(), children)

    @staticmethod
    def _shares(blend: _MixState, start: int, stop: int) -> list[int]:
        before, after = (quotas(blend.weights, row - blend.since) for row in (start, stop))
        return [late - early for early, late in zip(before, after, strict=True)]

    def _scheduled(self, row: int, edited: int) -> _MixState:
        turn = bisect.bisect_right(self._turns, row) - 1
        return _MixState(max(self._turns[turn], edited), edited, self._weights[turn])

    def _arrived(self, blend: _MixState, row: int) -> _MixState:
        due = self._scheduled(row, blend.edited)
        return due if due.since == row > blend.since else blend

    def _next_turn(self, row: int, end: int) -> int:
        turn = bisect.bisect_right(self._turns, row)
        return min(end, self._turns[turn]) if turn < len(self._turns) else end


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


def quotas(weights: tuple[float, ...], rows: int) -> list[int]:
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


def assign_rows(weights: tuple[float, ...], first: int, rows: Indices) -> tuple[Indices, Indices]:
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
