"""HDF5 files, whose datasets are joined end to end."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Columns, Indices, Wanted
from jax_loader._base.errors import LoaderError, not_a
from jax_loader._formats.chunked.reader import LONE, ChunkedReader, chosen, no_group
from jax_loader._formats.shards import warn_of_splits, without_empty
from jax_loader._nodes.leaves.lazy_arrays import Rows, Stored, h5py
from jax_loader._source import Source, source_of
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.arrays import bounds_of, locate
from jax_loader._storage.blocks import BlockCache
from jax_loader._storage.files import FileSet, RangeFile
from jax_loader._storage.listing import Options, Paths, find_files

_NAME = re.compile(r"\.(h5|hdf5?|he5)\Z", re.IGNORECASE)
_PAGE = 64 << 10


def read_hdf5(
    paths: Paths, *, group: str | None = None, keys: Sequence[str] | None = None, storage_options: Options = None
) -> Source:
    """Rows along the first axis of the datasets in an HDF5 group, with a field for each.

    Several files are joined end to end. Only the chunks that a batch needs are read, and a plain `shuffle()` keeps to
    a few chunks at a time. Needs the `hdf5` extra.

    Args:
        paths: A file, folder, glob, brace pattern or list of them, local or an fsspec URL.
        group: The group to read in each file, or one dataset, which is then `value`. Subgroups become `a/b` fields.
        keys: The datasets or subgroups to read, where not all have the same number of rows.
        storage_options: Passed to the fsspec file system.
    """
    return source_of(Hdf5Reader(paths, group, keys, storage_options))


class Hdf5Reader(ChunkedReader):
    kind = "read_hdf5"

    def __init__(self, paths: Paths, group: str | None, keys: Sequence[str] | None, options: Options) -> None:
        h5py.load()
        self.files = files = without_empty(find_files(paths, options, keep=_NAME.search, what="HDF5 files"))
        warn_of_splits(files)
        self._group, pages = (group or "").strip("/"), BlockCache(files.location)
        parts = [_File(files, number, pages).datasets(self._group, keys) for number in range(len(files))]
        for number, part in enumerate(parts):
            if _rows_of(part) != _rows_of(parts[0]):
                raise LoaderError(
                    f"{files.path(number)} has rows of {_rows_of(part)}, but {files.path(0)} has rows of "
                    f"{_rows_of(parts[0])}. Files are joined end to end; to put them side by side, use jl.zip"
                )
        self._bounds = bounds_of(next(iter(part.values())).shape[0] for part in parts)
        super().__init__(parts, files.location)

    def identity(self) -> Identity:
        arrays, files = super().identity(), self.files.identity(len(self))
        return Identity(len(self), digest(arrays.names, files.names, self._group), digest(arrays.sizes, files.sizes))

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        for number in np.unique(locate(self._bounds, indices)).tolist() if self.files.local else ():
            self.files.check(number)
        return super().read(indices, wanted)

    def key(self, index: int) -> str:
        number = int(locate(self._bounds, np.array(index)))
        return f"{self.files.path(number)}, row {index - self._bounds[number]}"


class _File:
    """It is opened for each read, so it pickles, survives a fork, and keeps no lock on the file."""

    def __init__(self, files: FileSet, number: int, pages: BlockCache) -> None:
        self._files, self._number, self._pages = files, number, pages

    def datasets(self, group: str, keys: Sequence[str] | None) -> dict[str, Stored]:
        path = self._files.path(self._number)
        try:
            with self._open() as file:
                if (node := file.get(group or "/")) is None:
                    raise no_group(group, path, list(file))
                found = dict(_datasets_in(node, "", ())) if isinstance(node, h5py.Group) else {LONE: node}
                names = chosen({name: dataset.shape for name, dataset in found.items()}, keys, path)
                places = {name: f"{group}/{name}" if isinstance(node, h5py.Group) else group for name in names}
                return {name: self._stored(file, places[name]) for name in names}
        except (OSError, RuntimeError, KeyError) as error:
            if "signature not found" in str(error):
                raise LoaderError(f"{path}: {not_a(self._files.read(self._number, 0, 256), 'HDF5')}") from error
            raise LoaderError(f"{path} cannot be read as HDF5: {error}. Check that it is complete") from error

    def _stored(self, file: Any, place: str) -> Stored:
        dataset = file[place]
        shape, dtype, pipeline = dataset.shape, dataset.dtype, dataset.id.get_create_plist()
        for code, *_ in map(pipeline.get_filter, range(pipeline.get_nfilters())):
            if not h5py.h5z.filter_avail(code):
                raise LoaderError(
                    f"{place} in {self._files.path(self._number)} needs HDF5's filter {code}. "
                    "Run pip install hdf5plugin, and import hdf5plugin before reading"
                )
        if dtype.kind == "O" and h5py.check_string_dtype(dtype):
            return Stored(shape, h5py.string_dtype(), _chunks(dataset), functools.partial(self._read_text, place))
        offset = dataset.id.get_offset() if dataset.file == file else None  # It may be a link to another file.
        if offset and dtype.kind in "iuf" and dataset.id.get_type() == h5py.h5t.py_create(dtype):
            return Stored(shape, dtype, 1, functools.partial(self._read_contiguous, offset, shape[1:], dtype))
        return Stored(shape, dtype, _chunks(dataset), functools.partial(self._read, place))

    def _read(self, place: str, rows: Rows) -> np.ndarray:
        with self._open() as file:
            return file[place][rows]

    def _read_text(self, place: str, rows: Rows) -> np.ndarray:
        with self._open() as file:
            return file[place].asstr("utf-8")[rows]

    def _read_contiguous(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], rows: Rows) -> np.ndarray:
        """Without h5py, which holds a global lock and would make one request after another."""
        numbers = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        width = math.prod(shape) * dtype.itemsize
        starts = offset + numbers * width
        data = bytearray().join(self._files.read_ranges(np.full(len(starts), self._number), starts, starts + width))
        return np.ndarray((len(starts), *shape), dtype, data)

    def _open(self) -> Any:
        files, number = self._files, self._number
        return h5py.File(files.path(number) if files.local else RangeFile(self._fetch, files.size(number)), "r")

    def _fetch(self, start: int, stop: int) -> bytes:
        """Small reads are mostly of metadata, which each opening reads again."""
        first = start - start % _PAGE
        if stop > first + _PAGE:
            return self._files.read(self._number, start, stop)
        page = self._pages.get((self._number, first), lambda: self._files.read(self._number, first, first + _PAGE), len)
        return page[start - first : stop - first]


def _datasets_in(group: Any, prefix: str, above: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """h5py's own `visititems` passes over links, and over a dataset's second name."""
    for name in sorted(group):
        if isinstance(member := group[name], h5py.Dataset):
            yield prefix + name, member
        elif isinstance(member, h5py.Group) and member not in (*above, group):
            yield from _datasets_in(member, f"{prefix}{name}/", (*above, group))


def _chunks(dataset: Any) -> int:
    return dataset.chunks[0] if dataset.chunks else 1


def _rows_of(part: dict[str, Stored]) -> str:
    """Equal for files that can be joined."""
    return ", ".join(f"{name}: {it.dtype.newbyteorder('=')}{list(it.shape[1:])}" for name, it in part.items())
