"""Zarr arrays and groups, in versions 2 and 3."""

import functools
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_loader._base.checks import LazyModule, require
from jax_loader._base.columns import Columns, Indices, Wanted
from jax_loader._base.errors import LoaderError
from jax_loader._formats.chunked.reader import LONE, ChunkedReader, chosen, no_group
from jax_loader._nodes.leaves.lazy_arrays import Rows, Stored
from jax_loader._source import Source, source_of
from jax_loader._storage.arrays import decode
from jax_loader._storage.listing import Options, Path, named_files

zarr = LazyModule("zarr", functools.partial(require, extra="zarr", purpose="Reading Zarr"))
_VERSIONS = {"zarr.json": 3, ".zgroup": 2, ".zarray": 2}


def read_zarr(
    path: Path, *, group: str | None = None, keys: Sequence[str] | None = None, storage_options: Options = None
) -> Source:
    """Rows along the first axis of the arrays in a Zarr group, with a field for each. A lone array is `value`.

    Only the chunks that a batch needs are read, and a plain `shuffle()` keeps to a few chunks at a time. For a store
    with named dimensions, use `from_xarray`. Needs the `zarr` extra.

    Args:
        path: The store's folder, local or an fsspec URL.
        group: The group or the array to read, by its path in the store. Arrays in subgroups become `a/b` fields.
        keys: The arrays or subgroups to read, where not all have the same number of rows.
        storage_options: Passed to the fsspec file system.
    """
    return source_of(ZarrReader(path, group, keys, storage_options))


class ZarrReader(ChunkedReader):
    kind = "read_zarr"

    def __init__(self, path: Path, group: str | None, keys: Sequence[str] | None, options: Options) -> None:
        zarr.load()
        found = named_files(path, list(_VERSIONS), options)
        if (found.sizes < 0).all():
            raise FileNotFoundError(
                f"{found.location} is not a Zarr store: it has no zarr.json, .zgroup or .zarray. Check the path"
            )
        self._metadata = found.subset(np.flatnonzero(found.sizes >= 0)[:1])
        store = decode(found.root) if found.local else str(path)
        try:
            root = zarr.open(
                store,
                mode="r",
                zarr_format=_VERSIONS[self._metadata.names[0]],
                storage_options=None if found.local else dict(options or {}),
            )
            node = root.get(group.strip("/")) if group and isinstance(root, zarr.Group) else None if group else root
            arrays = _arrays_in(root if node is None else node)
        except (ValueError, TypeError, KeyError) as error:
            raise LoaderError(f"{found.location} cannot be read as Zarr: {error}. Check its metadata") from error
        if group and node is None:
            raise no_group(group, found.location, list(arrays))
        location = posixpath.join(found.location, group.strip("/")) if group else found.location
        names = chosen({name: array.shape for name, array in arrays.items()}, keys, location)
        super().__init__([{name: _stored(name, arrays[name], location) for name in names}], location)

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        columns = super().read(indices, wanted)
        if self._metadata.local:
            self._metadata.check(0)  # A store that has gone would read as fill values.
        return columns

    def key(self, index: int) -> str:
        return f"{self.location}, row {index}"


def _arrays_in(node: Any) -> dict[str, Any]:
    members = [(LONE, node)] if isinstance(node, zarr.Array) else sorted(node.members(max_depth=None))
    return {name: member for name, member in members if isinstance(member, zarr.Array)}


def _stored(name: str, array: Any, location: str) -> Stored:
    if any(getattr(codec, "codec_id", None) == "pickle" for codec in (*array.filters, *array.compressors)):
        raise LoaderError(
            f"{name!r} in {location} is stored as pickles, which can run code, so they are never loaded. "
            "Write it with another codec, or leave it out with keys="
        )
    return Stored(array.shape, array.dtype, array.chunks[0], functools.partial(_read, array))


def _read(array: Any, rows: Rows) -> np.ndarray:
    return array.oindex[rows]
