"""Packing as a stream: one fixed window of documents at a time."""

from __future__ import annotations

import functools
import struct
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jax_loader._base.columns import Indices, Kind
from jax_loader._base.errors import StateMismatchError
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._base.reporting import progress_bar
from jax_loader._nodes.pack.indexed import IndexedPack
from jax_loader._nodes.pack.layout import Layout, Segments
from jax_loader._nodes.pack.lengths import in_lengths, indexed_lengths, lengths_pass, read_lengths, worthwhile
from jax_loader._nodes.pack.rows import PackedRows
from jax_loader._nodes.pack.settings import EVERY_FIELD, Packing
from jax_loader._nodes.select import check_fields
from jax_loader._nodes.shuffle import unshuffled
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.graph import node_name, varies, walk
from jax_loader._plan.indexed import locate_records
from jax_loader._plan.node import BeforeTheStart, Node, Stream, with_tunables
from jax_loader._plan.rows import RowRange, Rows
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._state.cursor import Cursor

_USED = struct.Struct("<Q")
_DOCUMENTS_IN_A_LEAP = 1 << 16


class _Window(NamedTuple):
    documents: Rows
    layout: Layout
    after: Cursor


class _Span(NamedTuple):
    """The units of one window that a batch takes."""

    before: int  # The batch's units from earlier windows.
    window: _Window
    first: int
    units: int


class Pack(Stream):
    """The cursor holds the upstream's cursor at the start of a window, and how much of that window has been used.

    Released states have that cursor, so a pack stays a stream until a step after it asks for an index.
    """

    kind = "pack"
    traits = Traits(reads_to_plan=True)
    upstream: Node

    def __init__(self, upstream: Node, packing: Packing) -> None:
        self.upstream, self.endless, self.packing = upstream, upstream.endless, packing
        check_fields(upstream, packing.budgets.keys() - {EVERY_FIELD}, "pack")
        packing.check_names(upstream.fields() or {})
        self._index: IndexedPack | None = None
        self._measured: list[Node | None] = []  # `in_lengths` of the upstream, once it has been looked for.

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
        records, tokens = unshuffled(self.upstream), 0
        if not self.packing.concatenates or self.packing.bos is not None or not self._has_indexed_lengths(records):
            return None
        with Runtime(1) as runtime:
            for start in range(0, total := records.length() or 0, 2**20):
                documents = locate_records(records, Scope(runtime), np.arange(start, min(total, start + 2**20)))
                if (lengths := indexed_lengths(self.packing, records, documents)) is None:
                    return None
                tokens += int(lengths.sum())
        if not tokens:
            raise self.packing.nothing_to_pack()
        return -(-tokens // self.packing.widths[0])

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
                else worthwhile(lengths, packing)
            ):
                self._index = IndexedPack(records, packing, runs.each())
                self._measured = [in_lengths(records, lambda _: runs)]
        return self._index

    def is_valid(self, cursor: Cursor) -> bool:
        return len(cursor.extra) == _USED.size and cursor.children[0].epoch == cursor.epoch

    def start(self, scope: Scope) -> Cursor:
        return _cursor(0, 0, 0, self.upstream.start(scope))

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        return _cursor(epoch, 0, 0, self.upstream.to_epoch(scope, cursor.children[0], epoch))

    def apply_tunables(self, scope: Scope, cursor: Cursor) -> Cursor:
        # New mixing weights wait for the next window: they would change the documents of one that is partly used.
        return cursor if any(cursor.extra) else super().apply_tunables(scope, cursor)

    def after_input_change(self, scope: Scope, cursor: Cursor) -> Cursor:
        inner = cursor.children[0]
        return _cursor(cursor.epoch, cursor.offset, 0, inner) if inner.offset or self.endless else self.start(scope)

    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        # Laying out every row costs less than walking only if the way is long.
        far = abs(count) > (self.upstream.length() or 0) // 64
        if (index := self._index or (self.as_index(build=False) if far else None)) is None:
            return super().skip(scope, cursor, count)
        epoch, row = divmod(cursor.epoch * index.length() + cursor.offset + count, index.length())
        if epoch < 0:
            raise BeforeTheStart
        window, used = index.place_of(row) if row else (0, 0)
        return _cursor(epoch, row, used, Cursor(epoch, window * self.packing.window))

    def forward(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        """Concatenated documents need only be added up, so it leaps over many windows at a time."""
        packing, (inner,) = self.packing, cursor.children
        size, width = packing.window, packing.widths[0]
        if not packing.concatenates or packing.bos is not None or count < size:
            return super().forward(scope, cursor, count)
        used, leap = _USED.unpack(cursor.extra)[0] + count * width, 1  # Changed weights apply after the first window.
        with progress_bar(f"Seeking in {self.label()}", count, unit="row") as bar:
            while True:
                documents, after = self.upstream.take(scope, inner, leap * size)
                if (lengths := self._known_lengths(scope, inner, documents.whole())) is None:
                    return super().forward(scope, cursor, count)
                ends = np.add.reduceat(abs(lengths[:, 0]), np.arange(0, len(lengths), size)).cumsum()
                if used < ends[-1]:
                    passed = int(ends.searchsorted(used, "right"))
                    inner, used = (
                        self.upstream.skip(scope, inner, passed * size),
                        used - int(np.append(0, ends)[passed]),
                    )
                    return _cursor(cursor.epoch, cursor.offset + count, used, inner)
                if after.epoch != cursor.epoch or not ends[-1]:
                    return super().forward(scope, cursor, count)
                inner, used = with_tunables(self.upstream, scope, after), used - int(ends[-1])
                leap = min(4 * leap, -(-_DOCUMENTS_IN_A_LEAP // size))
                bar.update(int(ends[-1]) // width)

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        open_window = scope.runtime.scratch((scope.path, node_name(self)), lambda: functools.lru_cache(2)(self._open))
        inner, (used,), taken, empty = cursor.children[0], _USED.unpack(cursor.extra), 0, 0
        spans, edges = [], np.zeros(1, np.int64)  # Row `i` holds the batch's units from `edges[i]` to `edges[i + 1]`.
        while inner.epoch == cursor.epoch:
            layout = (window := open_window(scope, inner)).layout
            if used and used >= layout.units:
                raise StateMismatchError(
                    "This state lies past the end of its window of documents. It is damaged, or a map or tokenizer "
                    "before pack has changed. Undo the change, or start an epoch with loader.reset(state)"
                )
            ends = layout.row_ends(int(edges[-1]) - taken + used, count + 1 - len(edges))
            edges = np.concatenate([edges, ends + (taken - used)])
            if (units := min(layout.units - used, int(edges[-1]) - taken)) > 0:
                spans.append(_Span(taken, window, used, units))
                taken, used = taken + units, used + units
            if used < layout.units:
                break
            empty = 0 if layout.units else empty + self.packing.window
            if empty > limits.rejected_in_a_row:
                run = beyond_limit("rejected_in_a_row", "The run of them", empty)
                raise ValueError(f"{self.packing.nothing_to_pack()}. {run}")
            inner, used = with_tunables(self.upstream, scope, window.after), 0
        if not taken:
            raise self.packing.nothing_to_pack()

        def at(rows: Indices, attempt: int) -> Rows:
            return PackedRows(scope, node_name(self), self.packing, rows, functools.partial(_segments, spans, edges))

        offset = cursor.offset + count if inner.epoch == cursor.epoch else 0
        return RowRange(len(edges) - 1, at), _cursor(inner.epoch, offset, used, inner)

    def _open(self, scope: Scope, inner: Cursor) -> _Window:
        taken, after = self.upstream.take(scope, inner, self.packing.window)
        documents = taken.at(self._whole_window, 0) if taken.size == self.packing.window else taken.whole()
        if (lengths := self._known_lengths(scope, inner, documents)) is None:
            documents, lengths = read_lengths(self.packing, documents)
        if dropped := self.packing.dropped(lengths):
            scope.runtime.meter.count_dropped(scope.path + node_name(self), dropped)
        return _Window(documents, Layout(self.packing, lengths, documents.pick), after)

    @functools.cached_property
    def _whole_window(self) -> Indices:
        """Read-only, so that an index locates several windows at once."""
        rows = np.arange(self.packing.window)
        rows.flags.writeable = False
        return rows

    def _known_lengths(self, scope: Scope, inner: Cursor, documents: Rows) -> Indices | None:
        if (lengths := indexed_lengths(self.packing, self.upstream, documents)) is not None:
            return lengths
        if not self._measured:
            packing = self.packing
            self._measured = [in_lengths(self.upstream, lambda node: worthwhile(lengths_pass(packing, node), packing))]
        if (measured := self._measured[0]) is None:
            return None
        return measured.take(scope, inner, len(documents))[0].whole().read(None)["lengths"]


def _cursor(epoch: int, offset: int, used: int, inner: Cursor) -> Cursor:
    return Cursor(epoch, offset, _USED.pack(used), (inner,))


def _segments(spans: list[_Span], edges: Indices, rows: Indices) -> list[Segments]:
    starts, stops, parts = edges[rows], edges[rows + 1], []
    for before, (documents, layout, _), first, units in spans:
        low, high = int(stops.searchsorted(before, "right")), int(starts.searchsorted(before + units))
        if low < high:
            own = np.maximum(starts[low:high] + (first - before), first)
            ends = np.minimum(stops[low:high] + (first - before), first + units)
            parts.append(layout.segments(documents.pick, np.arange(low, high), own, ends))
    return parts
