"""Reading a finished cache: views of mapped shards, found through one index."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Column, Columns, Indices, Kind, Wanted, empty_aligned
from jax_loader._base.errors import BadRecord, LoaderError, Origin
from jax_loader._base.threads import run_io
from jax_loader._cache.facts import POSITIONS, UNITS, Marks, describe, describe_format_1, marks_of, restored
from jax_loader._cache.manifest import MANIFEST, Manifest, parse_manifest
from jax_loader._cache.shard import HEADER, ORIGINS, checksums_of, decode_origins, field_of, opened, shard_name, widened
from jax_loader._cache.values import ABSENT, BYTES, Form, rebuild
from jax_loader._fingerprint.data import Unsampled
from jax_loader._nodes.leaves.leaf import Leaf
from jax_loader._nodes.leaves.reader import FileReader
from jax_loader._plan.facts import Facts
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Origins
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.arrays import bounds_of, locate
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, shard_index
from jax_loader._storage.listing import Options, Path, find_files

SHARD = re.compile(r"shard-\d{5,}\.npz")
_CHECKED_WHOLE = 1 << 30  # Bytes. Format 1 has no checksum for each record.
_NONSENSE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, SyntaxError)


class Listing(NamedTuple):
    """A cache's folder as it is now, finished or not."""

    manifest: Manifest
    files: FileSet
    headers: list[dict[str, Any]]

    @property
    def lacking(self) -> int | None:
        """The first shard that is still to be written."""
        present = {header["number"] for header in self.headers}
        last = next((header["number"] for header in self.headers if header["last"]), None)
        return min(set(range(len(present) + 1)) - present) if last is None or len(present) != last + 1 else None

    def finished(self) -> Listing:
        if self.lacking is not None:
            raise LoaderError(
                f"The cache in {self.files.location} is unfinished: it lacks {shard_name(self.lacking)}. "
                "Copy the missing shards in, or run .cache or `jax-loader cache` again to write them"
            )
        if not any(header["records"] for header in self.headers):
            skipped = sum(header["skipped"] for header in self.headers)
            raise LoaderError(f"The cache in {self.files.location} is empty: all {skipped:,} records were bad")
        return self

    def subset(self, numbers: list[int]) -> Listing:
        return Listing(self.manifest, self.files.subset(numbers), [self.headers[at] for at in numbers])


def list_cache(folder: Path, options: Options = None) -> Listing:
    what = f"cache ({MANIFEST} and its shards)"
    files = find_files(folder, options, keep=lambda name: name == MANIFEST or bool(SHARD.fullmatch(name)), what=what)
    if files.names[0] != MANIFEST:
        raise FileNotFoundError(f"{files.location} is not the folder of a cache: it has no {MANIFEST}")
    manifest, files = parse_manifest(files.read(0), files.path(0)), files.subset(range(1, len(files)))
    headers = run_io(lambda at: read_header(files.open(at, 1 << 14), files.path(at)), range(len(files)))
    with _reading_headers(files):
        own = manifest.id
        for name, header in zip(files.names, headers, strict=True):
            if header.get("cache") != own or shard_name(header["number"]) != name:
                raise LoaderError(
                    f"{name} in {files.location} belongs to another cache, or was renamed, or {MANIFEST} is damaged. "
                    "Delete the shard, or the folder"
                )
            if missing := {"last", "records", "skipped"} - header.keys():
                raise KeyError(missing.pop())
    return Listing(manifest, files, headers)


@contextlib.contextmanager
def _reading_headers(files: FileSet) -> Iterator[None]:
    try:
        yield
    except _NONSENSE as error:
        raise LoaderError(
            f"The cache in {files.location} has a damaged header ({error!r}). Delete it, and write it again"
        ) from error


class _Checked:
    """For each field, which records have matched their checksums in this process."""

    def __init__(self, members: list[str], records: int) -> None:
        self._arguments = members, records
        self.by_member = {member: np.zeros(records, bool) for member in members}  # Untouched pages take no memory.

    def __reduce__(self) -> tuple[Any, ...]:
        return _Checked, self._arguments


class CacheReader(FileReader):
    kind = "cache"

    def __init__(self, cache: Path | Listing, storage_options: Options = None) -> None:
        listing = cache if isinstance(cache, Listing) else list_cache(cache, storage_options).finished()
        self.manifest, files, headers = listing
        super().__init__(files)
        self.classes = None if self.manifest.classes is None else tuple(self.manifest.classes)
        with _reading_headers(files):
            self._open(headers)

    def _open(self, headers: list[dict[str, Any]]) -> None:
        self.skipped = sum(header["skipped"] for header in headers)
        self._sources = [header["sources"] for header in headers]
        self.bounds = bounds_of(header["records"] for header in headers)
        self._layouts = layouts_of(headers)
        self._members = {field_of(member): member for member in self._layouts if not member.startswith("@")}
        self._widths = {member: layout.widths for member, layout in self._layouts.items()}
        self._kinds: dict[str, Kind] = {
            field: next(filter(None, (form.kind for form in self._layouts[member].forms)), "object")
            for field, member in self._members.items()
        }
        version = self.manifest.format_version
        self._index = shard_index(
            self.kind, version, self.files, functools.partial(scan_tables, self._layouts, version)
        )
        self._checked = _Checked(list(self._layouts), len(self)) if version > 1 else None

    def _depends_on(self) -> tuple[Any, ...]:
        return (Unsampled(self.files),)  # Origins differ between two caches of the same records.

    @property
    def marks(self) -> Marks:
        kept = (member for member in (UNITS, POSITIONS) if member in self._layouts)
        return {it: self._index[f"{it}.values"].view(self._layouts[it].forms[0].dtype)[:, 0] for it in kept}

    def identity(self) -> Identity:
        sizes = {field: self._layouts[member].size for field, member in self._members.items()}
        made_from, holding = [self.manifest.recipe, self.manifest.samples], sizes
        return Identity(len(self), *(digest(json.dumps(part, sort_keys=True)) for part in (made_from, holding)))

    def fields(self) -> Mapping[str, Kind]:
        return self._kinds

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
                f"its copy in {self.files.path(self.place(int(indices[0]))[0])} is damaged. Delete that shard, and "
                ".cache will write it again. `jax-loader cache --verify` looks for more damage"
            ) from error

    def origins(self, index: int, prefix: str) -> Origins:
        """As the source gave them. Its parts' names now follow `prefix`."""
        names = self._sources[self.place(index)[0]]
        try:
            names = [prefix + name if self.manifest.recipe["joined"] else prefix[:-1] or name for name in names]
            return decode_origins(self._column(ORIGINS, np.array([index]))[0], names)
        except _NONSENSE:  # The error about a damaged record must still be able to name it.
            return Origin(self.location, index)

    def verify(self) -> None:
        """Reads every byte, and raises if a checksum does not match."""
        for number in range(len(self.files)):
            with opened(self.files.open(number, 1 << 20), self.files.path(number)) as archive:
                if member := archive.testzip():
                    raise ValueError(f"the checksum of {member} does not match")

    def _column(self, member: str, indices: Indices) -> Column:
        (form, *others), fixed = forms, _ = self._layouts[member][:2]
        if fixed == ():
            return self._index[f"{member}.values"][indices].view(form.dtype)[:, 0]
        starts, shapes = self._index[f"{member}.starts"][indices], self._index[f"{member}.shapes"][indices]
        numbers = self._index[f"{member}.forms"][indices]
        stops = starts + shapes.prod(1, dtype=np.int64) * self._widths[member][numbers]
        ranges = locate(self.bounds, indices), starts, stops
        if others or not (form == BYTES or fixed or (form.type == "array" and form.rank == 1)):
            views = self._intact(member, indices, self.files.read_ranges(*ranges))
            return list(map(rebuild, map(forms.__getitem__, numbers.tolist()), shapes.tolist(), views))
        if form == BYTES:
            return self._intact(member, indices, self.files.read_ranges(*ranges))
        rows = self._intact(member, indices, self.files.read_arrays(*ranges, np.dtype(form.dtype)))
        if fixed is None:
            return rows
        dense = empty_aligned((len(rows), *fixed), form.dtype)
        np.concatenate(rows, out=dense.reshape(-1))
        return dense

    def _intact(self, member: str, indices: Indices, values: list[Any]) -> list[Any]:
        """A local record is checked when it is first read, and a remote one at every download."""
        if self._checked is not None and len(rows := np.flatnonzero(~self._checked.by_member[member][indices])):
            new = values if len(rows) == len(values) else [values[row] for row in rows.tolist()]
            if isinstance(new[0], np.ndarray) and new[0].dtype.kind in "mMV":  # These have no buffer.
                new = [row.view(np.uint8) for row in new]
            if (checksums_of(new) != self._index[f"{member}.checksums"][indices[rows]]).any():
                raise ValueError("a checksum does not match")
            if self.files.local:
                self._checked.by_member[member][indices] = True
        return values


class Cached(Leaf):
    """Its rows name the records that they were made from, and have their source's facts."""

    reader: CacheReader

    def __init__(self, reader: CacheReader, source: Node | None = None) -> None:
        """Format 1 kept no facts, so they come from its `source`, if that is at hand."""
        super().__init__(reader)
        self._described, self._marks = reader.manifest.facts, None
        if reader.manifest.format_version == 1 and source:
            self._described, self._marks = describe(source), {} if reader.skipped else marks_of(source, skips=False)
        elif reader.manifest.format_version == 1:
            self._described = describe_format_1(reader.manifest.recipe)

    def facts(self) -> Facts:
        return restored(super().facts(), self, self._described, self._marks or self.reader.marks)

    def origin(self, scope: Scope, index: int) -> Origin:
        return self.reader.origins(index, scope.path)  # type: ignore[return-value]  # Packed: a list.


class Layout(NamedTuple):
    """One field, over all shards."""

    forms: tuple[Form, ...]
    shape: tuple[int, ...] | None  # If every value is an array of this one shape and dtype.
    size: int  # In bytes.

    @property
    def widths(self) -> NDArray[np.int64]:
        return np.array([np.dtype(form.dtype).itemsize for form in self.forms], np.int64)


def read_header(file: BinaryIO, shown: str) -> dict[str, Any]:
    with opened(file, shown) as archive:
        header: dict[str, Any] = json.loads(archive.read(HEADER))
        return header


def layouts_of(headers: list[dict[str, Any]]) -> dict[str, Layout]:
    filled = [header["fields"] for header in headers if header["records"]]
    layouts = {}
    for member in dict.fromkeys(member for fields in filled for member in fields):
        entries = [fields.get(member, {"forms": [ABSENT], "shape": None, "bytes": 0}) for fields in filled]
        forms = tuple(dict.fromkeys(Form(*form) for entry in entries for form in entry["forms"]))
        shape = entries[0]["shape"]
        fixed = len(forms) == 1 and forms[0].type == "array" and all(entry["shape"] == shape for entry in entries)
        size = sum(entry["bytes"] for entry in entries)
        layouts[member] = Layout(forms, tuple(shape) if fixed and shape is not None else None, size)
    return layouts


def scan_tables(layouts: dict[str, Layout], version: int, files: FileSet, number: int) -> Found:
    """For each field, its values if they are single numbers; or else each value's start, shape, form and checksum."""
    found = {}
    with opened(files.open(number, 1 << 16), files.path(number)) as archive:
        header = json.loads(archive.read(HEADER))
        if version == 1 and files.local and files.nbytes <= _CHECKED_WHOLE and (damaged := archive.testzip()):
            raise ValueError(f"the checksum of {damaged} does not match")
        for member, layout in layouts.items():
            tables = _tables(archive, header, member, layout)
            if version > 1 and layout.shape != ():
                held = member in header["fields"]
                sums = _array(archive, f"{member}.checksums") if held else np.zeros(header["records"])
                tables["checksums"] = sums.astype(np.uint32)
            if layout.shape == ():
                values = _array(archive, f"{member}.values") if header["records"] else np.zeros(0, np.uint8)
                tables = {"values": values.view(np.uint8).reshape(header["records"], layout.widths[0])}
            found.update({f"{member}.{name}": table for name, table in tables.items()})
    return found


def _tables(archive: zipfile.ZipFile, header: dict[str, Any], member: str, layout: Layout) -> dict[str, np.ndarray]:
    rows, rank = header["records"], max(form.rank for form in layout.forms)
    if (entry := header["fields"].get(member)) is None:
        forms = np.full(rows, layout.forms.index(ABSENT) if rows else 0, np.uint16)
        return {"starts": np.zeros(rows, np.int64), "shapes": np.zeros((rows, rank), np.uint8), "forms": forms}
    renumbered = np.array([layout.forms.index(Form(*form)) for form in entry["forms"]], np.uint16)
    forms, shapes = renumbered[_array(archive, f"{member}.forms")], widened(_array(archive, f"{member}.shapes"), rank)
    bounds = bounds_of(shapes.prod(1, dtype=np.int64) * layout.widths[forms])
    if len(forms) != rows or bounds[-1] != entry["bytes"]:
        raise ValueError(f"the tables of {member} do not match its values")
    return {"starts": bounds[:-1] + entry["offset"], "shapes": shapes, "forms": forms}


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:  # Reaching its end checks its CRC.
        return np.lib.format.read_array(member, allow_pickle=False)
