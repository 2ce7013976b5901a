"""`exclude`: passes over some records, which may be others after each restore."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from jax_loader._base.checks import record_numbers
from jax_loader._base.columns import Indices
from jax_loader._base.errors import Origin
from jax_loader._nodes.shuffle import unshuffled
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.finding import Finder, offsets_in_epoch, records_named
from jax_loader._plan.graph import node_name, varies
from jax_loader._plan.growth import Growth, epoch_rows
from jax_loader._plan.indexed import index_length
from jax_loader._plan.node import BeforeTheStart, Node, Stream
from jax_loader._plan.resuming import Change, PlaceLost, Resumed, Resuming
from jax_loader._plan.rows import RowRange, Rows
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._state.cursor import Cursor, digest
from jax_loader._state.keys import fold, host_key, split_words
from jax_loader._state.table import damaged

_HEAD = struct.Struct("<2I")  # A digest of the excluded records, and whether the bitmap is in force.


class Exclude(Stream):
    """Its offset counts the rows that are kept, and its input's cursor rests on the next of them.

    Under a `pack`, the cursor also has a bitmap of which of its input's next rows are excluded. After a restore with
    another set, that bitmap gives the rest of the window as it was planned.
    """

    kind = "exclude"
    traits = Traits(selects=True, adopts=True, excludes=True)
    upstream: Node

    def __init__(self, upstream: Node, indices: Any) -> None:
        length, records = index_length(upstream, "exclude"), unshuffled(upstream)
        upstream.facts().refuse_to_break_runs("exclude", "Exclude first")
        if varies(records):
            raise ValueError(
                "exclude needs the records' original numbers, and a shuffle inside zip, concat or take hides them. "
                "Exclude earlier, directly after that shuffle"
            )
        self.upstream, self.records, self.total = upstream, _numbers(records, indices, length), length
        if len(self.records) == length > 0:
            raise ValueError(f"exclude leaves none of the {length:,} records. Keep at least one")
        self.tunables = self._digest = digest(self.records)

    def signature(self) -> str:
        return ""

    def label(self) -> str:
        return f"exclude({len(self.records):,} records)"

    def facts(self) -> Facts:
        return self.upstream.facts().but(units=None, starts="exclude")

    def length(self) -> int | None:
        return self._records_kept

    @property
    def _records_kept(self) -> int:
        return self.total - len(self.records)

    def is_valid(self, cursor: Cursor) -> bool:
        return cursor.epoch == cursor.children[0].epoch

    def start(self, scope: Scope) -> Cursor:
        return self._at(scope, self.upstream.start(scope))

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        return self._at(scope, self.upstream.to_epoch(scope, cursor.children[0], epoch))

    def apply_tunables(self, scope: Scope, cursor: Cursor) -> Cursor:
        inner = self.upstream.apply_tunables(scope, cursor.children[0])
        return self._at(scope, inner) if _is_frozen(cursor) or inner != cursor.children[0] else cursor

    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        if _is_frozen(cursor):
            return self.cycle(scope, cursor, count)[1] if count > 0 else super().skip(scope, cursor, count)
        return self._at_row(scope, cursor.children[0], cursor.offset + count)

    def _epoch_and_row(self, scope: Scope, inner: Cursor, row: int) -> tuple[int, int]:
        """Where a kept row lies that is counted from the start of the input's epoch."""
        epochs, row = divmod(row, self._records_kept)
        if inner.epoch + epochs < 0:
            raise BeforeTheStart
        return inner.epoch + epochs, row

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        (inner,) = cursor.children
        left = epoch_rows(self.upstream, inner) - inner.offset
        if _is_frozen(cursor):
            ahead = _kept_ahead(cursor)
            places = ahead[: min(count, int(ahead.searchsorted(left)))]
            moved = int(ahead[len(places)]) if len(places) < len(ahead) else int(places[-1]) + 1
            later = self.upstream.skip(scope, inner, moved)
            after = self._frozen(later, _bitmap(cursor)[moved:])
        else:
            rows = np.arange(cursor.offset, min(cursor.offset + count, self._kept(scope, inner)))
            places = self._places(scope, inner, rows) - inner.offset
            after = self._at(scope, self.upstream.skip(scope, inner, int(places[-1]) + 1))
        span = self.upstream.take(scope, inner, int(places[-1]) + 1)[0]
        scope.runtime.meter.count_dropped(scope.path + node_name(self), span.size - len(places))

        def at(rows: Indices, attempt: int) -> Rows:
            return self._substitutes(scope, inner, places[rows], attempt) if attempt else span.at(places[rows], 0)

        return RowRange(len(places), at), after

    def _substitutes(self, scope: Scope, inner: Cursor, places: Indices, attempt: int) -> Rows:
        """Its input would also draw excluded records."""
        key = fold(fold(host_key(scope.seed, scope.key_path + "replace"), (0, attempt)), split_words(inner.epoch))
        high, low = fold(key, split_words(offsets := places + inner.offset))
        records = _nth_kept(self.records, ((high >> 2).astype(np.int64) << 32 | low) % self._records_kept)
        return self.upstream.locate_chosen(scope, np.full_like(offsets, inner.epoch), offsets, records)

    def resume(self, scope: Scope, resuming: Resuming) -> Resumed:
        saved, held = resuming.saved.cursor, resuming.held
        if len(saved.extra) < _HEAD.size:
            raise damaged("the cursor of exclude is too short")
        ahead = _kept_ahead(saved)[:held]
        (inner,) = resuming.inputs([held if len(ahead) < held or not held else int(ahead[-1]) + 1])
        if not inner.change and _HEAD.unpack_from(saved.extra)[0] == self._digest:
            return inner._replace(cursor=saved._replace(children=(inner.cursor,)))
        if len(ahead) < held:
            raise PlaceLost("a filter after exclude hides how far pack has come. Filter before shuffle")
        return self._changed(scope, inner, ahead, _bitmap(saved))

    def adopt(self, scope: Scope, name: str, inner: Resumed, held: int) -> Resumed:
        return self._changed(scope, inner, np.arange(held), np.zeros(held, bool))

    def _changed(self, scope: Scope, inner: Resumed, held: Indices, bitmap: np.ndarray) -> Resumed:
        """`held` has the places of the held rows, counted from the input's cursor."""
        change = max(inner.change, Change.KEPT)
        if not held.size or change is Change.RESTARTED:
            cursor = self._at(scope, self.upstream.apply_tunables(scope, inner.cursor))
            return inner._replace(cursor=cursor, change=change, gone=None)
        gone = self._excluded_ahead(scope, inner.cursor, int(held[-1]) + 1)[held]
        return inner._replace(cursor=self._frozen(inner.cursor, bitmap), change=change, gone=gone)

    def _excluded(self, scope: Scope, inner: Cursor) -> tuple[Indices, Indices]:
        """Where the excluded records come in the cursor's epoch, and how many kept rows come before each."""

        def find(scope: Scope, epoch: int, extra: bytes) -> tuple[Indices, Indices]:
            places = self._found(scope, epoch, Growth.of(extra))
            return places, places - np.arange(len(places))

        cached = scope.runtime.scratch((scope.path, node_name(self)), lambda: functools.lru_cache(4)(find))
        return cached(scope, inner.epoch, inner.extra)

    def _found(self, scope: Scope, epoch: int, growth: Growth) -> Indices:
        return excluded_places(self.upstream, scope, growth, epoch, self.records)

    def _kept(self, scope: Scope, inner: Cursor) -> int:
        return epoch_rows(self.upstream, inner) - len(self._excluded(scope, inner)[0])

    def _places(self, scope: Scope, inner: Cursor, rows: Indices) -> Indices:
        return rows + self._excluded(scope, inner)[1].searchsorted(rows, "right")

    def _excluded_ahead(self, scope: Scope, inner: Cursor, count: int) -> np.ndarray:
        """Which of the input's next rows are excluded, through the ends of epochs."""
        bits, length = np.zeros(count, bool), epoch_rows(self.upstream, inner)
        for passed, start in enumerate(range(-inner.offset, count, length)):
            places = self._excluded(scope, inner._replace(epoch=inner.epoch + passed))[0]
            bits[start + places[slice(*places.searchsorted([-start, count - start]))]] = True
        return bits

    def _at(self, scope: Scope, inner: Cursor) -> Cursor:
        """The cursor of the first kept row from `inner` on."""
        passed = int(self._excluded(scope, inner)[0].searchsorted(inner.offset))
        return self._at_row(scope, inner, inner.offset - passed)

    def _at_row(self, scope: Scope, inner: Cursor, row: int) -> Cursor:
        epoch, row = self._epoch_and_row(scope, inner, row)
        inner = inner._replace(epoch=epoch)
        inner = inner._replace(offset=int(self._places(scope, inner, np.array(row))))
        # Twice the rows that a window needs on average, so that the state's size hardly ever varies.
        size = 32 * -(-scope.window * self.total // (16 * self._records_kept))
        while size - (bits := self._excluded_ahead(scope, inner, size)).sum() < scope.window:
            size *= 2
        return Cursor(inner.epoch, row, _HEAD.pack(self._digest, False) + np.packbits(bits).tobytes(), (inner,))

    def _frozen(self, inner: Cursor, bitmap: np.ndarray) -> Cursor:
        words = np.packbits(np.append(bitmap, np.ones(-len(bitmap) % 32, bool))).tobytes()
        return Cursor(
            inner.epoch, min(inner.offset, self._records_kept - 1), _HEAD.pack(self._digest, True) + words, (inner,)
        )


def excluded_places(source: Node, scope: Scope, growth: Growth, epoch: int, records: Indices) -> Indices:
    """Where these records come in an epoch, in rising order. Those whose addition still waits do not come."""
    return np.sort(offsets_in_epoch(source, scope, growth, epoch, records[records < growth.length(source)]))


def _is_frozen(cursor: Cursor) -> bool:
    return bool(_HEAD.unpack_from(cursor.extra)[1])


def _bitmap(cursor: Cursor) -> np.ndarray:
    return np.unpackbits(np.frombuffer(cursor.extra, np.uint8, offset=_HEAD.size)).astype(bool)


def _kept_ahead(cursor: Cursor) -> Indices:
    return np.flatnonzero(~_bitmap(cursor))


def _nth_kept(excluded: Indices, ranks: Indices) -> Indices:
    return ranks + (excluded - np.arange(len(excluded))).searchsorted(ranks, "right")


def _numbers(records: Node, indices: Any, length: int) -> Indices:
    """Sorted and distinct, from numbers, a mask or origins."""
    given = indices if hasattr(indices, "shape") or isinstance(indices, int | Origin) else list(indices)
    if isinstance(given, Origin) or (isinstance(given, list) and given and isinstance(given[0], Origin)):
        origins = cast(Sequence[Origin], [given] if isinstance(given, Origin) else given)
        with Runtime(1) as runtime:
            return np.unique(Finder(Scope(runtime), records_named(records, origins)).rows(records))
    if (given := np.atleast_1d(np.asarray(given))).dtype == bool:
        if given.shape != (length,):
            raise IndexError(f"A mask needs an entry for each of the {length:,} records, not the shape {given.shape}")
        return np.flatnonzero(given)
    return np.unique(record_numbers("exclude's indices", given, length))
