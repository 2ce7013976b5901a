"""Reads the documents of planned rows, and lays their tokens out."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Columns, Indices, Wanted, kind_of
from jax_loader._base.errors import FieldError
from jax_loader._plan.rows import Origins, Rows, flat_origins
from jax_loader._plan.scope import Scope
from jax_loader._read.ragged import as_arrays, common_dtype
from jax_loader._read.user_code import blame, origin_of

OWN_FIELDS = ("segment_ids", "positions")
_SHAPE, _DTYPE = operator.attrgetter("shape"), operator.attrgetter("dtype")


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
            columns = {
                name: self._laid_out(name, [piece for own in fields for piece in own[name]], gaps) for name in fields[0]
            }
            columns["segment_ids"], columns["positions"] = self._numbering(rows, sizes, gaps)
        return columns if wanted is None else {name: columns[name] for name in wanted}

    def _gaps(self, rows: Indices, sizes: Indices) -> list[tuple[int, int]]:
        """For each row that is not full, last first: the segments before its padding, and the padding's length."""
        if sizes.sum() == len(self) * self._width:
            return []
        free = self._width - np.bincount(rows, sizes).astype(np.int64)
        short = np.flatnonzero(free)[::-1]
        return list(zip(rows.searchsorted(short, "right").tolist(), free[short].tolist(), strict=True))

    def _laid_out(self, name: str, pieces: list[NDArray[Any]], gaps: list[tuple[int, int]]) -> NDArray[Any]:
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


def _pieces(part: Segments, wanted: Wanted) -> dict[str, list[NDArray[Any]]]:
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
            raise blame(origin_of(part.documents, documents[at]), reason + ". Leave that field out with .select")
        for at, start, stop in cuts:
            arrays[at] = arrays[at][start:stop]
        pieces[name] = arrays
    return pieces


@functools.lru_cache(maxsize=8)
def _patterns(width: int) -> tuple[memoryview, memoryview]:
    return np.arange(width, dtype=np.int32).data, np.zeros(width, np.int32).data
