"""Arrays that stay in storage, such as Zarr's, HDF5's and xarray's, and are read a chunk at a time."""

import lzma
import math
import operator
import zlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices, empty_aligned, is_numeric
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._base.retry import is_transient
from jax_loader._base.threads import run_all
from jax_loader._fingerprint.data import Data, sample_of, sampled_rows
from jax_loader._nodes.leaves.stored_arrays import Region, Rows, Stored
from jax_loader._state.cursor import digest
from jax_loader._storage.arrays import bounds_of, groups, locate
from jax_loader._storage.blocks import BlockCache
from jax_loader._storage.remote import redact
from jax_loader._storage.store import FileChanged

_CACHED_CHUNKS = 16  # A chunk is cached only if this many of its size fit in the cache.
_CHUNKS_AT_ONCE = 8
_LARGE_ROW = 1 << 16  # Bytes. Each copy hands the GIL over, which costs more than copying a smaller row twice.
_MOST_CHECKSUMS = 1 << 17
_SAMPLED_VALUES = 1 << 12  # From the middle of a row that is too large to sample whole.


class LazyArray(Data):
    """Stored arrays end to end. Here a chunk is all that lies beside one stored chunk along the first axis.

    Rows of up to `sampled_whole` bytes are read whole for a sample.
    """

    def __init__(self, name: str, parts: Sequence[Stored], location: str, sampled_whole: int = 1 << 17) -> None:
        self._sampled_whole = sampled_whole
        self.name, self._parts, self._bounds = name, parts, bounds_of(part.shape[0] for part in parts)
        self.shape, self.dtype = (int(self._bounds[-1]), *parts[0].shape[1:]), parts[0].dtype
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.chunk_rows = max(min(int(np.max(part.chunks)), part.shape[0]) for part in parts)
        self._edges = [None if isinstance(part.chunks, int) else bounds_of(part.chunks) for part in parts]
        self._location, self._cache = location, BlockCache(location, self.chunk_rows)
        self._checksums: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return self.shape[0]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_checksums": self._checksums.copy()}  # Other threads may be adding to it.

    def first_rows(self, count: int) -> "LazyArray":
        kept = zip(self._parts, self._bounds[self._bounds < count].tolist(), strict=False)
        parts = [it._replace(shape=(min(it.shape[0], count - start), *it.shape[1:])) for it, start in kept]
        return LazyArray(self.name, parts, self._location, self._sampled_whole)

    def take(self, indices: Indices) -> np.ndarray:
        """A copy of these rows, for which no chunk is read twice."""
        self._check_size(self.row_bytes * bool(len(indices)))
        taken = empty_aligned((len(indices), *self.shape[1:]), self.dtype)
        if self.chunk_rows == 1 or self.chunk_rows * self.row_bytes * _CACHED_CHUNKS > limits.block_cache_bytes:
            for part, at in groups(locate(self._bounds, indices)):
                rows, places = np.unique(indices[at], return_inverse=True)
                values = self._read(part, rows - self._bounds[part])
                self._compare(part, (("row", row) for row in rows.tolist()), values[:, None])
                _copy_rows(values, places, taken, at)
            return taken
        touched = groups(self._chunk_starts(indices))
        at_once = limits.block_cache_bytes // max(self.chunk_rows * self.row_bytes, 1)
        for first in range(0, len(touched), at_once):
            own = touched[first : first + at_once]
            keys = [start for start, at in own for _ in range(len(at))]
            held = dict(zip(keys, self._cache.get_many(keys, self._load, _memory), strict=True))
            for start, at in own:
                _copy_rows(held[start], indices[at] - start, taken, at)
        return taken

    def lazy_rows(self, indices: Indices) -> list["LazyRow"] | None:
        """These rows, unread, if part of a row costs less to read than all of it."""
        is_large = self.row_bytes >= _LARGE_ROW and self.chunk_rows == 1
        uncached = self.chunk_rows * self.row_bytes * _CACHED_CHUNKS > limits.block_cache_bytes
        if len(self.shape) > 1 and is_numeric(self.dtype) and (self._parts[0].tiled or is_large or uncached):
            return [LazyRow(self, index) for index in indices.tolist()]
        return None

    def region(self, index: int, region: Region) -> np.ndarray:
        """Part of one row, for which only the stored chunks that it touches are read."""
        sides = [cut.stop - cut.start for cut in region]
        self._check_size(math.prod([*sides, *self.shape[1 + len(sides) :]]) * self.dtype.itemsize)
        part = int(locate(self._bounds, np.array(index)))
        row = index - int(self._bounds[part])
        return self._read(part, slice(row, row + 1), region)[0, ...]

    def sample(self) -> int | None:
        """Equal to that of the loaded array, unless rows are large, and the same however it is chunked."""
        runs = sampled_rows(self.shape)
        try:
            if self.row_bytes <= self._sampled_whole:
                return digest(*(sample_of(self.take(np.arange(run.start, run.stop))) for run in runs))
            side = int(_SAMPLED_VALUES ** (1 / max(1, len(self.shape) - 1)))
            middle = tuple(slice(size // 2, min(size // 2 + side, size)) for size in self.shape[1:])
            return digest(*(sample_of(self.region(row, middle)) for run in runs for row in range(run.start, run.stop)))
        except BadRecord:  # The batch that holds it will say so.
            return None

    def parts(self) -> Iterable[Any]:
        return [self.shape, str(self.dtype), *(it for part in self._parts for it in part.depends_on())]

    def _check_size(self, size: int) -> None:
        if size > limits.record_bytes:
            raise BadRecord(beyond_limit("record_bytes", f"the size in bytes of its {self.name!r}", size))

    def _chunk_starts(self, indices: Indices) -> Indices:
        """The first row of each row's chunk."""
        starts = np.empty_like(indices)
        for part, at in groups(locate(self._bounds, indices)):
            rows, edges = indices[at] - self._bounds[part], self._edges[part]
            own = rows - rows % self._parts[part].chunks if edges is None else edges[locate(edges, rows)]
            starts[at] = self._bounds[part] + own
        return starts

    def _load(self, starts: list[int]) -> list[np.ndarray]:
        """Neighbours are read together, since in a sliced array they may share a stored chunk."""
        runs: list[tuple[int, list[int]]] = []  # A part, and the edges of some of its chunks.
        for start, part in zip(starts, locate(self._bounds, np.array(starts)).tolist(), strict=True):
            row, (shape, _, chunks, *_), edges = start - int(self._bounds[part]), self._parts[part], self._edges[part]
            stop = min(row + chunks, shape[0]) if edges is None else int(edges[edges.searchsorted(row, "right")])  # type: ignore[operator]
            if runs and runs[-1][0] == part and runs[-1][1][-1] == row:
                runs[-1][1].append(stop)
            else:
                runs.append((part, [row, stop]))
        return [chunk for run in run_all(lambda run: self._load_run(*run), runs, _CHUNKS_AT_ONCE) for chunk in run]

    def _load_run(self, part: int, edges: list[int]) -> list[np.ndarray]:
        values = self._read(part, slice(edges[0], edges[-1]))
        # A view would keep its neighbours alive, outside the cache's budget.
        inner = [edge - edges[0] for edge in edges[1:-1]]
        chunks = [view.copy() for view in np.split(values, inner)] if inner else [values]
        self._compare(part, ((part, edge) for edge in edges[:-1]), chunks)
        return chunks

    def _compare(self, part: int, keys: Iterable[Hashable], blocks: Iterable[np.ndarray]) -> None:
        """Where the storage cannot tell that it has changed, what is read again must equal what was read before."""
        if self._parts[part].guarded or self.dtype.hasobject or self.dtype.names:
            return
        for key, block in zip(keys, blocks, strict=True):
            if key in self._checksums or len(self._checksums) < _MOST_CHECKSUMS:
                checksum = zlib.crc32(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
                if self._checksums.setdefault(key, checksum) != checksum:
                    raise FileChanged(
                        f"{self.name!r} in {self._location} has changed since it was first read. Make the source again"
                    )

    def _read(self, part: int, rows: Rows, region: Region = ()) -> np.ndarray:
        try:
            return self._parts[part].read(rows, region)
        except (LoaderError, MemoryError, ImportError):
            raise
        except Exception as error:
            if is_transient(error):
                raise
            cause = redact(f"{type(error).__name__}: {error}")
            if _is_damage(error):
                raise BadRecord(f"its chunk of {self.name!r} is damaged ({cause}). Copy or write it again") from error
            raise LoaderError(f"Cannot read the array {self.name!r}: {cause}. Check its storage") from error


@dataclass(frozen=True)
class LazyRow:
    """A row that `patches` reads part of."""

    array: LazyArray
    index: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    def __getitem__(self, region: Region) -> np.ndarray:
        return self.array.region(self.index, region)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[()], dtype)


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
