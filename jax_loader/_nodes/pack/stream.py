"""Packing as a stream: one fixed window of documents at a time."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jax_loader._base.columns import Indices, Kind
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._nodes.pack import changes, counting
from jax_loader._nodes.pack.indexed import IndexedPack
from jax_loader._nodes.pack.known import KnownLengths, stored_lengths
from jax_loader._nodes.pack.layout import Segments
from jax_loader._nodes.pack.lengths import (
    indexed_lengths,
    indexed_tokens,
    lengths_pass,
)
from jax_loader._nodes.pack.rows import PackedRows
from jax_loader._nodes.pack.settings import EVERY_FIELD, Packing
from jax_loader._nodes.pack.window import Window, nothing_given
from jax_loader._nodes.pack.windows import NOTHING_CARRIED, Windows, added
from jax_loader._nodes.select import check_fields
from jax_loader._nodes.shuffle import unshuffled
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.graph import node_name, varies, walk
from jax_loader._plan.indexed import locate_records
from jax_loader._plan.node import BeforeTheStart, Buffered, Node, Stream
from jax_loader._plan.resuming import Resumed, Resuming
from jax_loader._plan.rows import RowRange, Rows
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._plan.sources import source_paths
from jax_loader._state.cursor import Cursor, digest
from jax_loader._state.pack_place import PackPlace


class _Span(NamedTuple):
    """The units of one window that a batch takes."""

    before: int  # The batch's units from earlier windows.
    window: Window
    first: int
    units: int


class Pack(Stream):
    """The cursor holds the upstream's cursor at the start of a window, and how much of that window has been used.

    Released states have that cursor, so a pack stays a stream until a step after it asks for an index.
    """

    kind = "pack"
    traits = Traits(reads_to_plan=True, adapts=True)
    upstream: Node

    def __init__(self, upstream: Node, packing: Packing) -> None:
        self.upstream, self.endless, self.packing = upstream, upstream.endless, packing
        check_fields(upstream, packing.budgets.keys() - {EVERY_FIELD}, "pack")
        packing.check_names(upstream.fields() or {})
        self.sources = source_paths(upstream)
        self.fresh = PackPlace(0, nothing_given(packing), tuple((digest(path), 0) for path in self.sources))
        self._known: KnownLengths | None = None
        self._index: IndexedPack | None = None

    def signature(self) -> str:
        return str(self.packing)

    def fields(self) -> Mapping[str, Kind] | None:
        return self.packing.fields(self.upstream)

    def facts(self) -> Facts:
        return self.packing.facts(self.upstream)

    @property
    def changed_default(self) -> str | None:
        return self.packing.padding.changed_default("pack", None, truncates=True)

    def length(self) -> int | None:
        return self._rows_in_an_epoch

    @functools.cached_property
    def _rows_in_an_epoch(self) -> int | None:
        records = unshuffled(self.upstream)
        if not self.packing.concatenates or self.packing.bos is not None or not self._has_indexed_lengths(records):
            return None
        with Runtime(1) as runtime:
            if (tokens := indexed_tokens(self.packing, records, Scope(runtime), Cursor())) == 0:
                raise self.packing.nothing_to_pack()
        return tokens and -(-tokens // self.packing.widths[0])

    def _has_indexed_lengths(self, records: Node) -> bool:
        if not records.indexed or varies(records):
            return False
        with Runtime(1) as runtime:
            first = records.length() and locate_records(records, Scope(runtime), np.arange(1))
            return not first or indexed_lengths(self.packing, records, first) is not None

    def as_index(self, *, build: bool = True) -> IndexedPack | None:
        records, packing = self.upstream, self.packing
        if (
            self._index is None
            and records.indexed
            and not any(it.traits.reorders or it.traits.randomises for it in walk(records))
        ):
            lengths = lengths_pass(packing, records)
            if not records.length():
                raise packing.nothing_to_pack()
            if (
                runs := lengths.result()
                if build or self._has_indexed_lengths(records)
                else stored_lengths(lengths, packing)
            ):
                self._index = IndexedPack(records, packing, runs.each())
                self._known = KnownLengths(packing, records, runs)
        return self._index

    @property
    def known(self) -> KnownLengths:
        if self._known is None or self._known.node is not self.upstream:  # A copy may have been given another input.
            self._known = KnownLengths(self.packing, self.upstream)
        return self._known

    def is_valid(self, cursor: Cursor) -> bool:
        return cursor.children[0].epoch == cursor.epoch

    def input_scopes(self, scope: Scope, cursor: Cursor) -> list[Scope]:
        return [Windows(self, scope).input_scope]

    def start(self, scope: Scope) -> Cursor:
        windows = Windows(self, scope)
        return windows.epoch_start(self.upstream.start(windows.input_scope))

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        if epoch == cursor.epoch and PackPlace.of(cursor.extra).edited:
            raise ValueError(
                "The packing or its sources were changed during this epoch, and the state does not keep the old ones. "
                "To go back, seek from an earlier checkpoint with the loader that wrote it"
            )
        windows = Windows(self, scope)
        return windows.epoch_start(self.upstream.to_epoch(windows.input_scope, cursor.children[0], epoch))

    def apply_tunables(self, scope: Scope, cursor: Cursor) -> Cursor:
        # New mixing weights wait for the next window: they would change the documents of one that is partly used.
        if (place := PackPlace.of(cursor.extra)).used or place.carried.size:
            return cursor
        return cursor._replace(children=(Windows(self, scope).renewed(cursor.children[0]),))

    def resume(self, scope: Scope, resuming: Resuming) -> Resumed:
        return changes.resumed(Windows(self, scope), resuming)

    def buffered(self, scope: Scope, cursor: Cursor) -> Buffered:
        return counting.buffered(Windows(self, scope), cursor)

    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        # Laying out every row costs less than walking only if the way is long.
        far, edited = abs(count) > (self.upstream.length() or 0) // 64, PackPlace.of(cursor.extra).edited
        if edited or (index := self._index or (self.as_index(build=False) if far else None)) is None:
            return super().skip(scope, cursor, count)
        epoch, row = divmod(cursor.epoch * index.length() + cursor.offset + count, index.length())
        if epoch < 0:
            raise BeforeTheStart
        window, used = index.place_of(row) if row else (0, 0)
        place = PackPlace(used, tokens=added(self.fresh.tokens, [index.tokens_before(row)]))
        inner = Cursor(epoch, window * self.packing.window, cursor.children[0].extra)
        return Windows(self, scope).cursor(row, place, inner)

    def forward(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        return counting.leapt(Windows(self, scope), cursor, count) or super().forward(scope, cursor, count)

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        used, _, tokens, carried, edited = PackPlace.of(cursor.extra)
        windows, inner, taken, empty = Windows(self, scope, cursor), cursor.children[0], 0, 0
        spans, edges = [], np.zeros(1, np.int64)  # Row `i` holds the batch's units from `edges[i]` to `edges[i + 1]`.
        while inner.epoch == cursor.epoch:
            layout = (window := windows.at(inner, carried, used)).layout
            ends = layout.row_ends(int(edges[-1]) - taken + used, count + 1 - len(edges))
            edges = np.concatenate([edges, ends + (taken - used)])
            if (units := min(layout.units - used, int(edges[-1]) - taken)) > 0:
                spans.append(_Span(taken, window, used, units))
                taken, used, tokens = taken + units, used + units, added(tokens, window.tokens(used, used + units))
            if used < layout.units:
                break
            empty = 0 if layout.units else empty + self.packing.window
            if empty > limits.rejected_in_a_row:
                run = beyond_limit("rejected_in_a_row", "The run of them", empty)
                raise ValueError(f"{self.packing.nothing_to_pack()}. {run}")
            inner, used, carried = windows.renewed(window.after), 0, NOTHING_CARRIED
        if not taken:
            if edited:  # All that was left of the epoch is empty or dropped.
                return self.take(scope, windows.epoch_start(inner), count)
            raise self.packing.nothing_to_pack()
        windows.read_ahead(window)

        if inner.epoch != cursor.epoch:
            after = windows.epoch_start(inner)
        else:
            place = PackPlace(used, window.given(used) if used else self.fresh.given, tokens, carried, edited)
            after = Cursor(inner.epoch, cursor.offset + count, place.pack(), (inner,))

        def at(rows: Indices, attempt: int) -> Rows:
            windows.note_located(after, whole=len(rows) == len(edges) - 1)
            return PackedRows(scope, node_name(self), self.packing, rows, functools.partial(_segments, spans, edges))

        return RowRange(len(edges) - 1, at), after


def _segments(spans: list[_Span], edges: Indices, rows: Indices) -> list[Segments]:
    starts, stops, parts = edges[rows], edges[rows + 1], []
    for before, window, first, units in spans:
        low, high = int(stops.searchsorted(before, "right")), int(starts.searchsorted(before + units))
        if low < high:
            own = np.maximum(starts[low:high] + (first - before), first)
            ends = np.minimum(stops[low:high] + (first - before), first + units)
            parts.append(window.layout.segments(window.documents.pick, np.arange(low, high), own, ends))
    return parts
