"""A mixture's cursor: its weights, their schedule, and each child's place."""

from __future__ import annotations

import bisect
import functools
import math
import struct
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from jax_loader._base.checks import whole_number
from jax_loader._base.columns import Kind
from jax_loader._base.errors import StateMismatchError
from jax_loader._nodes.joining import in_agreement
from jax_loader._nodes.mix.children import Children
from jax_loader._nodes.mix.quotas import quotas
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.graph import by_name, common_fields
from jax_loader._plan.node import BeforeTheStart, Node, Stream, scoped_inputs
from jax_loader._plan.rows import RowRange, chain
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor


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
    traits = Traits(selects=True)
    endless = True

    def __init__(self, children: Mapping[str, Node], weights: Any, unify_classes: bool = True) -> None:
        self.children = in_agreement(by_name(children, "mix"), "mix", unify_classes)
        self._run = self.facts().run  # It takes so many rows at a time from a child.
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
        schedule = {row + -row % self._run: schedule[row] for row in sorted(schedule)}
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

    def signature(self) -> str:
        return "mix" if self._run == 1 else f"mix(runs of {self._run})"

    def facts(self) -> Facts:
        return (facts := super().facts()).but(overlap=facts.overlap or "mix", repeats=True, starts="mix")

    @property
    def changed_default(self) -> str | None:
        return "Pass keep_runs=False to group, so that mix takes single rows from it" if self._run > 1 else None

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
        if cursor.offset % self._run:
            raise StateMismatchError(
                f"A mixture's weights and sources can change only between its runs of {self._run} rows, and this state "
                f"stands at row {cursor.offset:,}. Restore a checkpoint from a multiple of {self._run} rows"
            )
        return cursor._replace(extra=self._scheduled(cursor.offset, cursor.offset).pack())

    def with_new_children(self, cursor: Cursor, new: Sequence[bool]) -> Cursor | None:
        """They have no weight until the new weights apply, which a `pack` after it puts off to its next window."""
        if len(cursor.extra) != 16 + 8 * new.count(False):
            return None
        old = iter(struct.unpack_from(f"<{new.count(False)}d", cursor.extra, 16))
        return cursor._replace(
            extra=cursor.extra[:16] + struct.pack(f"<{len(new)}d", *(0 if it else next(old) for it in new))
        )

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
        # Only the latest seed's are kept, since a loader may be given any number of seeds.
        children = scope.runtime.scratch((scope.path, self.kind), lambda: functools.lru_cache(2)(Children))(self, scope)
        blend = _MixState.of(cursor)
        tree, first = quotas(blend.weights, self._run), cursor.offset - blend.since
        locate, after = children.take(cursor.children, tree.shares(first, end - blend.since))
        span = RowRange(end - cursor.offset, lambda rows, attempt: locate(*tree.assign(first, rows), attempt))
        return span, Cursor(0, end, self._arrived(blend, end).pack(), after)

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
            shares = quotas(blend.weights, self._run).shares(row - blend.since, stop - blend.since)
            moves = [so_far + more for so_far, more in zip(moves, shares, strict=True)]
            row, blend = stop, self._arrived(blend, stop)
        parts = zip(scoped_inputs(self, scope), cursor.children, moves, strict=True)
        children = tuple(child.skip(inner, own, move) if move else own for (child, inner), own, move in parts)
        return Cursor(0, end, blend.pack(), children)

    def _scheduled(self, row: int, edited: int) -> _MixState:
        turn = bisect.bisect_right(self._turns, row) - 1
        return _MixState(max(self._turns[turn], edited), edited, self._weights[turn])

    def _arrived(self, blend: _MixState, row: int) -> _MixState:
        due = self._scheduled(row, blend.edited)
        return due if due.since == row > blend.since else blend

    def _next_turn(self, row: int, end: int) -> int:
        turn = bisect.bisect_right(self._turns, row)
        return min(end, self._turns[turn]) if turn < len(self._turns) else end
