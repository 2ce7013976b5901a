"""Steps that change each row and leave the order alone."""

from __future__ import annotations

import abc
import copy
from collections.abc import Iterable

import numpy as np

from jax_loader._base.columns import Columns, Indices, Wanted
from jax_loader._plan.facts import Facts
from jax_loader._plan.graph import node_name
from jax_loader._plan.growth import Extent, epoch_rows
from jax_loader._plan.indexed import Indexed
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Origins, RowRange, Rows
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor


class Stage(Node):
    """It shares its upstream's cursor, and runs on this host's rows only."""

    upstream: Node
    is_stage = True

    def __init__(self, upstream: Node) -> None:
        self.upstream, self.indexed, self.endless = upstream, upstream.indexed, upstream.endless

    @abc.abstractmethod
    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        """Reads `rows.inner` and gives the wanted fields."""

    def lengths(self, inner: Rows, field: str) -> Indices | None:
        return None

    def facts(self) -> Facts:
        facts = self.upstream.facts()
        return facts if self.traits.passes_columns else facts.but(cheap_rereads=False)

    def as_index(self, *, build: bool = True) -> Node | None:
        return self if self.indexed else (inner := self.upstream.as_index(build=build)) and self.after(inner)

    def after(self, upstream: Node) -> Stage:
        """The same step on another input."""
        stage = copy.copy(self)
        Stage.__init__(stage, upstream)
        return stage

    def length(self) -> int | None:
        return self.upstream.length()

    def start(self, scope: Scope) -> Cursor:
        return self.upstream.start(scope)

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        return self.upstream.to_epoch(scope, cursor, epoch)

    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        return self.upstream.skip(scope, cursor, count)

    def apply_tunables(self, scope: Scope, cursor: Cursor) -> Cursor:
        return self.upstream.apply_tunables(scope, cursor)

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        return Staged(self, scope, self.upstream.locate(scope, epochs, offsets), epochs, offsets)

    def locate_chosen(self, scope: Scope, epochs: Indices, offsets: Indices, records: Indices) -> Rows:
        inner = self.upstream.locate_chosen(scope, epochs, offsets, records)
        return Staged(self, scope, inner, epochs, offsets if self.traits.randomises else records)

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        span, after = self.upstream.take(scope, cursor, count)
        return self._staged(scope, cursor, span, None), after

    def cycle(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        if not self.indexed:
            return super().cycle(scope, cursor, count)
        span, after = self.upstream.cycle(scope, cursor, count)
        return self._staged(scope, cursor, span, epoch_rows(self, cursor)), after

    def _staged(self, scope: Scope, cursor: Cursor, span: RowRange, wrap: int | None) -> RowRange:
        def at(rows: Indices, attempt: int) -> Rows:
            epochs, offsets = np.divmod(rows + cursor.offset, wrap or 2**62)
            return Staged(self, scope, span.at(rows, attempt), epochs + cursor.epoch, offsets)

        return RowRange(span.size, at)


def split_stages(node: Node) -> tuple[list[Stage], Node]:
    """The stages that a chain ends in, first to last, and the step before them."""
    stages: list[Stage] = []
    while isinstance(node, Stage):
        stages.insert(0, node)
        node = node.upstream
    return stages, node


def with_stages(node: Node, stages: Iterable[Stage]) -> Node:
    """The node, followed by copies of these stages."""
    for stage in stages:
        node = stage.after(node)
    return node


def before_growth(node: Node, extent: Extent) -> Node | None:
    """An indexed chain as it would be with only the records that there once were."""
    stages, top = split_stages(node)
    earlier = top.before_growth(extent) if isinstance(top, Indexed) else None
    return earlier and with_stages(earlier, stages)


class Staged(Rows):
    def __init__(self, stage: Stage, scope: Scope, inner: Rows, epochs: Indices, offsets: Indices) -> None:
        self.stage, self.scope, self.inner, self.epochs, self.offsets = stage, scope, inner, epochs, offsets

    def __len__(self) -> int:
        return len(self.offsets)

    @property
    def node_id(self) -> str:
        return self.scope.path + node_name(self.stage)

    def pick(self, rows: Indices | slice) -> Rows:
        return Staged(self.stage, self.scope, self.inner.pick(rows), self.epochs[rows], self.offsets[rows])

    def read(self, wanted: Wanted) -> Columns:
        return self.stage.apply(self, wanted)

    def origins(self) -> list[Origins]:
        return self.inner.origins()

    def read_ahead(self) -> None:
        self.inner.read_ahead()

    def by_path(self) -> list[tuple[str, Indices]]:
        return self.inner.by_path()

    def lengths(self, field: str) -> Indices | None:
        return self.stage.lengths(self.inner, field)
