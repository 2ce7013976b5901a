"""`pack`: documents into rows, one fixed window of documents at a time."""

from __future__ import annotations

import functools
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_loader._base.arguments import one_of, whole_number
from jax_loader._base.columns import Indices, Kind
from jax_loader._base.errors import FieldError, StateMismatchError
from jax_loader._base.limits import beyond, limits
from jax_loader._plan.bins import Piece, best_fit
from jax_loader._plan.indexed import locate_records
from jax_loader._plan.node import Node, varies
from jax_loader._plan.reorder import unshuffled
from jax_loader._plan.rows import Rows, Stretch
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._read.held import Held
from jax_loader._read.packed_rows import OWN_FIELDS, PackedRows, Segments, check_names
from jax_loader._read.ragged import as_arrays, is_sequence
from jax_loader._read.user_code import blame, origin_of
from jax_loader._state.cursor import Cursor
from jax_loader._storage.strings import bounds_of

_USED = struct.Struct("<Q")


class _Window:
    """Some documents, measured in units: tokens under "concat", and rows under "best_fit"."""

    def __init__(self, documents: Rows, lengths: Indices, rows: list[list[Piece]] | None, after: Cursor) -> None:
        self.after, self._documents, self._lengths, self._by_rows = after, documents, lengths, rows is not None
        if rows is None:
            self._filled = np.flatnonzero(lengths)
            self._bounds = bounds_of(lengths[self._filled])
        else:
            self._pieces = np.array([piece for row in rows for piece in row], np.int64).reshape(-1, 3)
            self._bounds = bounds_of(map(len, rows))
        self.units = int(self._bounds[-1]) if rows is None else len(rows)

    def segments(self, rows: Indices, starts: Indices, stops: Indices) -> Segments:
        """Row `rows[i]` holds the units from `starts[i]` to `stops[i]`."""
        if self._by_rows:
            owner, pieces = _runs(self._bounds[starts], self._bounds[stops])
            document, start, stop = self._pieces[pieces].T
            return Segments(self._documents, rows[owner], document, start, stop, self._lengths[document])
        owner, filled = _runs(self._bounds.searchsorted(starts, "right") - 1, self._bounds.searchsorted(stops))
        document, begin = self._filled[filled], self._bounds[filled]
        length = self._lengths[document]
        start, stop = np.maximum(starts[owner] - begin, 0), np.minimum(stops[owner] - begin, length)
        return Segments(self._documents, rows[owner], document, start, stop, length)


def _runs(starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
    """Every number in these ranges, after the number of the range that it is in."""
    counts = stops - starts
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) + (stops - counts.cumsum())[owner]


class Pack(Node):
    """The cursor holds the upstream's cursor at the start of a window, and how much of that window has been used."""

    kind = "pack"
    upstream: Node

    def __init__(self, upstream: Node, length: int, strategy: str, overlong: str, window: int) -> None:
        self.upstream, self.endless = upstream, upstream.endless
        self._width = whole_number("pack's length", length, 1, 2**31 - 1)
        self._strategy = one_of("strategy", strategy, ("concat", "best_fit"))
        self._overlong = one_of("overlong", overlong, ("error", "truncate", "split", "drop"))
        self._window = whole_number("window", window, 1, 2**20)
        if strategy == "concat" and overlong not in ("error", "split"):
            raise ValueError(f'overlong={overlong!r} needs strategy="best_fit": "concat" carries long documents over')
        check_names(upstream.fields() or {})

    def signature(self) -> str:
        overlong = f", overlong={self._overlong}" if self._strategy == "best_fit" else ""
        return f"pack({self._width}, {self._strategy}{overlong}, window={self._window})"

    def fields(self) -> Mapping[str, Kind] | None:
        known = self.upstream.fields()
        return known and {**known, **dict.fromkeys(OWN_FIELDS, "number")}

    def length(self) -> int | None:
        return self._rows_in_an_epoch

    @functools.cached_property
    def _rows_in_an_epoch(self) -> int | None:
        records, tokens = unshuffled(self.upstream), 0
        if self._strategy != "concat" or not records.indexed or varies(records):
            return None
        with Runtime(1) as runtime:
            start, total = 0, records.length() or 0
            while start < total:
                stop = min(total, start + 2**20) if start else 1  # The first record tells whether lengths are stored.
                lengths = self._stored_lengths(locate_records(records, Scope(runtime), np.arange(start, stop)))
                if lengths is None:
                    return None
                start, tokens = stop, tokens + int(lengths.sum())
        if not tokens:
            raise self._nothing_to_pack()
        return -(-tokens // self._width)

    def accepts(self, cursor: Cursor) -> bool:
        return len(cursor.extra) == _USED.size and cursor.children[0].epoch == cursor.epoch

    def start(self, scope: Scope) -> Cursor:
        return _cursor(0, 0, 0, self.upstream.start(scope))

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        return _cursor(epoch, 0, 0, self.upstream.to_epoch(scope, cursor.children[0], epoch))

    def adopt(self, scope: Scope, cursor: Cursor) -> Cursor:
        # New mixing weights wait for the next window: they would change the documents of one that is partly used.
        return cursor if any(cursor.extra) else super().adopt(scope, cursor)

    def regrown(self, scope: Scope, cursor: Cursor) -> Cursor:
        inner = cursor.children[0]
        return _cursor(cursor.epoch, cursor.offset, 0, inner) if inner.offset or self.endless else self.start(scope)

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[Stretch, Cursor]:
        open_window = scope.runtime.scratch((scope.path, self.name()), lambda: functools.lru_cache(2)(self._open))
        per_row = self._width if self._strategy == "concat" else 1
        inner, (used,), wanted, taken, empty = cursor.children[0], _USED.unpack(cursor.extra), count * per_row, 0, 0
        spans: list[tuple[int, _Window, int, int]] = []  # (units before it, window, its first unit, its units)
        while inner.epoch == cursor.epoch:
            window = open_window(scope, inner)
            if used and used >= window.units:
                raise StateMismatchError(
                    "This state lies past the end of its window of documents. It is damaged, or a map or tokenizer "
                    "before pack has changed. Undo the change, or start an epoch with loader.reset(state)"
                )
            if (units := min(window.units - used, wanted - taken)) > 0:
                spans.append((taken, window, used, units))
                taken, used = taken + units, used + units
            if used < window.units:
                break
            empty = 0 if window.units else empty + self._window
            if empty > limits.rejected_in_a_row:
                raise ValueError(f"{self._nothing_to_pack()}. " + beyond("rejected_in_a_row", "The run of them", empty))
            inner, used = self.upstream.adopt(scope, window.after), 0
        if not taken:
            raise self._nothing_to_pack()

        def at(rows: Indices, attempt: int) -> Rows:
            return PackedRows(scope, self.name(), self._width, rows, functools.partial(_segments, spans, per_row))

        offset = cursor.offset + count if inner.epoch == cursor.epoch else 0
        return Stretch(-(-taken // per_row), at), _cursor(inner.epoch, offset, used, inner)

    def _open(self, scope: Scope, inner: Cursor) -> _Window:
        stretch, after = self.upstream.take(scope, inner, self._window)
        documents = stretch.whole()
        if (lengths := self._stored_lengths(documents)) is None:
            documents, lengths = _read_whole(documents)
        rows = best_fit(self._pieces(documents, lengths), self._width) if self._strategy == "best_fit" else None
        return _Window(documents, lengths, rows, after)

    def _stored_lengths(self, documents: Rows) -> Indices | None:
        names = list(self.upstream.fields() or ["tokens"])
        found = (documents.lengths(name) for name in (["tokens"] if "tokens" in names else names))
        return next((lengths for lengths in found if lengths is not None), None)

    def _pieces(self, documents: Rows, lengths: Indices) -> list[Piece]:
        pieces, width = [], self._width
        for document, length in enumerate(lengths.tolist()):
            if 0 < length <= width:
                pieces.append((document, 0, length))
            elif length and self._overlong == "error":
                reason = f"it has {length:,} tokens, and a row {width:,}. "
                raise blame(origin_of(documents, document), reason + 'Pass overlong="truncate", "split" or "drop"')
            elif length and self._overlong != "drop":
                end = length if self._overlong == "split" else width
                pieces += [(document, start, min(start + width, end)) for start in range(0, end, width)]
        return pieces

    def _nothing_to_pack(self) -> ValueError:
        dropped = f' or, being longer than {self._width:,} tokens, dropped by overlong="drop"' * (
            self._overlong == "drop"
        )
        return ValueError(f"pack has no tokens: the documents are all empty{dropped}")


def _cursor(epoch: int, offset: int, used: int, inner: Cursor) -> Cursor:
    return Cursor(epoch, offset, _USED.pack(used), (inner,))


def _segments(spans: list[tuple[int, _Window, int, int]], per_row: int, rows: Indices) -> list[Segments]:
    starts, parts = rows * per_row, []
    for before, window, first, units in spans:
        low, high = starts.searchsorted((before - per_row + 1, before + units)).tolist()
        if low < high:
            own = starts[low:high] + (first - before)
            parts.append(
                window.segments(np.arange(low, high), np.maximum(own, first), np.minimum(own + per_row, first + units))
            )
    return parts


def _read_whole(documents: Rows) -> tuple[Rows, Indices]:
    columns: dict[str, Any] = documents.read(None)
    check_names(columns)
    lead = "tokens" if "tokens" in columns else next((name for name in columns if is_sequence(columns[name][0])), None)
    if lead is None:
        raise FieldError(f"pack needs a field of tokens, and none of {list(columns)} is one. Use .tokenize first")
    columns[lead] = arrays = as_arrays(documents, lead, columns[lead])
    if not all(array.ndim for array in arrays):
        raise FieldError(f"pack needs a sequence in the field {lead!r}, not a single number")
    held = Held(columns, np.arange(len(documents)), functools.partial(origin_of, documents))
    return held, np.fromiter(map(len, arrays), np.int64, len(arrays))
