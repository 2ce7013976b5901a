"""`.npy` and `.npz` files."""

import functools
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Column, Columns, Indices, Kind, Wanted, empty_aligned, interleave, is_numeric
from jax_loader._base.errors import BadRecord, LoaderError, escaping_errors
from jax_loader._base.threads import run_io
from jax_loader._formats.finding.data_files import find_data, starting_with
from jax_loader._formats.numpy_layout import NPY_MAGIC, Stored, arrays_in, headers_of, load
from jax_loader._formats.shards import PagedReader
from jax_loader._nodes.leaves.reader import ReaderTraits
from jax_loader._source import Source, source_of
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.arrays import bounds_of, groups, locate
from jax_loader._storage.blocks import BlockCache
from jax_loader._storage.listing import Options, Path, Paths, with_index

_NAME = re.compile(r"\.np[yz]\Z", re.IGNORECASE)
_IS_NPY = starting_with(NPY_MAGIC)


@escaping_errors()
def read_numpy(
    path: Paths, *, keys: Sequence[str] | None = None, index: Path | None = None, storage_options: Options = None
) -> Source:
    """Reads the rows of NumPy files. A `.npy` gives the field `value`, and a `.npz` a field for each array.

    Several files are joined end to end. Local files are memory-mapped, except for `savez_compressed` ones, which are
    unpacked into memory. Object arrays are refused, since loading one can run code.

    Args:
        path: A file, folder, glob, brace pattern or list of them, local or an fsspec URL.
        keys: The arrays of a `.npz` to read, where not all have the same number of rows.
        index: The folder or URL that `jax-loader index --index` wrote to, if the index is not beside the data.
        storage_options: Passed to the fsspec file system.

    Example:
        >>> np.savez("digits.npz", image=np.zeros((10, 8, 8)), label=np.arange(10))
        >>> jl.read_numpy("digits.npz")[3]["image"].shape
        (8, 8)
    """
    storage_options = with_index(storage_options, index, path)
    return source_of(NumpyReader(path, keys, storage_options))


class NumpyReader(PagedReader):
    kind = "read_numpy"
    _traits = ReaderTraits(cheap_rereads=True, caches_blocks=True)

    def __init__(self, path: Paths, keys: Sequence[str] | None = None, storage_options: Options = None) -> None:
        files = find_data(path, storage_options, keep=_NAME.search, what=".npy or .npz files", lookalike=_IS_NPY)
        super().__init__(files)
        found = run_io(functools.partial(arrays_in, files, headers_of(files)), range(len(files)))
        # Files with no rows are ignored in choosing the fields.
        filled = [at for at, arrays in enumerate(found) if any(it.shape[:1] != (0,) for it in arrays.values())] or [0]
        self._arrays = {number: _chosen(found[number], keys, files.path(number)) for number in filled}
        self._first = first = self._arrays[filled[0]]
        counts = np.zeros(len(files), np.int64)
        for number, arrays in self._arrays.items():
            counts[number] = next(iter(arrays.values())).shape[0]
            if _rows_of(arrays) != _rows_of(first):
                raise LoaderError(
                    f"{files.path(number)} has rows of {_rows_of(arrays)}, but {files.path(filled[0])} has rows of "
                    f"{_rows_of(first)}. Files are joined end to end; to put them side by side, use jl.zip"
                )
        self.bounds = bounds_of(counts)
        self._cache = BlockCache(files.location, int(np.diff(self.bounds).max()))
        self._fields = {
            name: (key, path)
            for key, stored in self._first.items()
            for name, path in _members(stored.dtype, "" if key == "value" and stored.dtype.names else key, ())
        }

    def identity(self) -> Identity:
        records, names, sizes = super().identity()
        return Identity(records, digest(names, *sorted(self._fields)), sizes)

    def fields(self) -> Mapping[str, Kind]:
        return {name: _kind(self._no_rows(name)) for name in self._fields}

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        shape = self._no_rows(field).shape if field in self._fields else ()
        return np.full(len(indices), shape[1], np.int64) if len(shape) > 1 else None

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        fields = {name: self._fields[name] for name in (self._fields if wanted is None else wanted)}
        keys = tuple(dict.fromkeys(key for key, _ in fields.values()))
        parts = []
        for number, rows in groups(locate(self.bounds, indices)):
            taken = self._take(number, keys, indices[rows] - self.bounds[number])
            parts.append((rows, {name: _column(_within(taken[key], path)) for name, (key, path) in fields.items()}))
        return interleave(parts, len(indices))

    def _depends_on(self) -> tuple[Any, ...]:
        return (self.files, self._fields)

    def _sequence_starts(self) -> Indices:
        return self.bounds[:-1]

    def _no_rows(self, name: str) -> np.ndarray:
        key, path = self._fields[name]
        return _within(np.empty((0, *self._first[key].shape[1:]), self._first[key].dtype), path)

    def _take(self, number: int, keys: tuple[str, ...], rows: Indices) -> dict[str, np.ndarray]:
        files, arrays = self.files, self._arrays[number]
        whole = tuple(key for key in keys if arrays[key].member or (arrays[key].fortran and not files.local))
        loaded = self._cache.get(
            (number, whole),
            lambda: {key: load(files, number, arrays[key]) for key in whole},
            lambda block: sum(array.nbytes for array in block.values()),
            len(rows),
        ) if whole else {}  # fmt: skip
        taken = {key: _gather(array, rows) for key, array in loaded.items()}
        direct = {key: arrays[key] for key in keys if key not in whole}
        if not files.local:
            return taken | {key: self._download(number, stored, rows) for key, stored in direct.items()}
        with files.mapped(number) as view:
            return taken | {key: _gather(stored.over(view, stored.offset), rows) for key, stored in direct.items()}

    def _download(self, number: int, stored: Stored, rows: Indices) -> np.ndarray:
        first, width = self.bounds[number], stored.nbytes // stored.shape[0]

        def extents(indices: Indices) -> tuple[Indices, Indices, Indices]:
            starts = stored.offset + (indices - first) * width
            return np.full(len(indices), number), starts, starts + width

        indices, fetch = first + rows, self.files.read_ranges
        data = bytearray().join(self._pages.read(indices, extents, fetch) if self._pages else fetch(*extents(indices)))
        return np.ndarray((len(rows), *stored.shape[1:]), stored.dtype, data)


def _chosen(arrays: dict[str, Stored], keys: Sequence[str] | None, path: str) -> dict[str, Stored]:
    shapes = ", ".join(f"{key} {stored.shape}" for key, stored in arrays.items()) or "no arrays"
    keys = list(arrays) if keys is None else [keys] if isinstance(keys, str) else keys
    for key in keys:
        if key not in arrays:
            raise ValueError(f"keys= names {key!r}, but {path} has {shapes}")
        if arrays[key].dtype.hasobject:
            raise LoaderError(
                f"{key!r} in {path} is an object array. Those are pickles, which can run code, so they are never "
                "loaded. Save it with a numeric or string dtype, or leave it out with keys="
            )
    counts = {arrays[key].shape[:1] for key in keys}
    if len(counts) != 1 or counts == {()}:
        raise LoaderError(f"{path} has {shapes}. Records need arrays with equally many rows: choose them with keys=")
    return {key: arrays[key] for key in keys}


def _rows_of(arrays: dict[str, Stored]) -> str:
    """Equal for files that can be joined."""
    return ", ".join(
        f"{key}: {'strings' if stored.dtype.kind in 'US' else stored.dtype.newbyteorder('=')}{list(stored.shape[1:])}"
        for key, stored in sorted(arrays.items(), key=lambda item: item[0])
    )


def _members(dtype: np.dtype[Any], name: str, path: tuple[str, ...]) -> list[tuple[str, tuple[str, ...]]]:
    """A structured array has a field for each member."""
    if not dtype.base.names:
        return [(name, path)]
    prefix = name and f"{name}/"
    return [found for part in dtype.base.names for found in _members(dtype.base[part], prefix + part, (*path, part))]


def _within(array: np.ndarray, path: tuple[str, ...]) -> np.ndarray:
    return functools.reduce(lambda outer, name: outer[name], path, array)  # type: ignore[call-overload]


def _gather(array: np.ndarray, rows: Indices) -> np.ndarray:
    if not array.flags.c_contiguous or not array.nbytes:
        return array[rows]
    # As bytes, because `take` first copies all of an unaligned array, as those in a .npz are.
    taken = empty_aligned((len(rows), array.nbytes // len(array)), np.uint8)
    array.reshape(len(array), -1).view(np.uint8).take(rows, axis=0, out=taken, mode="clip")
    return taken.view(array.dtype).reshape(len(rows), *array.shape[1:])


def _kind(array: np.ndarray) -> Kind:
    if array.ndim == 1 and array.dtype.kind in "US":
        return "text" if array.dtype.kind == "U" else "bytes"
    return "number" if is_numeric(array.dtype) else "object"


def _column(array: np.ndarray) -> Column:
    array = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
    if array.dtype.kind == "U":
        letters = np.frombuffer(array.tobytes(), array.dtype.str[0] + "u4")
        if letters.max(initial=0) > sys.maxunicode:  # NumPy would hand Python an impossible string.
            raise BadRecord("its text is not valid Unicode. The file is damaged: copy or save it again")
    return array.tolist() if array.dtype.kind in "US" else array
