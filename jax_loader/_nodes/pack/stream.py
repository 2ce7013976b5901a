"""Packing as a stream: one fixed window of documents at a time."""

from __future__ import annotations

import functools
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax_loader._base.columns import Indices, Kind
from jax_loader._base.errors import StateMismatchError
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._base.reporting import progress_bar
from jax_loader._nodes.pack.indexed import IndexedPack
from jax_loader._nodes.pack.layout import Segments
from jax_loader._nodes.pack.lengths import in_lengths, indexed_lengths, lengths_pass, read_lengths, worthwhile
from jax_loader._nodes.pack.rows import PackedRows
from jax_loader._nodes.pack.settings import EVERY_FIELD, Packing
from jax_loader._nodes.pack.window import Window, nothing_given, source_numbers
from jax_loader._nodes.select import check_fields
from jax_loader._nodes.shuffle import unshuffled
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.graph import node_name, varies, walk
from jax_loader._plan.indexed import locate_records
from jax_loader._plan.node import BeforeTheStart, Buffered, Node, Stream
from jax_loader._plan.resuming import Change, PlaceLost, Resumed, Resuming
from jax_loader._plan.rows import RowRange, Rows
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._plan.sources import source_paths
from jax_loader._state.cursor import Cursor, digest
from jax_loader._state.pack_place import WHOLE, Carried, Given, PackPlace, Tokens, bitmap, held_documents, tokens_left
from jax_loader._state.table import damaged

_DOCUMENTS_IN_A_LEAP = 1 << 16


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
        self._sources, self._untouched = source_paths(upstream), nothing_given(packing)
        self._no_tokens = tuple((digest(path), 0) for path in self._sources)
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
        records = unshuffled(self.upstream)
        if not self.packing.concatenates or self.packing.bos is not None or not self._has_indexed_lengths(records):
            return None
        with Runtime(1) as runtime:
            if (tokens := self._indexed_tokens(records, Scope(runtime), Cursor())) == 0:
                raise self.packing.nothing_to_pack()
        return tokens and -(-tokens // self.packing.widths[0])

    def _indexed_tokens(self, records: Node, scope: Scope, cursor: Cursor) -> int | None:
        """From a cursor to the end of its epoch."""
        tokens, epoch = 0, cursor.epoch
        while cursor.epoch == epoch and records.length():
            documents, cursor = records.take(scope, cursor, 2**20)
            if (lengths := indexed_lengths(self.packing, records, documents.whole())) is None:
                return None
            tokens += int(lengths.sum())
        return tokens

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
        return cursor.children[0].epoch == cursor.epoch

    def input_scopes(self, scope: Scope, cursor: Cursor) -> list[Scope]:
        return [self._inner(scope)]

    def _inner(self, scope: Scope) -> Scope:
        return scope._replace(window=self.packing.window)

    def start(self, scope: Scope) -> Cursor:
        return self._epoch_start(self.upstream.start(self._inner(scope)))

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        if epoch == cursor.epoch and PackPlace.of(cursor.extra).edited:
            raise ValueError(
                "The packing or its sources were changed during this epoch, and the state does not keep the old ones. "
                "To go back, seek from an earlier checkpoint with the loader that wrote it"
            )
        return self._epoch_start(self.upstream.to_epoch(self._inner(scope), cursor.children[0], epoch))

    def _epoch_start(self, inner: Cursor) -> Cursor:
        return Cursor(inner.epoch, 0, PackPlace(0, self._untouched, self._no_tokens).pack(), (inner,))

    def _cursor(self, scope: Scope, offset: int, place: PackPlace, inner: Cursor) -> Cursor:
        """With `place.given` made to agree with `place.used`."""
        given = self._window(scope, inner, place.carried).given(place.used) if place.used else self._untouched
        return Cursor(inner.epoch, offset, PackPlace(place.used, given, *place[2:]).pack(), (inner,))

    def apply_tunables(self, scope: Scope, cursor: Cursor) -> Cursor:
        # New mixing weights wait for the next window: they would change the documents of one that is partly used.
        if (place := PackPlace.of(cursor.extra)).used or place.carried.size:
            return cursor
        return cursor._replace(children=(self.upstream.apply_tunables(self._inner(scope), cursor.children[0]),))

    def resume(self, scope: Scope, resuming: Resuming) -> Resumed:
        saved, scopes = resuming.saved.cursor, [self._inner(scope)]
        try:
            place = PackPlace.of(saved.extra)
        except struct.error:
            raise damaged("the cursor of pack is not a place in it") from None
        described = resuming.saved.version > 1
        (inner,) = resuming.inputs([held := held_documents(place) if described else 0], scopes)
        if not inner.change and not resuming.settings_differ:
            cursor = saved._replace(children=(inner.cursor,))
            return inner._replace(cursor=cursor if described else self._described(scope, cursor), gone=None)
        if resuming.held:
            raise PlaceLost("it has changed inside the window of a later pack")
        if place.used and not described:
            raise _TooOld
        if inner.change is Change.RESTARTED and held:  # Perhaps only because of the held rows.
            (inner,), repeated, held = resuming.inputs([0], scopes), held, 0
            inner = inner._replace(repeats=(*inner.repeats, (scope.path[:-1], repeated)))
            place = PackPlace(tokens=place.tokens)
        if inner.change is Change.RESTARTED:
            raise PlaceLost("the records that it had packed are gone")
        counts = dict(place.tokens)
        kept = {new: counts.get(digest(old), 0) for old, new in inner.paths.items()}
        tokens = tuple((digest(path), kept.get(path, 0)) for path in self._sources) if place.tokens else ()
        cursor = self._carrying(scope, saved, place._replace(tokens=tokens), held, inner)
        return inner._replace(cursor=cursor, change=Change.KEPT, gone=None)

    def _described(self, scope: Scope, cursor: Cursor) -> Cursor:
        """A cursor of format 1, in today's form. It did not count tokens."""
        place, (inner,) = PackPlace.of(cursor.extra), cursor.children
        if place.used:
            self._check_inside(place.used, self._window(scope, inner, Carried()))
        return self._cursor(
            scope, cursor.offset, place if cursor.offset else place._replace(tokens=self._no_tokens), inner
        )

    def _carrying(self, scope: Scope, saved: Cursor, place: PackPlace, held: int, inner: Resumed) -> Cursor:
        """The cursor whose window is what is left of the held documents."""
        upstream, inner_scope, cursor = self.upstream, self._inner(scope), inner.cursor
        epoch, there, lengths = cursor.epoch, ~inner.gone_among(held), None
        if place.given.step and held:
            there[:] &= tokens_left(place._replace(given=Given()), held, None)[1] > 0
            lengths = np.zeros(held, np.int64)
            if there.any():
                lengths[there] = self._documents(scope, cursor, held, np.flatnonzero(there))[1][:, 0]
        starts, stops = tokens_left(place, held, lengths)
        left = there & (starts < stops)
        done = int(left.argmax()) if left.any() else held
        cursor, (left, starts, stops) = (
            upstream.cycle(inner_scope, cursor, done)[1],
            (it[done:] for it in (left, starts, stops)),
        )
        cut = np.flatnonzero(left & ((starts > 0) | (stops < WHOLE)))
        carried = Carried(
            len(left), bitmap(left), tuple(zip(*(it.tolist() for it in (cut, starts[cut], stops[cut])), strict=True))
        )
        if not carried.size:
            cursor = upstream.apply_tunables(inner_scope, cursor)
        untouched = not saved.offset and not place.edited and not self.endless
        if cursor.epoch != epoch or untouched:
            return self._epoch_start(cursor)
        place, offset = PackPlace(0, self._untouched, place.tokens, carried, True), saved.offset
        if (length := self.length()) is not None:  # Batches find the epoch's end by counting.
            window = self._window(scope, cursor, carried) if carried.size else None
            after = upstream.apply_tunables(inner_scope, window.after) if window else cursor
            rest = self._indexed_tokens(upstream, inner_scope, after) or 0 if after.epoch == epoch else 0
            if not (rest := rest + (window.layout.units if window else 0)):
                return self._epoch_start(upstream.to_epoch(inner_scope, cursor, epoch + 1))
            offset = length + rest // -self.packing.widths[0]
        return self._cursor(scope, offset, place, cursor)

    def buffered(self, scope: Scope, cursor: Cursor) -> Buffered:
        place, (inner,) = PackPlace.of(cursor.extra), cursor.children
        waiting, paths = np.zeros(len(self._sources), np.int64), [scope.path + path for path in self._sources]
        if held := held_documents(place):
            documents, inner = self.upstream.take(self._inner(scope), inner, held)
            if (left := np.flatnonzero(np.less(*tokens_left(place, held, None)))).size:
                waiting = np.bincount(source_numbers(documents.at(left, 0), paths), minlength=len(paths))
        earlier = self._tokens_in_an_epoch(scope) if cursor.epoch and place.tokens else [0] * len(paths)
        tokens = {
            path: cursor.epoch * whole + own
            for path, whole, (_, own) in zip(paths, earlier, place.tokens, strict=False)
        }
        return Buffered(inner, dict(zip(paths, waiting.tolist(), strict=True)), tokens)

    def _tokens_in_an_epoch(self, scope: Scope) -> list[int]:
        def counted() -> list[int]:
            inner, tokens = self.upstream.start(self._inner(scope)), self._no_tokens
            with progress_bar(f"Counting the tokens of {self.label()}", self.upstream.length(), unit="record") as bar:
                while not inner.epoch:
                    window = self._open(scope, inner, Carried(), counts=False)
                    tokens, inner = _added(tokens, window.tokens(0, window.layout.units)), window.after
                    bar.update(len(window.documents))
            return [count for _, count in tokens]

        return scope.runtime.scratch((scope.path, node_name(self), "tokens"), counted)

    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        # Laying out every row costs less than walking only if the way is long.
        far, (inner,), place = (
            abs(count) > (self.upstream.length() or 0) // 64,
            cursor.children,
            PackPlace.of(cursor.extra),
        )
        if place.edited or (index := self._index or (self.as_index(build=False) if far else None)) is None:
            return super().skip(scope, cursor, count)
        epoch, row = divmod(cursor.epoch * index.length() + cursor.offset + count, index.length())
        if epoch < 0:
            raise BeforeTheStart
        window, used = index.place_of(row) if row else (0, 0)
        place = PackPlace(used, tokens=_added(self._no_tokens, [index.tokens_before(row)]))
        return self._cursor(scope, row, place, Cursor(epoch, window * self.packing.window, inner.extra))

    def forward(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        """Concatenated documents need only be added up, so it leaps over many windows at a time."""
        packing, (inner,), place = self.packing, cursor.children, PackPlace.of(cursor.extra)
        size, width, inner_scope = packing.window, packing.widths[0], self._inner(scope)
        if not packing.concatenates or packing.bos is not None or count < size or place.carried.size:
            return super().forward(scope, cursor, count)
        used, leap = place.used + count * width, 1  # Changed weights apply after the first window.
        tokens, paths = place.tokens, [scope.path + path for path in self._sources]
        if place.used:
            tokens = _added(tokens, [-it for it in self._window(scope, inner, Carried()).tokens(0, place.used)])
        with progress_bar(f"Seeking in {self.label()}", count, unit="row") as bar:
            while True:
                taken, after = self.upstream.take(inner_scope, inner, leap * size)
                if (lengths := self._known_lengths(inner_scope, inner, documents := taken.whole())) is None:
                    return super().forward(scope, cursor, count)
                ends = np.add.reduceat(lengths := abs(lengths[:, 0]), np.arange(0, len(lengths), size)).cumsum()
                passed = int(ends.searchsorted(used, "right"))
                own = slice(passed * size)
                counts = np.bincount(source_numbers(documents, paths)[own], lengths[own], len(paths))
                tokens, used = _added(tokens, counts.astype(np.int64).tolist()), used - int(lengths[own].sum())
                if passed < len(ends):
                    if passed:
                        inner = self.upstream.apply_tunables(
                            inner_scope, self.upstream.skip(inner_scope, inner, passed * size)
                        )
                    tokens = _added(tokens, self._window(scope, inner, Carried()).tokens(0, used))
                    return self._cursor(scope, cursor.offset + count, place._replace(used=used, tokens=tokens), inner)
                if after.epoch != cursor.epoch or not ends[-1]:
                    return super().forward(scope, cursor, count)
                inner = self.upstream.apply_tunables(inner_scope, after)
                leap = min(4 * leap, -(-_DOCUMENTS_IN_A_LEAP // size))
                bar.update(int(ends[-1]) // width)

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        used, _, tokens, carried, edited = PackPlace.of(cursor.extra)
        inner, taken, empty = cursor.children[0], 0, 0
        spans, edges = [], np.zeros(1, np.int64)  # Row `i` holds the batch's units from `edges[i]` to `edges[i + 1]`.
        while inner.epoch == cursor.epoch:
            layout = (window := self._window(scope, inner, carried)).layout
            self._check_inside(used, window)
            ends = layout.row_ends(int(edges[-1]) - taken + used, count + 1 - len(edges))
            edges = np.concatenate([edges, ends + (taken - used)])
            if (units := min(layout.units - used, int(edges[-1]) - taken)) > 0:
                spans.append(_Span(taken, window, used, units))
                taken, used, tokens = taken + units, used + units, _added(tokens, window.tokens(used, used + units))
            if used < layout.units:
                break
            empty = 0 if layout.units else empty + self.packing.window
            if empty > limits.rejected_in_a_row:
                run = beyond_limit("rejected_in_a_row", "The run of them", empty)
                raise ValueError(f"{self.packing.nothing_to_pack()}. {run}")
            inner, used, carried = self.upstream.apply_tunables(self._inner(scope), window.after), 0, Carried()
        if not taken:
            if edited:  # All that was left of the epoch is empty or dropped.
                return self.take(scope, self._epoch_start(inner), count)
            raise self.packing.nothing_to_pack()

        def at(rows: Indices, attempt: int) -> Rows:
            return PackedRows(scope, node_name(self), self.packing, rows, functools.partial(_segments, spans, edges))

        if inner.epoch != cursor.epoch:
            return RowRange(len(edges) - 1, at), self._epoch_start(inner)
        place = PackPlace(used, window.given(used) if used else self._untouched, tokens, carried, edited)
        return RowRange(len(edges) - 1, at), Cursor(inner.epoch, cursor.offset + count, place.pack(), (inner,))

    @staticmethod
    def _check_inside(used: int, window: Window) -> None:
        if used and used >= window.layout.units:
            raise StateMismatchError(
                "This state lies past the end of its window of documents. It is damaged, or a map or tokenizer "
                "before pack has changed. Undo the change, or start an epoch with loader.reset(state)"
            )

    def _window(self, scope: Scope, inner: Cursor, carried: Carried) -> Window:
        cached = scope.runtime.scratch((scope.path, node_name(self)), lambda: functools.lru_cache(2)(self._open))
        return cached(scope, inner, carried)

    def _open(self, scope: Scope, inner: Cursor, carried: Carried, *, counts: bool = True) -> Window:
        size, numbers = (carried.size, carried.documents()) if carried.size else (self.packing.window, None)
        documents, lengths, after = self._documents(scope, inner, size, numbers)
        if counts and (dropped := self.packing.dropped(lengths)):
            scope.runtime.meter.count_dropped(scope.path + node_name(self), dropped)
        paths = [scope.path + path for path in self._sources]
        return Window(
            self.packing, documents, lengths, self._whole_window if numbers is None else numbers, carried, paths, after
        )

    def _documents(
        self, scope: Scope, inner: Cursor, size: int, numbers: Indices | None
    ) -> tuple[Rows, Indices, Cursor]:
        """The next `size` documents or some of them, their lengths, and the cursor behind them all."""
        taken, after = self.upstream.take(scope := self._inner(scope), inner, size)
        if numbers is None:
            numbers = self._whole_window if taken.size == self.packing.window else np.arange(taken.size)
        documents = taken.at(numbers, 0)
        if (lengths := self._known_lengths(scope, inner, documents, numbers)) is None:
            documents, lengths = read_lengths(self.packing, documents)
        return documents, lengths, after

    @functools.cached_property
    def _whole_window(self) -> Indices:
        """Read-only, so that an index locates several windows at once."""
        rows = np.arange(self.packing.window)
        rows.flags.writeable = False
        return rows

    def _known_lengths(
        self, scope: Scope, inner: Cursor, documents: Rows, numbers: Indices | None = None
    ) -> Indices | None:
        if (lengths := indexed_lengths(self.packing, self.upstream, documents)) is not None:
            return lengths
        if not self._measured:
            packing = self.packing
            self._measured = [in_lengths(self.upstream, lambda node: worthwhile(lengths_pass(packing, node), packing))]
        if (measured := self._measured[0]) is None:
            return None
        numbers = np.arange(len(documents)) if numbers is None else numbers.copy()  # Or it would be located ahead.
        return measured.take(scope, inner, int(numbers[-1]) + 1)[0].at(numbers, 0).read(None)["lengths"]


class _TooOld(StateMismatchError):
    def __init__(self) -> None:
        super().__init__(
            "This state is from an earlier release, which did not record which documents of its packing window were "
            "given, so a change now would repeat some. Restore it into the unchanged loader first, and then restore "
            "the result into this one: new.restore(old.restore(state), allow_changed=True)"
        )


def _added(tokens: Tokens, more: Sequence[int]) -> Tokens:
    return tuple((path, count + own) for (path, count), own in zip(tokens, more, strict=False))


def _segments(spans: list[_Span], edges: Indices, rows: Indices) -> list[Segments]:
    starts, stops, parts = edges[rows], edges[rows + 1], []
    for before, window, first, units in spans:
        low, high = int(stops.searchsorted(before, "right")), int(starts.searchsorted(before + units))
        if low < high:
            own = np.maximum(starts[low:high] + (first - before), first)
            ends = np.minimum(stops[low:high] + (first - before), first + units)
            parts.append(window.layout.segments(window.documents.pick, np.arange(low, high), own, ends))
    return parts
