"""Reading a finished cache: views of mapped shards, found through one index."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import Column, Columns, Indices, Kind, Wanted, empty_aligned
from jax_loader._base.errors import BadRecord, LoaderError, Origin
from jax_loader._cache.manifest import MANIFEST, VERSION, Manifest, parse_manifest
from jax_loader._cache.origins import decode_origins
from jax_loader._cache.shard import ORIGINS, field_of, opened, shard_name
from jax_loader._cache.tables import layouts_of, read_header, scan_tables
from jax_loader._cache.values import BYTES, rebuild
from jax_loader._plan.rows import Origins
from jax_loader._plan.scope import Scope
from jax_loader._read.leaf import Leaf
from jax_loader._read.reader import Reader
from jax_loader._state.identity import Identity, digest
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import shard_index
from jax_loader._storage.listing import Options, Path, find_files
from jax_loader._storage.parallel import run_io
from jax_loader._storage.rows import locate
from jax_loader._storage.strings import bounds_of

SHARD = re.compile(r"shard-\d{5,}\.npz")
_NONSENSE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, SyntaxError)


class CacheReader(Reader):
    kind = "cache"

    def __init__(self, folder: Path, storage_options: Options = None) -> None:
        self.manifest, self._files = _listed(folder, storage_options)
        self.location = self._files.location
        headers = run_io(functools.partial(read_header, self._files), range(len(self._files)))
        try:
            self._open(headers)
        except _NONSENSE as error:
            raise LoaderError(
                f"The cache in {self.location} has a damaged header ({error!r}). Delete it, and write it again"
            ) from error

    def _open(self, headers: list[dict[str, Any]]) -> None:
        _check_whole(self.manifest, self._files, headers)
        self.skipped = sum(header["skipped"] for header in headers)
        self._sources = [header["sources"] for header in headers]
        self._bounds = bounds_of(header["records"] for header in headers)
        if not len(self):
            raise LoaderError(f"The cache in {self.location} is empty: all {self.skipped:,} records were bad")
        self._layouts = layouts_of(headers)
        self._members = {field_of(member): member for member in self._layouts if member != ORIGINS}
        self._widths = {member: layout.widths for member, layout in self._layouts.items()}
        self._kinds: dict[str, Kind] = {
            field: next(filter(None, (form.kind for form in self._layouts[member].forms)), "object")
            for field, member in self._members.items()
        }
        self._index = shard_index(self.kind, VERSION, self._files, functools.partial(scan_tables, self._layouts))

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def identity(self) -> Identity:
        sizes = {field: self._layouts[member].size for field, member in self._members.items()}
        made_from, holding = [self.manifest.recipe, self.manifest.samples], sizes
        return Identity(len(self), *(digest(json.dumps(part, sort_keys=True)) for part in (made_from, holding)))

    def fields(self) -> Mapping[str, Kind]:
        return self._kinds

    @property
    def classes(self) -> tuple[str, ...] | None:
        return None if self.manifest.classes is None else tuple(self.manifest.classes)

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        member = self._members[field]
        if all(form == BYTES or (form.type == "array" and form.rank) for form in self._layouts[member].forms):
            return self._index[f"{member}.shapes"][indices, 0].astype(np.int64)
        return None

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        try:
            return {field: self._column(self._members[field], indices) for field in wanted or self._members}
        except _NONSENSE as error:
            raise BadRecord(
                f"its copy in {self.location} is damaged. `jax-loader cache --verify` finds the shard"
            ) from error

    def origins(self, index: int, prefix: str) -> Origins:
        """As the source gave them. Its parts' names now follow `prefix`."""
        names = self._sources[locate(self._bounds, np.array(index))]
        try:
            names = [prefix + name if self.manifest.recipe["joined"] else prefix[:-1] or name for name in names]
            return decode_origins(self._column(ORIGINS, np.array([index]))[0], names)
        except _NONSENSE:  # The error about a damaged record must still be able to name it.
            return Origin(self.location, index)

    def verify(self) -> None:
        """Reads every byte, and raises if a checksum does not match."""
        for number in range(len(self._files)):
            with opened(self._files.open(number, 1 << 20), self._files.path(number)) as archive:
                if member := archive.testzip():
                    raise ValueError(f"the checksum of {member} does not match")

    def _column(self, member: str, indices: Indices) -> Column:
        (form, *others), fixed = forms, _ = self._layouts[member][:2]
        if fixed == ():
            return self._index[f"{member}.values"][indices].view(form.dtype)[:, 0]
        starts, shapes = self._index[f"{member}.starts"][indices], self._index[f"{member}.shapes"][indices]
        numbers = self._index[f"{member}.forms"][indices]
        stops = starts + shapes.prod(1, dtype=np.int64) * self._widths[member][numbers]
        ranges = locate(self._bounds, indices), starts, stops
        if others or not (form == BYTES or fixed or (form.type == "array" and form.rank == 1)):
            views = self._files.read_ranges(*ranges)
            return list(map(rebuild, map(forms.__getitem__, numbers.tolist()), shapes.tolist(), views))
        if form == BYTES:
            return self._files.read_ranges(*ranges)
        rows = self._files.read_arrays(*ranges, np.dtype(form.dtype))
        if fixed is None:
            return rows
        dense = empty_aligned((len(rows), *fixed), form.dtype)
        np.concatenate(rows, out=dense.reshape(-1))
        return dense


class Cached(Leaf):
    """Its rows name the records that they were made from."""

    reader: CacheReader

    def origin(self, scope: Scope, index: int) -> Origin:
        return self.reader.origins(index, scope.path)  # type: ignore[return-value]  # Packed: a list.


def _listed(folder: Path, options: Options) -> tuple[Manifest, FileSet]:
    what = f"cache ({MANIFEST} and its shards)"
    files = find_files(folder, options, keep=lambda name: name == MANIFEST or bool(SHARD.fullmatch(name)), what=what)
    if files.names[0] != MANIFEST:
        raise FileNotFoundError(f"{files.location} is not the folder of a cache: it has no {MANIFEST}")
    return parse_manifest(files.read(0), files.path(0)), files.subset(range(1, len(files)))


def _check_whole(manifest: Manifest, files: FileSet, headers: list[dict[str, Any]]) -> None:
    for number, header in enumerate(headers):
        if header.get("cache") != manifest.id or shard_name(header["number"]) != files.names[number]:
            raise LoaderError(f"{files.path(number)} belongs to another cache, or was renamed. Delete it")
    present = {header["number"] for header in headers}
    last = next((header["number"] for header in headers if header["last"]), None)
    if last is None or len(present) != last + 1:
        first = min(set(range(len(present) + 1)) - present)
        raise LoaderError(
            f"The cache in {files.location} is unfinished: it lacks {shard_name(first)}. "
            "Copy the missing shards in, or run .cache or `jax-loader cache` again to write them"
        )
