"""Rows packed from records in a fixed order. They are laid out all at once, so they have an index."""

import functools
from collections.abc import Mapping

import numpy as np

from jax_loader._base.columns import Indices, Kind
from jax_loader._nodes.pack.layout import Layout, Segments
from jax_loader._nodes.pack.rows import PackedRows
from jax_loader._nodes.pack.settings import Packing
from jax_loader._plan.facts import Facts
from jax_loader._plan.graph import node_name
from jax_loader._plan.indexed import Indexed, locate_records
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._state.cursor import digest
from jax_loader._storage.arrays import bounds_of


class IndexedPack(Indexed):
    kind = "pack"
    upstream: Node

    def __init__(self, upstream: Node, packing: Packing, lengths: Indices) -> None:
        self.upstream, self.packing, self._digest = upstream, packing, digest(lengths)
        self._dropped = packing.dropped(lengths)
        with Runtime(1) as runtime:
            self._layout = Layout(packing, lengths, functools.partial(locate_records, upstream, Scope(runtime)))
        if not self._layout.units:
            raise packing.nothing_to_pack()
        self._edges = np.append(0, self._layout.row_ends(0, self._layout.units).clip(max=self._layout.units))

    def label(self) -> str:
        return str(self.packing)

    def signature(self) -> str:
        return f"{self.packing} of lengths {self._digest:08x}"

    def fields(self) -> Mapping[str, Kind] | None:
        return self.packing.fields(self.upstream)

    def facts(self) -> Facts:
        return self.packing.facts(self.upstream)

    @property
    def changed_default(self) -> str | None:
        return self.packing.padding.changed_default("pack", None, truncates=True)

    def left_out(self) -> int:
        return self._dropped

    def length(self) -> int:
        return len(self._edges) - 1

    def place_of(self, row: int) -> tuple[int, int]:
        """The window in which a row starts, and the units of it that come before."""
        window = int(self._layout.windows.searchsorted(self._edges[row], "right")) - 1
        return window, int(self._edges[row] - self._layout.windows[window])

    def tokens_before(self, row: int) -> int:
        return int(self._edges[row] if self.packing.concatenates else self._tokens_before[row])

    @functools.cached_property
    def _tokens_before(self) -> Indices:
        rows = np.arange(self.length())
        pieces = self._layout.segments(lambda _: NotImplemented, rows, rows, rows + 1)
        return bounds_of(pieces.stop - pieces.start)[pieces.row.searchsorted(rows)]

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        documents = functools.partial(locate_records, self.upstream, scope)  # They are the same in every epoch.

        def segments(rows: Indices) -> list[Segments]:
            return [self._layout.segments(documents, np.arange(len(rows)), self._edges[rows], self._edges[rows + 1])]

        return PackedRows(scope, node_name(self), self.packing, offsets, segments)
