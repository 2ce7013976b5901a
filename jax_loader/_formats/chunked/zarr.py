"""Zarr arrays and groups, in versions 2 and 3."""

import base64
import contextlib
import functools
import os
import posixpath
import struct
import time
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from jax_loader._base.checks import LazyModule, require
from jax_loader._base.columns import Columns, Indices, Wanted
from jax_loader._base.errors import LoaderError, escaping_errors
from jax_loader._formats.chunked.cases import Case, CaseReader, checked_records
from jax_loader._formats.chunked.conventions import ATTRIBUTES, Variable
from jax_loader._formats.chunked.reader import LONE, ChunkedReader, chosen, keyed, no_group, part_of
from jax_loader._nodes.leaves.stored_arrays import Stored, of_zarr, zarr_files
from jax_loader._nodes.leaves.zarr_chunks import ChunkFiles
from jax_loader._source import Source, source_of
from jax_loader._storage.files import FileSet
from jax_loader._storage.listing import Options, Path, named_files

zarr = LazyModule("zarr", functools.partial(require, extra="zarr", purpose="Reading Zarr"))
_VERSIONS = {"zarr.json": 3, ".zgroup": 2, ".zarray": 2}


@escaping_errors()
def read_zarr(
    path: Path,
    *,
    group: str | None = None,
    keys: Sequence[str] | None = None,
    records: Literal["rows", "groups"] = "rows",
    decode: bool = True,
    storage_options: Options = None,
) -> Source:
    """Reads the arrays of a Zarr group, with a field for each and a record for each row along the first axis.

    Only the chunks that a batch needs are read, and a plain `shuffle()` keeps to a few chunks at a time. Needs
    the `zarr` extra.

    Args:
        path: The store's folder, local or an fsspec URL.
        group: The path of a Zarr group in the store. Arrays in subgroups become `a/b` fields. A lone array gives the
            field `value`.
        keys: The arrays or subgroups to read, where not all have the same number of rows.
        records: With `"groups"`, each subgroup of `group` is one record. Its fields are its whole arrays, whose shapes
            may differ between records. `.patches` reads parts of them.
        decode: Gives the values of a store that xarray wrote as xarray does: scaled, masked and with dates. `False`
            gives them as they are stored.
        storage_options: Passed to the fsspec file system.
    """
    reader = ZarrReader if checked_records(records, "groups") == "rows" else ZarrCaseReader
    return source_of(reader(_Store(path, group, decode, storage_options), keys))


class _Store:
    """The arrays under a group, by name."""

    def __init__(self, path: Path, group: str | None, decode: bool, options: Options) -> None:
        zarr.load()
        started = time.time_ns()
        found = named_files(path, list(_VERSIONS), options)
        if (found.sizes < 0).all():
            raise FileNotFoundError(
                f"{found.location} is not a Zarr store: it has no zarr.json, .zgroup or .zarray. Check the path"
            )
        self.metadata = found.subset(np.flatnonzero(found.sizes >= 0)[:1])
        store = zarr.storage.LocalStore(os.fsdecode(found.root), read_only=True) if found.local else str(path)
        try:
            root = zarr.open(
                store,
                mode="r",
                zarr_format=_VERSIONS[self.metadata.names[0]],
                storage_options=None if found.local else dict(options or {}),
            )
            node = root.get(group.strip("/")) if group and isinstance(root, zarr.Group) else None if group else root
            arrays = _arrays_in(root if node is None else node)
        except (ValueError, TypeError, KeyError) as error:
            raise LoaderError(f"{found.location} cannot be read as Zarr: {error}. Check its metadata") from error
        if group and node is None:
            raise no_group(group, found.location, list(arrays))
        self.location = posixpath.join(found.location, group.strip("/")) if group else found.location
        # OME-Zarr names its dimensions as xarray does, but its fill value is the background, and not a missing value.
        self.variables = _Variables(
            root, str(path), found, options, started, decode and "multiscales" not in root.attrs
        )
        self.arrays, self.decode = arrays, decode


class ZarrReader(ChunkedReader):
    kind = "read_zarr"

    def __init__(self, store: _Store, keys: Sequence[str] | None) -> None:
        names = chosen({name: array.shape for name, array in store.arrays.items()}, keys, store.location)
        described = {name: store.variables.of(store.arrays[name]) for name in names}
        self._metadata, self._decode = store.metadata, store.decode
        part = part_of(described, store.variables.sibling, store.location, decode=store.decode)
        super().__init__([part], store.location)

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        if self._metadata.local:
            self._metadata.check(0)  # A store that has gone would read as fill values.
        return super().read(indices, wanted)

    def key(self, index: int) -> str:
        return f"{self.location}, row {index}"

    def _depends_on(self) -> tuple[Any, ...]:
        return *super()._depends_on(), self._decode


class ZarrCaseReader(CaseReader):
    kind = "read_zarr"

    def __init__(self, store: _Store, keys: Sequence[str] | None) -> None:
        groups: dict[str, dict[str, Any]] = {}
        has_groups = any("/" in path for path in store.arrays)  # Where there are none, each array is a record.
        for path, array in store.arrays.items():
            name, _, key = path.partition("/")
            if key or not has_groups:
                groups.setdefault(name, {})[key or LONE] = array
        cases = []
        for name, arrays in sorted(groups.items()):
            where = f"{store.location}, {name}"
            kept = keyed({key: array.shape for key, array in arrays.items()}, keys, where)
            cases.append(Case(name, where, {key: store.variables.of(arrays[key]).decoded(where) for key in kept}))
        self._decode = store.decode
        super().__init__(cases, store.location)

    def _depends_on(self) -> tuple[Any, ...]:
        return *super()._depends_on(), self._decode


class _Variables:
    """Describes the arrays of a store. Those that xarray wrote have named dimensions and attributes."""

    def __init__(self, root: Any, url: str, found: FileSet, options: Options, started: int, conventions: bool) -> None:
        self._root, self._started, self._conventions = root, started, conventions
        self._found, self._options = found, options
        self._url = os.fsdecode(found.root) if found.local else url
        self._siblings: dict[str, Variable | None] = {}

    def of(self, array: Any) -> Variable:
        name, stored = array.path or LONE, self._stored(array)
        dims = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
        if not self._conventions or not isinstance(dims, list | tuple) or not dims or dims[0] is None:
            return Variable(name, stored)
        attrs = {key: array.attrs[key] for key in ATTRIBUTES if key in array.attrs}
        if array.metadata.zarr_format == 2 and array.fill_value is not None:
            attrs["_FillValue"] = array.fill_value
        elif "_FillValue" in attrs:
            attrs["_FillValue"] = _fill_value(attrs["_FillValue"], array.dtype)
        return Variable(name, stored, str(dims[0]), attrs)

    def sibling(self, variable: Variable, name: str) -> Variable | None:
        folders = variable.name.split("/")[:-1]
        depths = range(len(folders), -1, -1) if isinstance(self._root, zarr.Group) and name.strip(".") else ()
        found = (self._at("/".join([*folders[:depth], name])) for depth in depths if "/" not in name)
        return next(filter(None, found), None)

    def _at(self, path: str) -> Variable | None:
        if path not in self._siblings:
            self._siblings[path] = None
            with contextlib.suppress(LoaderError, ValueError, TypeError):  # The user did not ask for it.
                if isinstance(array := self._root.get(path), zarr.Array) and array.shape:
                    self._siblings[path] = self.of(array)
        return self._siblings[path]

    def _stored(self, array: Any) -> Stored:
        if any(getattr(codec, "codec_id", None) == "pickle" for codec in (*array.filters, *array.compressors)):
            raise LoaderError(
                f"{array.path or LONE!r} in {self._found.location} is stored as pickles, which can run code, so they "
                "are never loaded. Write it with another codec, or leave it out with keys="
            )
        if self._found.local:
            return of_zarr(array, ChunkFiles(os.path.join(self._url, array.path), array, self._started))
        inner, chain, outer = self._url.partition("::")
        folder = posixpath.join(inner, array.path) + chain + outer
        return of_zarr(array, None)._replace(depends_on=functools.partial(zarr_files, folder, self._options))


def _arrays_in(node: Any) -> dict[str, Any]:
    members = [(LONE, node)] if isinstance(node, zarr.Array) else sorted(node.members(max_depth=None))
    return {name: member for name, member in members if isinstance(member, zarr.Array)}


def _fill_value(value: Any, dtype: np.dtype[Any]) -> Any:
    """JSON has no NaN and no bytes, so in version 3 xarray writes floats and bytes in Base64."""
    if dtype.kind == "c" and isinstance(value, list):
        return complex(*(_fill_value(it, np.dtype(float)) for it in value))
    if dtype.kind not in "fS" or not isinstance(value, str):
        return value
    if dtype.kind == "f" and not value.endswith("="):  # Other programs write "NaN".
        return float(value)
    return base64.b64decode(value) if dtype.kind == "S" else struct.unpack("<d", base64.b64decode(value))[0]
