"""A mixture's cursor: its weights, their schedule, and each child's place."""

from __future__ import annotations

import bisect
import functools
import math
import operator
import struct
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from jax_loader._base.checks import whole_number
from jax_loader._base.columns import Indices, Kind
from jax_loader._base.errors import StateMismatchError
from jax_loader._nodes.joining import in_agreement
from jax_loader._nodes.mix.blend import Blend
from jax_loader._nodes.mix.children import Children, Locate, child_scopes
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.graph import by_name, common_fields
from jax_loader._plan.growth import rows_given
from jax_loader._plan.node import BeforeTheStart, Node, Stream, scoped_inputs
from jax_loader._plan.resuming import Change, PlaceLost, Resumed, Resuming, combined
from jax_loader._plan.rows import RowRange, Rows, chain
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor, digest
from jax_loader._state.table import damaged

_NO_TURNS = 1


class Mix(Stream):
    kind = "mix"
    traits = Traits(selects=True, adopts=True)
    endless = True

    tunables: tuple[tuple[int, tuple[float, ...]], ...]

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
        return not cursor.epoch and _blend(cursor).is_valid(cursor.offset)

    def start(self, scope: Scope) -> Cursor:
        return self._cursor(scope, 0, Blend(0, 0, self._weights[0]), super().start(scope).children)

    def apply_tunables(self, scope: Scope, cursor: Cursor) -> Cursor:
        blend, row = _blend(cursor), cursor.offset
        if blend.frozen or blend.weights != self._scheduled(blend, row).weights:
            if row % self._run:
                raise StateMismatchError(
                    f"A mixture's weights and sources can change only between its runs of {self._run} rows, and this "
                    f"state stands at row {row:,}. Restore a checkpoint from a multiple of {self._run} rows"
                )
            blend = self._scheduled(Blend(row, row, (), heir=blend.heir), row)
        parts = zip(child_scopes(self, scope, blend.heir), cursor.children, strict=True)
        return self._cursor(scope, row, blend, tuple(it.apply_tunables(inner, own) for (it, inner), own in parts))

    def resume(self, scope: Scope, resuming: Resuming) -> Resumed:
        saved, held, row = resuming.saved, resuming.held, resuming.saved.cursor.offset
        try:
            old = Blend.of(saved.cursor.extra, len(saved.children))
        except struct.error:
            old = Blend(0, 0, ())
        if not old.is_valid(row):
            raise damaged("a mixture's weights are not valid")
        numbers = {digest(name): at for at, name in enumerate(self.children)}
        now = [numbers.get(child.name, -1) for child in saved.children]  # Each stored child's number today.
        rescheduled = (
            held > 0
            and saved.version > 1
            and not old.frozen
            and max(old.turns, _NO_TURNS) != max(self._upcoming(scope, row), _NO_TURNS)
        )
        blend = self._rearranged(old, now, freeze=rescheduled or now != list(range(len(self.children))))
        counts, planned = self._shares(blend, row, row + held), blend
        inputs = resuming.inputs(counts, [inner for _, inner in child_scopes(self, scope, blend.heir)])
        kept = [-1 if own.change is Change.RESTARTED else at for at, own in enumerate(inputs)]
        blend = self._rearranged(blend, kept, freeze=-1 in kept)
        if held and blend.frozen and not old.frozen and old.turns > _NO_TURNS:
            raise PlaceLost("its schedule changed the weights inside the window that pack has begun")
        gone, lost = None, [own.gone_among(count) for own, count in zip(inputs, counts, strict=True)]
        if planned.ghosts or any(own.any() for own in lost):
            gone = (which := self._turns_of(planned, row, held)) < 0
            for at, own in enumerate(lost):
                gone[which == at] = own
        cursor = self._cursor(scope, row, blend, ())
        changed = Change(blend[2:4] + blend[6:] != old[2:4] + old[6:])
        return combined(cursor, list(self.children), inputs, changed)._replace(gone=gone)

    def _rearranged(self, blend: Blend, now: Sequence[int], *, freeze: bool) -> Blend:
        """The same turns, where the blend's child `i` is today's `now[i]`, or -1 if it is lost."""
        if not freeze:
            return blend
        weights, ghosts, passed = [0.0] * len(self.children), list[tuple[int, float]](), 0
        for child, weight in blend.slots():
            if child >= 0 and now[child] >= 0:
                weights[now[child]], passed = weight, now[child] + 1
            elif weight:
                ghosts.append((passed + len(ghosts), weight))
        heir = now[blend.heir] if blend.heir >= 0 else -1
        return Blend(blend.since, blend.edited, tuple(weights), True, heir, 0, tuple(ghosts))

    def _shares(self, blend: Blend, row: int, end: int) -> list[int]:
        """How many of these rows each child gives."""
        totals = [0] * len(self.children)
        for own, start, stop in self._stretches(blend, row, end):
            totals = list(map(operator.add, totals, own.quotas(self._run).shares(start - own.since, stop - own.since)))
        return totals

    def _turns_of(self, blend: Blend, row: int, count: int) -> Indices:
        """The child that gives each of the next rows."""
        stretches = self._stretches(blend, row, row + count)
        parts = [
            it.quotas(self._run).assign(start - it.since, np.arange(stop - start))[0] for it, start, stop in stretches
        ]
        return np.concatenate([np.arange(0), *parts])

    def adopt(self, scope: Scope, name: str, inner: Resumed, held: int) -> Resumed:
        heir, child, cursor = list(self.children).index(name), self.children[name], inner.cursor
        # Counting on from the source's own rows keeps their random numbers from coming again.
        row = rows_given(child, cursor) if child.indexed else cursor.epoch * (child.length() or 0) + cursor.offset
        row += -row % self._run
        blend = Blend(row, row, tuple(float(it == name) for it in self.children), True, heir)
        inputs = scoped_inputs(self, scope)
        children = tuple(cursor if at == heir else it.start(own) for at, (it, own) in enumerate(inputs))
        paths = {old: f"{name}/{new}" for old, new in inner.paths.items()}
        return inner._replace(cursor=self._cursor(scope, row, blend, children), change=Change.KEPT, paths=paths)

    def input_scopes(self, scope: Scope, cursor: Cursor) -> list[Scope]:
        return [inner for _, inner in child_scopes(self, scope, _blend(cursor).heir)]

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        if epoch:
            raise ValueError("A mixture is endless and stays in epoch 0. Give it epochs with .take(n)")
        return self.skip(scope, cursor, -cursor.offset)

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        blend, cursors, spans, end = _blend(cursor), cursor.children, [], cursor.offset + count
        # Only the latest seed's are kept, since a loader may be given any number of seeds.
        children = scope.runtime.scratch((scope.path, self.kind), lambda: functools.lru_cache(2)(Children))
        for blend, start, stop in self._stretches(blend, cursor.offset, end):  # noqa: B020
            tree, first = blend.quotas(self._run), start - blend.since
            locate, cursors = children(self, scope, blend.heir).take(cursors, tree.shares(first, stop - blend.since))
            spans.append(RowRange(stop - start, functools.partial(_located, locate, tree, first)))
        return chain(spans), self._cursor(scope, end, self._arrived(blend, end), cursors)

    def _stretches(self, blend: Blend, row: int, end: int) -> Iterator[tuple[Blend, int, int]]:
        """Each stretch of rows between two changes in the schedule."""
        while row < end:
            turn = len(self._turns) if blend.frozen else bisect.bisect_right(self._turns, row)
            stop = min(end, self._turns[turn]) if turn < len(self._turns) else end
            yield blend, row, stop
            row, blend = stop, self._arrived(blend, stop)

    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        blend, row, end = _blend(cursor), cursor.offset, cursor.offset + count
        if end < 0:
            raise BeforeTheStart
        if end < blend.edited:
            raise ValueError(
                f"The mixture's weights or sources were changed at row {blend.edited}, and the state does not keep the "
                "old ones. To go back further, seek from an earlier checkpoint with the loader that wrote it"
            )
        low, high = sorted((row, end))
        if end < blend.since:
            blend = self._scheduled(blend, end)
        moves, due = self._shares(blend, low, high), self._scheduled(blend, end)
        arrived = due if due.since > max(low, blend.since) and not blend.frozen else blend
        parts = zip(child_scopes(self, scope, blend.heir), cursor.children, moves, strict=True)
        sign = 1 if count > 0 else -1
        children = tuple(child.skip(inner, own, sign * move) if move else own for (child, inner), own, move in parts)
        return self._cursor(scope, end, arrived, children)

    def _scheduled(self, blend: Blend, row: int) -> Blend:
        turn = bisect.bisect_right(self._turns, row) - 1
        return Blend(max(self._turns[turn], blend.edited), blend.edited, self._weights[turn], False, blend.heir)

    def _arrived(self, blend: Blend, row: int) -> Blend:
        due = self._scheduled(blend, row)
        return due if due.since == row > blend.since and not blend.frozen else blend

    def _upcoming(self, scope: Scope, row: int) -> int:
        """`Blend.turns`. It is 0 only where no window can hold a change, so that a state keeps its size."""
        if not scope.window or not self._turns[1:]:
            return 0
        first, last = (bisect.bisect_right(self._turns, it) for it in (row, row + scope.window - 1))
        return max(digest(repr(self.tunables[first:last])), _NO_TURNS + 1) if first < last else _NO_TURNS

    def _cursor(self, scope: Scope, row: int, blend: Blend, children: tuple[Cursor, ...]) -> Cursor:
        turns = 0 if blend.frozen else self._upcoming(scope, row)
        return Cursor(0, row, (blend if turns == blend.turns else blend._replace(turns=turns)).pack(), children)


def _blend(cursor: Cursor) -> Blend:
    return Blend.of(cursor.extra, len(cursor.children))


def _located(locate: Locate, tree: Any, first: int, rows: Indices, attempt: int) -> Rows:
    which, given = tree.assign(first, rows)
    return locate(which, given, attempt)
