"""`repeat_each`: each row several times running."""

from dataclasses import dataclass
from typing import cast

import jax
import numpy as np

from jax_loader._base.checks import whole_number
from jax_loader._base.columns import Columns, Indices, Wanted, pick
from jax_loader._base.errors import StateMismatchError
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.growth import Growth
from jax_loader._plan.indexed import Indexed
from jax_loader._plan.node import Node, Stream
from jax_loader._plan.resuming import PlaceLost, Resumed
from jax_loader._plan.rows import Origins, RowRange, Rows, chain
from jax_loader._plan.scope import Scope, TraceScope
from jax_loader._plan.stage import split_stages, with_stages
from jax_loader._state.cursor import Cursor


def repeated(node: Node, copies: int, keep_runs: bool) -> Node:
    copies = whole_number("repeat_each's n", copies, 1, 2**20)
    return node if copies == 1 else (_IndexedRepeat if node.indexed else _StreamRepeat)(node, copies, keep_runs)


class _Repeat(Node):
    kind = "repeat_each"
    upstream: Node

    def __init__(self, upstream: Node, copies: int, keep_runs: bool) -> None:
        self.upstream, self.endless, self._copies, self._keep_runs = upstream, upstream.endless, copies, keep_runs

    def signature(self) -> str:
        return f"repeat_each({self._copies})"

    def facts(self) -> Facts:
        facts, copies = self.upstream.facts().at_rows(lambda offsets: offsets // self._copies), self._copies
        return facts.but(
            overlap=facts.overlap or self.kind,
            repeats=True,
            starts=self.kind,
            run=facts.run * copies if self._keep_runs or facts.run > 1 else 1,
            copies=facts.copies * copies if self._keep_runs else 1,
            chunk_rows=facts.chunk_rows and facts.chunk_rows * copies,
        )


class _IndexedRepeat(_Repeat, Indexed):
    traits = Traits(traceable=True, selects=True, passes_columns=True)

    def length(self) -> int:
        return (self.upstream.length() or 0) * self._copies

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        first, which = _runs(offsets := offsets // self._copies, epochs)
        return _Copies(self.upstream.locate(scope, epochs[first], offsets[first]), which)

    def places_of(self, scope: Scope, growth: Growth, epoch: int, inner: Indices) -> Indices:
        return (inner[:, None] * self._copies + np.arange(self._copies)).reshape(-1)

    def trace(self, scope: TraceScope, offsets: jax.Array, wanted: Wanted) -> Columns:
        return self.upstream.trace(scope, offsets // self._copies, wanted)


class _StreamRepeat(_Repeat, Stream):
    """Its upstream's cursor rests on a row until the last copy of that row has been taken."""

    traits = Traits(selects=True, passes_columns=True)

    def length(self) -> int | None:
        return (length := self.upstream.length()) and length * self._copies

    def as_index(self, *, build: bool = True) -> Node | None:
        return (inner := self.upstream.as_index(build=build)) and _IndexedRepeat(inner, self._copies, self._keep_runs)

    def is_valid(self, cursor: Cursor) -> bool:
        return cursor == self._at(cursor.children[0], cursor.offset % self._copies)

    def realigned(self, scope: Scope, cursor: Cursor) -> Cursor:
        if (inner := cursor.children[0]).offset:
            self._refuse_within_run(cursor)
        return self._at(inner, 0)

    def _refuse_within_run(self, cursor: Cursor) -> None:
        if cursor.offset % self._copies:
            raise StateMismatchError(
                f"The steps before {self.label()} can change only between its runs, and this state stands at row "
                f"{cursor.offset:,}. Restore a checkpoint from a multiple of {self._copies} rows"
            )

    def earlier_index(self) -> Node | None:
        stages, owner = split_stages(self.upstream)
        if not owner.traits.adopts or owner.upstream is None or not owner.upstream.indexed:
            return None
        chain = with_stages(owner.upstream, stages)
        return _IndexedRepeat(chain, self._copies, self._keep_runs)

    def adopt(self, scope: Scope, name: str, inner: Resumed, held: int) -> Resumed:
        if held or inner.cursor.extra:
            raise PlaceLost(f"{self.label()} cannot take a new exclude under pack, or in an epoch that has grown")
        rows = inner.cursor._replace(offset=inner.cursor.offset // self._copies)
        found = cast(Stream, split_stages(self.upstream)[1]).adopt(scope, name, inner._replace(cursor=rows), 0)
        self._refuse_within_run(inner.cursor)
        return found._replace(cursor=self._at(found.cursor, 0))

    def apply_tunables(self, scope: Scope, cursor: Cursor) -> Cursor:
        tuned = super().apply_tunables(scope, cursor)
        return cursor if tuned == cursor else self.realigned(scope, tuned)

    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        rows, given = divmod(cursor.offset % self._copies + count, self._copies)
        return self._at(self.upstream.skip(scope, cursor.children[0], rows) if rows else cursor.children[0], given)

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        inner, begun, spans = cursor.children[0], cursor.offset % self._copies, []
        finished, given = divmod(begun + count, self._copies)
        if finished:
            span, inner = self.upstream.take(scope, inner, finished)
            spans.append(span)
        if inner.epoch != cursor.epoch:
            count, given = spans[0].size * self._copies - begun, 0
        if given:
            spans.append(self.upstream.take(scope, inner, 1)[0])
        originals = chain(spans)

        def at(rows: Indices, attempt: int) -> Rows:
            first, which = _runs(rows := (rows + begun) // self._copies)
            return _Copies(originals.at(rows[first], attempt), which)

        return RowRange(count, at), self._at(inner, given)

    def _at(self, inner: Cursor, given: int) -> Cursor:
        return Cursor(inner.epoch, inner.offset * self._copies + given, b"", (inner,))


def _runs(*keys: Indices) -> tuple[Indices, Indices]:
    """The first row of each run of equal keys, and the run of each row."""
    new = np.ones(len(keys[0]), bool)
    new[1:] = np.any([own[1:] != own[:-1] for own in keys], axis=0)
    return np.flatnonzero(new), new.cumsum() - 1


@dataclass
class _Copies(Rows):
    """Each original is read and mapped once."""

    originals: Rows
    which: Indices

    def __len__(self) -> int:
        return len(self.which)

    def pick(self, rows: Indices | slice) -> Rows:
        first, which = _runs(kept := self.which[rows])
        return _Copies(self.originals.pick(kept[first]), which)

    def read(self, wanted: Wanted) -> Columns:
        return {name: pick(column, self.which) for name, column in self.originals.read(wanted).items()}

    def origins(self) -> list[Origins]:
        return list(map(self.originals.origins().__getitem__, self.which.tolist()))

    def by_path(self) -> list[tuple[str, Indices]]:
        return [(path, np.flatnonzero(np.isin(self.which, own))) for path, own in self.originals.by_path()]

    def lengths(self, field: str) -> Indices | None:
        return None if (found := self.originals.lengths(field)) is None else found[self.which]
