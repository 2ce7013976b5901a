"""Reads the documents of some packed rows, and lays them out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jax_loader._base.columns import Columns, Indices, Wanted, flat_columns, kind_of, named
from jax_loader._base.errors import FieldError
from jax_loader._nodes.pack.layout import Segments
from jax_loader._nodes.pack.settings import Packing
from jax_loader._nodes.padding import Padding, count_tokens, truncated
from jax_loader._plan.rows import Origins, Rows, flat_origins
from jax_loader._plan.scope import Scope
from jax_loader._plan.user_code import DTYPE, NDIM, as_arrays, common_dtype, record_error

_TOKEN_FIELDS = "tokens", "input_ids"


@dataclass
class PackedRows(Rows):
    scope: Scope
    name: str
    packing: Packing
    rows: Indices
    resolve: Callable[[Indices], list[Segments]]

    def __len__(self) -> int:
        return len(self.rows)

    def pick(self, rows: Indices | slice) -> Rows:
        return replace(self, rows=self.rows[rows])

    def origins(self) -> list[Origins]:
        origins: list[Any] = [[] for _ in self.rows]
        for part in self.resolve(self.rows):
            for row, document in zip(part.row.tolist(), part.document.tolist(), strict=True):
                origins[row] += flat_origins([_origin(part, document)])
        return origins

    def read(self, wanted: Wanted) -> Columns:
        packing, meter = self.packing, self.scope.runtime.meter
        with meter.timing(self.scope.path + self.name, len(self)):
            parts = self.resolve(self.rows)
            theirs = wanted and tuple(name for name in wanted if not packing.makes(name))
            fields = [self._pieces(part, theirs) for part in parts] if theirs != () else [{}]
            if uneven := [name for own in fields for name in own.keys() ^ fields[0].keys()]:
                raise FieldError(f"pack needs the same fields in every document, and some lack {uneven[0]!r}")
            rows, columns = _joined([part.row for part in parts]), {}
            grids = [
                _Grid(len(self), width, rows, _joined([self._sizes(part, budget) for part in parts]))
                for budget, width in enumerate(packing.widths)
            ]
            for name in fields[0]:
                pieces = [piece for own in fields for piece in own[name]]
                if not pieces[0].ndim:
                    each = _Grid(len(self), packing.max_segments or 0, rows, np.ones_like(rows))
                    columns[name] = each.laid_out(name, [piece[None] for piece in pieces], packing.padding)
                else:
                    grid = grids[packing.budget_of(name)]
                    columns[name] = grid.laid_out(name, pieces, packing.padding)
                    count_tokens(meter, name, columns[name], grid.tokens, leads=False)
            for (ids, positions), grid in zip(packing.own_fields, grids, strict=True):
                columns[ids], columns[positions] = grid.numbering()
                count_tokens(meter, ids, columns[ids], grid.tokens, leads=True)
        return named(columns, wanted, len(self))

    def _sizes(self, part: Segments, budget: int) -> Indices:
        if budget:
            return np.minimum(part.lengths[:, budget], self.packing.widths[budget])
        sizes = part.stop - part.start
        return sizes if self.packing.bos is None else sizes + (part.start > 0)

    def _pieces(self, part: Segments, wanted: Wanted) -> dict[str, list[np.ndarray]]:
        """By field, each segment's values."""
        packing, documents, pieces = self.packing, part.document.tolist(), {}
        distinct = sorted(set(documents))
        rows = part.documents(np.array(distinct))
        cut = np.flatnonzero((part.lengths > packing.widths).any(1)).tolist() if packing.overlong == "truncate" else []
        columns = flat_columns(rows.read(wanted and tuple(dict.fromkeys([*wanted, *packing.padding.ends]))))
        ends = {at: packing.padding.keeps_end(columns, distinct.index(documents[at]), left=False) for at in cut}
        if cut:
            self.scope.runtime.meter.count_truncated(self.scope.path + self.name, len(cut))
        packing.check_names(columns)
        if packing.bos is not None and wanted is None and not any(name.endswith(_TOKEN_FIELDS) for name in columns):
            raise FieldError(f"pack puts bos into the field 'tokens' or 'input_ids', not {list(columns)}. Rename one")
        for name, column in columns.items():
            if (kind := kind_of(column[0])) in ("text", "bytes"):
                raise FieldError(f"pack cannot lay out the {kind} of {name!r}. Leave it out with .select")
            arrays = list(map(dict(zip(distinct, as_arrays(rows, name, column), strict=True)).__getitem__, documents))
            per_record = packing.max_segments is not None and not any(map(NDIM, arrays))
            pieces[name] = arrays if per_record else self._cut(part, name, arrays, ends)
        return pieces

    def _cut(
        self, part: Segments, name: str, arrays: list[np.ndarray], ends: Mapping[int, set[int]]
    ) -> list[np.ndarray]:
        packing, budget = self.packing, self.packing.budget_of(name)
        lengths, repeated = part.lengths[:, budget].tolist(), not all(map(NDIM, arrays))
        if repeated:  # One number for a document goes to each of its tokens.
            arrays = [it if it.ndim else np.full(length, it) for it, length in zip(arrays, lengths, strict=True)]
        if list(map(len, arrays)) != lengths:
            at = next(at for at, array in enumerate(arrays) if len(array) != lengths[at])
            reason = f"it has {lengths[at]} tokens, but its {name!r} has the shape {arrays[at].shape}"
            raise record_error(_origin(part, part.document[at]), reason + ". Leave that field out with .select")
        stops = self._sizes(part, budget) if budget else part.stop
        (cut,) = (stops - part.start < part.lengths[:, budget]).nonzero()
        for at, start, stop in zip(cut.tolist(), part.start[cut].tolist(), stops[cut].tolist(), strict=True):
            whole, arrays[at] = arrays[at], arrays[at][start:stop]
            if packing.overlong == "truncate":
                keep_end = len(whole) in ends[at]
                arrays[at] = truncated(self.scope.runtime.meter, name, whole, stop, left=False, keep_end=keep_end)
            if start and packing.bos is not None:
                value, dtype = packing.padding.of(name, whole.dtype)
                first = whole[0] if repeated else packing.bos if name.rpartition("/")[2] in _TOKEN_FIELDS else value
                arrays[at] = np.concatenate([np.full((1, *whole.shape[1:]), first, dtype), arrays[at]])
        return arrays


def _joined(arrays: list[Indices]) -> Indices:
    return np.concatenate(arrays) if arrays[1:] else arrays[0]


def _origin(part: Segments, document: int) -> Origins:
    return part.documents(np.array([document])).origins()[0]


class _Grid:
    """Rows of one width. Pieces are joined as bytes, since NumPy would let go of the GIL for each one."""

    def __init__(self, count: int, width: int, rows: Indices, sizes: Indices) -> None:
        self._shape, self._rows, self._sizes = (count, width), rows, sizes.tolist()
        self.tokens = sum(self._sizes)
        # For each row that is not full, last first: the segments before its padding, and the padding's length.
        self._gaps: list[tuple[int, int]] = []
        if self.tokens < count * width:
            free = width - np.bincount(rows, sizes).astype(np.int64)
            short = np.flatnonzero(free)[::-1]
            self._gaps = list(zip(rows.searchsorted(short, "right").tolist(), free[short].tolist(), strict=True))

    def laid_out(self, name: str, pieces: list[np.ndarray], padding: Padding) -> np.ndarray:
        dtypes = set(map(DTYPE, pieces))
        common = common_dtype(pieces) if len(dtypes) > 1 or pieces[0].shape == (0,) else pieces[0].dtype
        value, dtype = padding.of(name, common)
        if dtypes != {dtype}:
            pieces = [piece.astype(dtype, copy=False) for piece in pieces]
        rest = _token_shape(name, pieces)
        for at, size in self._gaps:
            pieces.insert(at, np.full((size, *rest), value, dtype))
        try:
            data = bytearray().join(pieces)  # type: ignore[arg-type]
        except (TypeError, ValueError):  # Some piece is strided, or has a dtype that Python's buffers lack.
            data = bytearray().join(piece.tobytes() for piece in pieces)
        return np.frombuffer(data, dtype).reshape(*self._shape, *rest)

    def numbering(self) -> tuple[np.ndarray, np.ndarray]:
        """The segment ids and the positions."""
        (counting, zeros), rows = _patterns(self._shape[1]), self._rows
        ids, counts = (np.arange(1, len(rows) + 1) - rows.searchsorted(rows)).tolist(), self._sizes.copy()
        positions = [counting[:size] for size in counts]
        for at, size in self._gaps:
            ids.insert(at, 0)
            counts.insert(at, size)
            positions.insert(at, zeros[:size])
        numbers = np.array(ids, np.int32).repeat(counts), np.frombuffer(bytearray().join(positions), np.int32)
        return numbers[0].reshape(self._shape), numbers[1].reshape(self._shape)


def _token_shape(name: str, pieces: list[np.ndarray]) -> tuple[int, ...]:
    if set(map(NDIM, pieces)) == {1}:
        return ()
    shape, *others = {piece.shape[1:] for piece in pieces if piece.shape != (0,)}  # An empty list has no other axes.
    if others:
        raise FieldError(f"pack needs the same shape for every token of {name!r}. Even them out with .map")
    return shape


@functools.lru_cache(maxsize=8)
def _patterns(width: int) -> tuple[memoryview, memoryview]:
    return np.arange(width, dtype=np.int32).data, np.zeros(width, np.int32).data
