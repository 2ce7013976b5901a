"""`pack`: documents into rows, one fixed window of documents at a time."""

from __future__ import annotations

import bisect
import functools
import operator
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jax_loader._base.checks import one_of, whole_number
from jax_loader._base.columns import Columns, Indices, Kind, Wanted, kind_of
from jax_loader._base.errors import FieldError, StateMismatchError
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._nodes.shuffle import unshuffled
from jax_loader._plan.graph import node_name, varies
from jax_loader._plan.indexed import locate_records
from jax_loader._plan.node import Node, Stream, with_tunables
from jax_loader._plan.rows import BufferedRows, Origins, RowRange, Rows, flat_origins
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._plan.user_code import as_arrays, common_dtype, is_sequence, origin_of, record_error
from jax_loader._state.cursor import Cursor
from jax_loader._storage.arrays import bounds_of

_USED = struct.Struct("<Q")
# (document, first token, end token)
_Segment: TypeAlias = tuple[int, int, int]
OWN_FIELDS = ("segment_ids", "positions")
_SHAPE, _DTYPE = operator.attrgetter("shape"), operator.attrgetter("dtype")


class _Window:
    """Some documents, measured in units: tokens under "concat", and rows under "best_fit"."""

    def __init__(self, documents: Rows, lengths: Indices, rows: list[list[_Segment]] | None, after: Cursor) -> None:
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


class Pack(Stream):
    """The cursor holds the upstream's cursor at the start of a window, and how much of that window has been used."""

    kind = "pack"
    reads_to_plan = True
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

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        open_window = scope.runtime.scratch((scope.path, node_name(self)), lambda: functools.lru_cache(2)(self._open))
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
                raise ValueError(
                    f"{self._nothing_to_pack()}. " + beyond_limit("rejected_in_a_row", "The run of them", empty)
                )
            inner, used = with_tunables(self.upstream, scope, window.after), 0
        if not taken:
            raise self._nothing_to_pack()

        def at(rows: Indices, attempt: int) -> Rows:
            return PackedRows(scope, node_name(self), self._width, rows, functools.partial(_segments, spans, per_row))

        offset = cursor.offset + count if inner.epoch == cursor.epoch else 0
        return RowRange(-(-taken // per_row), at), _cursor(inner.epoch, offset, used, inner)

    def _open(self, scope: Scope, inner: Cursor) -> _Window:
        taken, after = self.upstream.take(scope, inner, self._window)
        documents = taken.whole()
        if (lengths := self._stored_lengths(documents)) is None:
            documents, lengths = _read_whole(documents)
        rows = best_fit(self._pieces(documents, lengths), self._width) if self._strategy == "best_fit" else None
        return _Window(documents, lengths, rows, after)

    def _stored_lengths(self, documents: Rows) -> Indices | None:
        names = list(self.upstream.fields() or ["tokens"])
        found = (documents.lengths(name) for name in (["tokens"] if "tokens" in names else names))
        return next((lengths for lengths in found if lengths is not None), None)

    def _pieces(self, documents: Rows, lengths: Indices) -> list[_Segment]:
        pieces, width = [], self._width
        for document, length in enumerate(lengths.tolist()):
            if 0 < length <= width:
                pieces.append((document, 0, length))
            elif length and self._overlong == "error":
                reason = f"it has {length:,} tokens, and a row {width:,}. "
                raise record_error(
                    origin_of(documents, document), reason + 'Pass overlong="truncate", "split" or "drop"'
                )
            elif length and self._overlong != "drop":
                end = length if self._overlong == "split" else width
                pieces += [(document, start, min(start + width, end)) for start in range(0, end, width)]
        return pieces

    def _nothing_to_pack(self) -> ValueError:
        why = f' or, being longer than {self._width:,} tokens, dropped by overlong="drop"'
        dropped = why if self._overlong == "drop" else ""
        return ValueError(f"pack has no tokens: the documents are all empty{dropped}")


def _cursor(epoch: int, offset: int, used: int, inner: Cursor) -> Cursor:
    return Cursor(epoch, offset, _USED.pack(used), (inner,))


def _segments(spans: list[tuple[int, _Window, int, int]], per_row: int, rows: Indices) -> list[Segments]:
    starts, parts = rows * per_row, []
    for before, window, first, units in spans:
        low, high = starts.searchsorted((before - per_row + 1, before + units)).tolist()
        if low < high:
            own = starts[low:high] + (first - before)
            stops = np.minimum(own + per_row, first + units)
            parts.append(window.segments(np.arange(low, high), np.maximum(own, first), stops))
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
    held = BufferedRows(columns, np.arange(len(documents)), functools.partial(origin_of, documents))
    return held, np.fromiter(map(len, arrays), np.int64, len(arrays))


def best_fit(pieces: Sequence[_Segment], capacity: int) -> list[list[_Segment]]:
    """Which documents share a row: longest first, each into the fullest row that has room. The order is frozen."""
    rows: list[list[_Segment]] = []
    room: list[tuple[int, int]] = []  # (free tokens, row), sorted.
    for piece in sorted(pieces, key=lambda piece: piece[1] - piece[2]):
        size = piece[2] - piece[1]
        at = bisect.bisect_left(room, (size, 0))
        if at == len(room):
            free, row = capacity, len(rows)
            rows.append([])
        else:
            free, row = room.pop(at)
        rows[row].append(piece)
        if free > size:
            bisect.insort(room, (free - size, row))
    # Rows follow the stream's order of their longest document. Left as they are, they would run from long to short.
    return [sorted(row) for row in sorted(rows, key=lambda row: row[0])]


class Segments(NamedTuple):
    """The parts of one window's documents that some rows hold, in order. The arrays have an entry for each part."""

    documents: Rows
    row: Indices
    document: Indices
    start: Indices
    stop: Indices
    length: Indices  # Of the whole document.


def check_names(names: Iterable[str]) -> None:
    if taken := [name for name in names if name in OWN_FIELDS]:
        raise FieldError(f"pack makes the field {taken[0]!r}, which the records already have. Rename or drop theirs")


class PackedRows(Rows):
    """Pieces are joined as bytes: NumPy would let go of the GIL for each one, and wait to get it back."""

    def __init__(
        self, scope: Scope, name: str, width: int, rows: Indices, resolve: Callable[[Indices], list[Segments]]
    ) -> None:
        self._scope, self._name, self._width, self._rows, self._resolve = scope, name, width, rows, resolve

    def __len__(self) -> int:
        return len(self._rows)

    def pick(self, rows: Indices | slice) -> Rows:
        return PackedRows(self._scope, self._name, self._width, self._rows[rows], self._resolve)

    def origins(self) -> list[Origins]:
        origins: list[Any] = [[] for _ in self._rows]
        for part in self._resolve(self._rows):
            for row, document in zip(part.row.tolist(), part.document.tolist(), strict=True):
                origins[row] += flat_origins([origin_of(part.documents, document)])
        return origins

    def read(self, wanted: Wanted) -> Columns:
        with self._scope.runtime.meter.timing(self._scope.path + self._name, len(self)):
            parts = self._resolve(self._rows)
            theirs = wanted and tuple(name for name in wanted if name not in OWN_FIELDS)
            fields = [_pieces(part, theirs) for part in parts] if theirs != () else [{}]
            if uneven := [name for own in fields for name in own.keys() ^ fields[0].keys()]:
                raise FieldError(f"pack needs the same fields in every document, and some lack {uneven[0]!r}")
            rows = np.concatenate([part.row for part in parts])
            sizes = np.concatenate([part.stop - part.start for part in parts])
            gaps = self._gaps(rows, sizes)
            pieces = {name: [piece for own in fields for piece in own[name]] for name in fields[0]}
            columns = {name: self._laid_out(name, own, gaps) for name, own in pieces.items()}
            columns["segment_ids"], columns["positions"] = self._numbering(rows, sizes, gaps)
        return columns if wanted is None else {name: columns[name] for name in wanted}

    def _gaps(self, rows: Indices, sizes: Indices) -> list[tuple[int, int]]:
        """For each row that is not full, last first: the segments before its padding, and the padding's length."""
        if sizes.sum() == len(self) * self._width:
            return []
        free = self._width - np.bincount(rows, sizes).astype(np.int64)
        short = np.flatnonzero(free)[::-1]
        return list(zip(rows.searchsorted(short, "right").tolist(), free[short].tolist(), strict=True))

    def _laid_out(self, name: str, pieces: list[np.ndarray], gaps: list[tuple[int, int]]) -> np.ndarray:
        dtype, rest = pieces[0].dtype, pieces[0].shape[1:]
        if len(set(map(_DTYPE, pieces))) > 1:
            dtype = common_dtype(pieces)
            pieces = [piece.astype(dtype, copy=False) for piece in pieces]
        if max(map(len, shapes := set(map(_SHAPE, pieces)))) > 1 and len({shape[1:] for shape in shapes}) > 1:
            raise FieldError(f"pack needs the same shape for every token of {name!r}. Even them out with .map")
        for at, size in gaps:
            pieces.insert(at, np.zeros((size, *rest), dtype))
        try:
            data = bytearray().join(pieces)  # type: ignore[arg-type]
        except (TypeError, ValueError):  # Some piece is strided, or has a dtype that Python's buffers lack.
            data = bytearray().join(piece.tobytes() for piece in pieces)
        return np.frombuffer(data, dtype).reshape(len(self), self._width, *rest)

    def _numbering(self, rows: Indices, sizes: Indices, gaps: list[tuple[int, int]]) -> tuple[Any, Any]:
        counting, zeros = _patterns(self._width)
        ids, counts = (np.arange(1, len(rows) + 1) - rows.searchsorted(rows)).tolist(), sizes.tolist()
        positions = [counting[:size] for size in counts]
        for at, size in gaps:
            ids.insert(at, 0)
            counts.insert(at, size)
            positions.insert(at, zeros[:size])
        numbers = np.array(ids, np.int32).repeat(counts), np.frombuffer(bytearray().join(positions), np.int32)
        return numbers[0].reshape(-1, self._width), numbers[1].reshape(-1, self._width)


def _pieces(part: Segments, wanted: Wanted) -> dict[str, list[np.ndarray]]:
    """By field, each segment's values."""
    documents = part.document.tolist()
    distinct = sorted(set(documents))
    rows, lengths, pieces = part.documents.pick(np.array(distinct)), part.length.tolist(), {}
    cut = np.flatnonzero(part.stop - part.start < part.length)
    cuts = list(zip(cut.tolist(), part.start[cut].tolist(), part.stop[cut].tolist(), strict=True))
    for name, column in rows.read(wanted).items():
        if (kind := kind_of(column[0])) in ("text", "bytes"):
            raise FieldError(f"pack cannot lay out the {kind} of {name!r}. Leave it out with .select")
        arrays = list(map(dict(zip(distinct, as_arrays(rows, name, column), strict=True)).__getitem__, documents))
        if not all(map(_SHAPE, arrays)):  # One number for a document goes to each of its tokens.
            arrays = [a if a.ndim else np.full(length, a) for a, length in zip(arrays, lengths, strict=True)]
        if list(map(len, arrays)) != lengths:
            at = next(at for at, array in enumerate(arrays) if len(array) != lengths[at])
            reason = f"it has {lengths[at]} tokens, but its {name!r} has the shape {arrays[at].shape}"
            raise record_error(origin_of(part.documents, documents[at]), reason + ". Leave that field out with .select")
        for at, start, stop in cuts:
            arrays[at] = arrays[at][start:stop]
        pieces[name] = arrays
    return pieces


@functools.lru_cache(maxsize=8)
def _patterns(width: int) -> tuple[memoryview, memoryview]:
    return np.arange(width, dtype=np.int32).data, np.zeros(width, np.int32).data
