"""One description for the arrays of Zarr, h5py, xarray and Dask."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._fingerprint.data import Unknown
from jax_loader._nodes.leaves.hdf5_library import filters_of, h5py, require_filters
from jax_loader._nodes.leaves.zarr_chunks import ChunkFiles
from jax_loader._storage.files import FileSet
from jax_loader._storage.listing import find_files, is_url, named_files

Rows: TypeAlias = slice | Indices  # Rising, with no repeats.
Region: TypeAlias = tuple[slice, ...]  # Along a row's leading axes, inside its bounds. An empty one is the whole row.
Read: TypeAlias = Callable[[Rows, Region], np.ndarray]

_LARGEST_HASHED = 64 << 20  # Bytes. A larger array of xarray's goes by its file's stamps, so that it is not read.


class Stored(NamedTuple):
    """An array in storage. Its functions must pickle. One with no axes reads as one row."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: int | Sequence[int]  # The rows in every chunk, or in each. It is 1 if any row can be read alone.
    read: Read
    depends_on: Callable[[], Iterable[Any]] = tuple  # All that decides its values, as in `Data.parts`.
    guarded: bool = True  # Whether `read` raises once the storage has changed.
    tiled: bool = False  # Whether a row lies in several chunks.


def row_numbers(rows: Rows) -> Indices:
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def as_stored(value: Any) -> Stored | None:
    """An array of Zarr, h5py, xarray or Dask, or `None` for anything that is better loaded."""
    if not all(hasattr(value, name) for name in ("chunks", "dtype", "shape")) or not value.shape:
        return None
    if hasattr(value, "isel"):
        return of_xarray(value, value.dims[0])
    if hasattr(value, "store_path"):
        root = getattr(value.store, "root", None)  # Only a local store has one.
        return of_zarr(value, root and ChunkFiles(os.path.join(root, value.path), value))
    if not type(value).__module__.startswith("h5py"):
        chunks = value.chunks[0] if value.chunks else 1
        return Stored(value.shape, value.dtype, chunks, functools.partial(_indexed, value), _unknown(value), False)
    if value.file.driver != "sec2":  # It has no path at which to open it again.
        return None
    if value.file.mode != "r":
        value.file.flush()
    path = os.path.abspath(value.file.filename)
    stored = of_hdf5(value, functools.partial(_from_hdf5, path, value.name, filters_of(value)))
    own = functools.partial(_with_files, path, value.name)
    return stored._replace(depends_on=_unknown(value) if value.is_virtual or value.external else own, guarded=False)


def of_hdf5(dataset: Any, read: Read) -> Stored:
    """The axes of an array type follow those of the dataset."""
    dtype = dataset.dtype
    shape, chunks = (*dataset.shape, *dtype.shape), dataset.chunks or (1,)
    return Stored(shape, dtype.base, chunks[0], read, tiled=_is_tiled(shape, chunks))


def of_zarr(array: Any, local: ChunkFiles | None) -> Stored:
    read = functools.partial(_from_zarr, array, local)
    depends_on = functools.partial(zarr_files, local.folder, None) if local else _unknown(array)
    chunks = array.chunks or (1,)
    return Stored(array.shape, array.dtype, chunks[0], read, depends_on, bool(local), _is_tiled(array.shape, chunks))


def of_xarray(array: Any, dim: Any, source: str | None = None) -> Stored:
    """A `DataArray` or a `Variable`, with `dim` first. `source` is the path that its dataset came from."""
    variable = getattr(array, "variable", array)
    if not isinstance(variable.dtype, np.dtype):  # Categories and time zones are pandas' types, and so in memory.
        variable = type(variable)(variable.dims, values_of(variable))
    shape = variable.sizes[dim], *(size for name, size in variable.sizes.items() if name != dim)
    chunks = variable.chunksizes.get(dim) or int(variable.encoding.get("preferred_chunks", {}).get(dim, 1))
    read = functools.partial(_from_xarray, variable, dim)
    labels = list(getattr(array, "indexes", {}).values())
    depends_on = functools.partial(_xarray_parts, variable, dim, variable.encoding.get("source", source), labels)
    sides = {**variable.encoding.get("preferred_chunks", {}), **variable.chunksizes}
    tiled = any(np.max(sides.get(name, size)) < size for name, size in variable.sizes.items() if name != dim)
    return Stored(shape, variable.dtype, chunks, read, depends_on, is_loaded(variable), tiled)


def values_of(variable: Any) -> np.ndarray:
    """NumPy has no time zones, so dates with one are given in UTC."""
    if getattr(variable.dtype, "tz", None) is None or not variable.ndim:
        return np.asarray(variable.values)
    return variable.to_index().tz_convert(None).to_numpy()


def is_loaded(variable: Any) -> bool:
    """xarray has no public way to tell. Should this one go, only an array with no file counts as loaded."""
    return bool(getattr(variable, "_in_memory", not variable.chunks and not variable.encoding))


def _is_tiled(shape: Sequence[int], chunks: Sequence[int]) -> bool:
    return any(side < size for side, size in zip(chunks[1:], shape[1:], strict=False))


def _indexed(array: Any, rows: Rows, region: Region) -> np.ndarray:
    return np.asarray(array[rows, *region])


def _from_zarr(array: Any, local: ChunkFiles | None, rows: Rows, region: Region) -> np.ndarray:
    try:
        if not array.shape:
            return np.array([array[()]], array.dtype)
        return array[rows, *region] if isinstance(rows, slice) else array.oindex[rows, *region]
    finally:
        if local:
            local.check(rows, region)  # Afterwards, so that a write during the read is caught too.


def _from_hdf5(path: str, name: str, filters: tuple[int, ...], rows: Rows, region: Region) -> np.ndarray:
    """h5py's objects do not pickle, and their owner may have closed them."""
    require_filters(filters, f"The dataset {name!r} in {path}")
    with h5py.File(path, "r") as file:
        return hdf5_values(file[name], rows, region)


def hdf5_values(dataset: Any, rows: Rows, region: Region) -> np.ndarray:
    """h5py cannot index the axes of an array type."""
    if not (axes := len(dataset.shape)):
        (values := np.empty(1, dataset.dtype))[0] = dataset[()]
        return values
    own = axes - 1
    return dataset[rows, *region[:own]][*[slice(None)] * axes, *region[own:]]


def _from_xarray(variable: Any, dim: Any, rows: Rows, region: Region) -> np.ndarray:
    cuts = dict(zip((name for name in variable.dims if name != dim), region, strict=False))
    # Transposing before loading would make xarray index every element.
    return np.moveaxis(variable.isel({dim: rows, **cuts}).values, variable.get_axis_num(dim), 0)


def _xarray_parts(variable: Any, dim: Any, source: Any, labels: list[Any]) -> list[Any]:
    """Labels tell one slice of a file from another. What Dask computes may rest on anything."""
    form = [dim, variable.dims]
    if is_loaded(variable) or math.prod(variable.shape) * variable.dtype.itemsize <= _LARGEST_HASHED:
        return [*form, as_plain(variable.compute().values)]
    if variable.chunks or not isinstance(source, str) or is_url(source) or not os.path.exists(source):
        return [Unknown("a lazy array of xarray's")]
    decoding = {key: str(variable.encoding.get(key)) for key in ("scale_factor", "add_offset", "_FillValue", "units")}
    return [*form, *(as_plain(np.asarray(it)) for it in labels), decoding, _files_at(source)]


def as_plain(values: np.ndarray) -> np.ndarray:
    """Dates of cftime and pandas become text, which a fingerprint can take."""
    return values.astype(str) if values.dtype.hasobject and values.size and hasattr(values.flat[0], "day") else values


def _unknown(array: Any) -> Callable[[], Iterable[Any]]:
    return functools.partial(list, [Unknown(f"an array of {type(array).__module__.partition('.')[0]}")])


def _with_files(path: str, name: str) -> list[Any]:
    return [name, _files_at(path)]


def zarr_files(folder: str, options: Any) -> list[FileSet]:
    """An array's metadata, which listings hide in version 2, and its chunks."""
    metadata = named_files(folder, [".zarray", ".zattrs", "zarr.json"], options)
    try:
        return [metadata, find_files(folder, options)]
    except FileNotFoundError:  # No chunk has been written.
        return [metadata]


def _files_at(path: str) -> FileSet:
    return find_files([path])
