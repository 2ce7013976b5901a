"""A stream with a copy of one chain for each stripe of the batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from jax_loader._base.columns import Kind
from jax_loader._nodes.stripes.share import stripe_scope
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.graph import inputs
from jax_loader._plan.node import BeforeTheStart, Node, Stream
from jax_loader._plan.permutation import Stripes
from jax_loader._plan.resuming import Change, PlaceLost, Resumed, Resuming
from jax_loader._plan.rows import RowRange, chain
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor


class Striped(Stream):
    """Each stripe of a batch takes its rows from its own child, so the children move at their own pace.

    Once a child's epoch has ended, the next one that has rows left fills its stripe too.
    """

    kind = "stripes"
    traits = Traits(striped=True)

    def __init__(self, chains: Sequence[Node], stripes: Stripes) -> None:
        self.children = {f"stripe {at}": node for at, node in enumerate(chains)}
        self.stripes, self.endless, self._first = stripes, chains[0].endless, chains[0]

    def signature(self) -> str:
        return f"stripes({self.stripes.number}, batch_size={self.stripes.batch_size})"

    def facts(self) -> Facts:
        return self._first.facts().but(stripes=self.stripes, whole=None)

    def fields(self) -> Mapping[str, Kind] | None:
        return self._first.fields()

    def _scopes(self, scope: Scope) -> list[Scope]:
        return [stripe_scope(scope, at) for at in range(self.stripes.number)]

    def input_scopes(self, scope: Scope, cursor: Cursor) -> list[Scope]:
        return self._scopes(scope)

    def _parts(self, scope: Scope, cursor: Cursor) -> list[tuple[Node, Scope, Cursor]]:
        return list(zip(inputs(self), self._scopes(scope), cursor.children, strict=True))

    def start(self, scope: Scope) -> Cursor:
        return Cursor(children=tuple(it.start(own) for it, own in zip(inputs(self), self._scopes(scope), strict=True)))

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        return Cursor(epoch, children=tuple(it.to_epoch(at, own, epoch) for it, at, own in self._parts(scope, cursor)))

    def apply_tunables(self, scope: Scope, cursor: Cursor) -> Cursor:
        return cursor._replace(children=tuple(it.apply_tunables(at, own) for it, at, own in self._parts(scope, cursor)))

    def is_valid(self, cursor: Cursor) -> bool:
        return not cursor.extra and cursor.epoch == min(own.epoch for own in cursor.children)

    def resume(self, scope: Scope, resuming: Resuming) -> Resumed:
        found, saved = resuming.inputs([0] * self.stripes.number, self._scopes(scope)), resuming.saved.cursor
        change = max(own.change for own in found)
        if change is Change.RESTARTED or (change and resuming.held):
            raise PlaceLost("its stripes cannot keep their places")
        cursors = [own.cursor for own in found]
        if self.endless and any(own.epoch for own in cursors):
            raise PlaceLost("its stripes are in different epochs")
        repeats: dict[str, int] = {}
        for path, rows in (repeat for own in found for repeat in own.repeats):
            repeats[path] = repeats.get(path, 0) + rows
        cursor = _after(saved._replace(epoch=0) if self.endless else saved, 0, cursors)
        return Resumed(cursor, change, None, found[0].paths, tuple(repeats.items()))

    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        if not self.endless:
            return super().skip(scope, cursor, count)
        if cursor.offset + count < 0:
            raise BeforeTheStart
        moves = zip(self._parts(scope, cursor), self._rows_of_each(cursor.offset, count), strict=True)
        return _after(cursor, count, [it.skip(at, own, rows) if rows else own for (it, at, own), rows in moves])

    def _rows_of_each(self, first: int, count: int) -> list[int]:
        each = np.arange(self.stripes.number)
        return (self.stripes.rows_before(first + count, each) - self.stripes.rows_before(first, each)).tolist()

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        nodes, scopes, cursors = inputs(self), self._scopes(scope), list(cursor.children)
        stripes, row, end, spans = self.stripes, cursor.offset, cursor.offset + count, []
        while row < end and (left := [at for at, own in enumerate(cursors) if own.epoch == cursor.epoch]):
            at = min(left, key=lambda other: (other - stripes.of_row(row)) % stripes.number)
            rows = min(end - row, stripes.width - row % stripes.width)
            span, cursors[at] = nodes[at].take(scopes[at], cursors[at], rows)
            spans.append(span)
            row += span.size
        return chain(spans), _after(cursor, row - cursor.offset, cursors)


def _after(cursor: Cursor, rows: int, children: Sequence[Cursor]) -> Cursor:
    epoch = min(own.epoch for own in children)
    return Cursor(epoch, cursor.offset + rows if epoch == cursor.epoch else 0, b"", tuple(children))
