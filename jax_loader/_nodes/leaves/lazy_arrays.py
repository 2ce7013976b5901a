"""Arrays that stay in storage, such as Zarr's, HDF5's and xarray's, and are read a chunk at a time."""

import functools
import lzma
import math
import operator
import os
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jax_loader._base.checks import LazyModule, require
from jax_loader._base.columns import Indices, empty_aligned
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._base.limits import limits
from jax_loader._base.retry import is_transient
from jax_loader._base.threads import run_all
from jax_loader._storage.arrays import bounds_of, groups, locate
from jax_loader._storage.blocks import BlockCache
from jax_loader._storage.remote import redact

h5py = LazyModule("h5py", functools.partial(require, extra="hdf5", purpose="Reading HDF5"))
Rows: TypeAlias = slice | Indices  # Rising, with no repeats.

_CACHED_CHUNKS = 16  # A chunk is cached only if this many of its size fit in the cache.
_CHUNKS_AT_ONCE = 8
_LARGE_ROW = 1 << 16  # Bytes. Each copy hands the GIL over, which costs more than copying a smaller row twice.


class Stored(NamedTuple):
    """An array in storage."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: int | Sequence[int]  # The rows in every chunk, or in each. It is 1 if any row can be read alone.
    read: Callable[[Rows], np.ndarray]  # It must pickle.


class LazyArray:
    """Stored arrays end to end. Here a chunk is all that lies beside one stored chunk along the first axis."""

    def __init__(self, name: str, parts: Sequence[Stored], location: str) -> None:
        self.name, self._parts, self._bounds = name, parts, bounds_of(part.shape[0] for part in parts)
        self.shape, self.dtype = (int(self._bounds[-1]), *parts[0].shape[1:]), parts[0].dtype
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.chunk_rows = max(min(int(np.max(part.chunks)), part.shape[0]) for part in parts)
        self._cache = BlockCache(location, self.chunk_rows)

    def __len__(self) -> int:
        return self.shape[0]

    def take(self, indices: Indices) -> np.ndarray:
        """A copy of these rows, for which no chunk is read twice."""
        taken = empty_aligned((len(indices), *self.shape[1:]), self.dtype)
        if self.chunk_rows == 1 or self.chunk_rows * self.row_bytes * _CACHED_CHUNKS > limits.block_cache_bytes:
            for part, at in groups(locate(self._bounds, indices)):
                rows, places = np.unique(indices[at], return_inverse=True)
                values = self._read(part, rows - self._bounds[part])
                _copy_rows(values, places, taken, at)
            return taken
        touched = groups(locate(self._edges, indices))
        at_once = limits.block_cache_bytes // max(self.chunk_rows * self.row_bytes, 1)
        for first in range(0, len(touched), at_once):
            own = touched[first : first + at_once]
            keys = [chunk for chunk, at in own for _ in range(len(at))]
            held = dict(zip(keys, self._cache.get_many(keys, self._load, _memory), strict=True))
            for chunk, at in own:
                _copy_rows(held[chunk], indices[at] - self._edges[chunk], taken, at)
        return taken

    @functools.cached_property
    def _edges(self) -> Indices:
        """Where each chunk starts, and where the last one stops."""
        starts = [
            first + (np.arange(0, shape[0], chunks) if isinstance(chunks, int) else bounds_of(chunks)[:-1])
            for first, (shape, _, chunks, _) in zip(self._bounds, self._parts, strict=False)
        ]
        return np.concatenate([*starts, self._bounds[-1:]])

    def _load(self, chunks: list[int]) -> list[np.ndarray]:
        """Neighbours are read together, since in a sliced array they may share a stored chunk."""
        numbers = np.array(chunks)
        parts = locate(self._bounds, self._edges[numbers])
        runs = np.split(numbers, np.flatnonzero((np.diff(numbers) != 1) | (np.diff(parts) != 0)) + 1)
        return [chunk for run in run_all(self._load_run, runs, _CHUNKS_AT_ONCE) for chunk in run]

    def _load_run(self, chunks: Indices) -> list[np.ndarray]:
        edges = self._edges[chunks[0] : chunks[-1] + 2]
        part = int(locate(self._bounds, edges[0]))
        values = self._read(part, slice(*(edges[[0, -1]] - self._bounds[part]).tolist()))
        # A view would keep its neighbours alive, outside the cache's budget.
        return [values] if len(chunks) == 1 else [view.copy() for view in np.split(values, edges[1:-1] - edges[0])]

    def _read(self, part: int, rows: Rows) -> np.ndarray:
        try:
            return self._parts[part].read(rows)
        except (LoaderError, MemoryError, ImportError):
            raise
        except Exception as error:
            if is_transient(error):
                raise
            cause = redact(f"{type(error).__name__}: {error}")
            if _is_damage(error):
                raise BadRecord(f"its chunk of {self.name!r} is damaged ({cause}). Copy or write it again") from error
            raise LoaderError(f"Cannot read the array {self.name!r}: {cause}. Check its storage") from error


def _copy_rows(source: np.ndarray, rows: Indices, target: np.ndarray, places: Indices) -> None:
    if target[:1].nbytes < _LARGE_ROW:
        target[places] = source[rows]
        return
    for row, place in zip(rows.tolist(), places.tolist(), strict=True):  # One copy in place of two.
        target[place] = source[row]


def _is_damage(error: Exception) -> bool:
    """Whether a codec raised it. Those raise `OSError` too, but with no `errno`."""
    if isinstance(error, OSError):
        return error.errno is None and not isinstance(error, PermissionError | FileNotFoundError)
    return isinstance(error, RuntimeError | ValueError | EOFError | zlib.error | lzma.LZMAError)


def _memory(chunk: np.ndarray) -> int:
    return chunk.nbytes + (sum(map(operator.length_hint, chunk.flat)) if chunk.dtype.hasobject else 0)


def as_stored(value: Any) -> Stored | None:
    """An array of Zarr, h5py, xarray or Dask, or `None` for anything that is better loaded."""
    if not all(hasattr(value, name) for name in ("chunks", "dtype", "shape")) or not value.shape:
        return None
    if hasattr(value, "isel"):
        return of_xarray(value, value.dims[0])
    read = functools.partial(_indexed, value)
    if type(value).__module__.startswith("h5py"):
        if value.file.driver != "sec2":  # It has no path at which to open it again.
            return None
        if value.file.mode != "r":
            value.file.flush()
        read = functools.partial(_from_hdf5, os.path.abspath(value.file.filename), value.name)
    return Stored(value.shape, value.dtype, value.chunks[0] if value.chunks else 1, read)


def of_xarray(array: Any, dim: Any) -> Stored:
    """A `DataArray` or a `Variable`, with `dim` as its first axis."""
    variable = getattr(array, "variable", array)
    shape = variable.sizes[dim], *(size for name, size in variable.sizes.items() if name != dim)
    chunks = variable.chunksizes.get(dim) or int(variable.encoding.get("preferred_chunks", {}).get(dim, 1))
    return Stored(shape, variable.dtype, chunks, functools.partial(_from_xarray, variable, dim))


def _indexed(array: Any, rows: Rows) -> np.ndarray:
    return np.asarray(array[rows])


def _from_hdf5(path: str, name: str, rows: Rows) -> np.ndarray:
    """h5py's objects do not pickle, and their owner may have closed them."""
    with h5py.File(path, "r") as file:
        return file[name][rows]


def _from_xarray(variable: Any, dim: Any, rows: Rows) -> np.ndarray:
    # Transposing before loading would make xarray index every element.
    return np.moveaxis(variable.isel({dim: rows}).values, variable.get_axis_num(dim), 0)
