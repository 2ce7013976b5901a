"""Steps that change each row and leave the order alone."""

from __future__ import annotations

import abc
from typing import Self

import numpy as np

from jax_loader._base.columns import Columns, Indices, Wanted
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Origins, Rows, Stretch
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor


class Stage(Node):
    """It shares its upstream's cursor, and runs on this host's rows only."""

    upstream: Node

    def __init__(self, upstream: Node) -> None:
        self.upstream, self.indexed, self.endless = upstream, upstream.indexed, upstream.endless

    @abc.abstractmethod
    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        """Reads `rows.inner` and gives the wanted fields."""

    def lengths(self, inner: Rows, field: str) -> Indices | None:
        return None

    def after(self, upstream: Node) -> Self:
        stage = super().after(upstream)
        Stage.__init__(stage, upstream)
        return stage

    def length(self) -> int | None:
        return self.upstream.length()

    def keeper(self) -> Node:
        return self.upstream.keeper()

    def adopt(self, scope: Scope, cursor: Cursor) -> Cursor:
        return self.upstream.adopt(scope, cursor)

    def start(self, scope: Scope) -> Cursor:
        return self.upstream.start(scope)

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        return self.upstream.to_epoch(scope, cursor, epoch)

    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        return self.upstream.skip(scope, cursor, count)

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        return Staged(self, scope, self.upstream.locate(scope, epochs, offsets), epochs, offsets)

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[Stretch, Cursor]:
        stretch, after = self.upstream.take(scope, cursor, count)
        return self._staged(scope, cursor, stretch, None), after

    def cycle(self, scope: Scope, cursor: Cursor, count: int) -> tuple[Stretch, Cursor]:
        if not self.indexed:
            return super().cycle(scope, cursor, count)
        stretch, after = self.upstream.cycle(scope, cursor, count)
        return self._staged(scope, cursor, stretch, self.length()), after

    def _staged(self, scope: Scope, cursor: Cursor, stretch: Stretch, wrap: int | None) -> Stretch:
        def at(rows: Indices, attempt: int) -> Rows:
            epochs, offsets = np.divmod(rows + cursor.offset, wrap or 2**62)
            return Staged(self, scope, stretch.at(rows, attempt), epochs + cursor.epoch, offsets)

        return Stretch(stretch.size, at)


class Staged(Rows):
    def __init__(self, stage: Stage, scope: Scope, inner: Rows, epochs: Indices, offsets: Indices) -> None:
        self.stage, self.scope, self.inner, self.epochs, self.offsets = stage, scope, inner, epochs, offsets

    def __len__(self) -> int:
        return len(self.offsets)

    @property
    def node_id(self) -> str:
        return self.scope.path + self.stage.name()

    def pick(self, rows: Indices | slice) -> Rows:
        return Staged(self.stage, self.scope, self.inner.pick(rows), self.epochs[rows], self.offsets[rows])

    def read(self, wanted: Wanted) -> Columns:
        return self.stage.apply(self, wanted)

    def origins(self) -> list[Origins]:
        return self.inner.origins()

    def lengths(self, field: str) -> Indices | None:
        return self.stage.lengths(self.inner, field)
