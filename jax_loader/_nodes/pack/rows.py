"""Packed rows: lays the pieces of their documents out."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jax_loader._base.columns import Columns, Indices, Wanted, empty_aligned, named
from jax_loader._base.deferred import DeferredArray, copy_all
from jax_loader._base.errors import FieldError
from jax_loader._base.threads import Workers
from jax_loader._nodes.pack.layout import Segments
from jax_loader._nodes.pack.pieces import read_pieces
from jax_loader._nodes.pack.settings import Packing
from jax_loader._nodes.padding import Padding, count_tokens
from jax_loader._plan.rows import Origins, Rows, with_spans
from jax_loader._plan.scope import Scope
from jax_loader._plan.user_code import DTYPE, NDIM, common_dtype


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
        columns = [0] * len(self.rows)
        for part in self.resolve(self.rows):
            for row, document, start, stop in np.stack([part.row, part.document, part.start, part.stop], 1).tolist():
                columns[row] += bool(start and self.packing.bos is not None)
                origins[row] += with_spans(part.origin(document), start, stop, columns[row])
                columns[row] += stop - start
        return origins

    def read(self, wanted: Wanted) -> Columns:
        packing, runtime = self.packing, self.scope.runtime
        with (meter := runtime.meter).timing(self.scope.path + self.name, len(self)):
            theirs = wanted and tuple(name for name in wanted if not packing.makes(name))
            parts = [
                read_pieces(packing, meter, self.scope.path + self.name, it, theirs) for it in self.resolve(self.rows)
            ]
            for kind in ("arrays", "listed"):
                first, *others = (getattr(part, kind).keys() for part in parts)
                if uneven := [name for own in others for name in own ^ first]:
                    raise FieldError(
                        f"pack needs the same fields in every document, and some lack {uneven[0]!r}. Add it with .map, "
                        "or leave it out with .select"
                    )
            rows, columns = _joined([part.row for part in parts]), dict[str, Any]()
            grids = [
                _Grid(len(self), width, rows, _joined([part.sizes[budget] for part in parts]))
                for budget, width in enumerate(packing.widths)
            ]
            for name in parts[0].arrays:
                pieces = [piece for part in parts for piece in part.arrays[name]]
                if not pieces[0].ndim:
                    each = _Grid(len(self), packing.max_segments or 0, rows, np.ones_like(rows))
                    columns[name] = each.laid_out(name, [it[None] for it in pieces], packing.padding, runtime.workers)
                else:
                    grid = grids[packing.budget_of(name)]
                    columns[name] = grid.laid_out(name, pieces, packing.padding, runtime.workers)
                    count_tokens(meter, name, columns[name], grid.tokens, leads=False)
            for name in parts[0].listed:
                columns[name] = [[] for _ in range(len(self))]
                for row, value in zip(rows.tolist(), (it for part in parts for it in part.listed[name]), strict=True):
                    columns[name][row].append(value)
            for budget, (ids, positions), grid in zip(packing.budgets, packing.own_fields, grids, strict=True):
                columns[ids], columns[positions] = grid.numbering()
                count_tokens(meter, ids, columns[ids], grid.tokens, leads=budget not in packing.derived)
        return named(columns, wanted, len(self))


def _joined(arrays: list[Indices]) -> Indices:
    return np.concatenate(arrays) if arrays[1:] else arrays[0]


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

    def laid_out(self, name: str, pieces: list[np.ndarray], padding: Padding, workers: Workers) -> np.ndarray:
        dtypes = set(map(DTYPE, pieces))
        common = common_dtype(pieces) if len(dtypes) > 1 or pieces[0].shape == (0,) else pieces[0].dtype
        value, dtype = padding.of(name, common)
        rest = _token_shape(name, pieces)
        if rest and DeferredArray in set(map(type, pieces)):
            return self._written(pieces, value, empty_aligned((*self._shape, *rest), dtype), workers)
        if dtypes != {dtype}:
            pieces = [piece.astype(dtype, copy=False) for piece in pieces]
        for at, size in self._gaps:
            pieces.insert(at, np.full((size, *rest), value, dtype))
        try:
            data = bytearray().join(pieces)  # type: ignore[arg-type]
        except (TypeError, ValueError):  # Some piece is strided, or has a dtype that Python's buffers lack.
            data = bytearray().join(piece.tobytes() for piece in pieces)
        return np.frombuffer(data, dtype).reshape(*self._shape, *rest)

    def _written(self, pieces: list[np.ndarray], value: Any, out: np.ndarray, workers: Workers) -> np.ndarray:
        """Images are decoded straight into their places."""
        used, places = [0] * len(out), []
        for row, size in zip(self._rows.tolist(), self._sizes, strict=True):
            places.append(out[row, used[row] : used[row] + size])
            used[row] += size
        for row, size in enumerate(used):
            out[row, size:] = value
        copy_all(((place, piece) for place, piece in zip(places, pieces, strict=True) if len(piece)), workers)
        return out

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
