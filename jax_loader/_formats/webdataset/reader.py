"""WebDataset: tar shards whose members share a key."""

import array
import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import MISSING, Column, Columns, Indices, Kind, Wanted
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._base.limits import limits
from jax_loader._base.reporting import warn
from jax_loader._formats.shards import ShardReader, find_shards, without_empty
from jax_loader._formats.webdataset.tar import is_tar, members
from jax_loader._formats.webdataset.values import decoding, integer
from jax_loader._source import Source, source_of
from jax_loader._storage.arrays import Strings, decode, locate
from jax_loader._storage.files import FileSet, Window, refuse_oversized
from jax_loader._storage.index import Found, shard_index
from jax_loader._storage.listing import Options, Paths
from jax_loader._storage.store import is_system_file
from jax_loader._storage.unpack import Unpacked

_LINKS_NAMED = 10
_METADATA = re.compile(rb"__[^/]*__(/|$)|(.*/)?(__MACOSX|\.ipynb_checkpoints)/")
_MOST_FIELDS = 4096
_MOST_GAPS = 1 << 22
_BLOCK, _LONGEST_PADDING = 512, 1 << 15


class WebDatasetReader(ShardReader):
    kind = "read_webdataset"

    def __init__(self, paths: Paths, storage_options: Options = None) -> None:
        files = without_empty(find_shards(paths, storage_options, "tar shards"))
        self._shards = Unpacked(files, is_tar)
        scan, upgrade = functools.partial(scan_tar, self._shards), functools.partial(upgrade_tar, self._shards)
        self._index = shard_index("webdataset", 2, files, scan, upgrade)
        if count := len(links := self._index["links"]):
            first = np.arange(min(count, _LINKS_NAMED))
            holders = files.names.take(locate(self._index.bounds("links"), first))
            named = ", ".join(map(":".join, zip(holders, links.take(first), strict=True)))
            warn(
                f"Left out {count:,} links in {files.location} that lead to no file of their own archive: {named}"
                f"{', ...' * (count > _LINKS_NAMED)}. Make the tar with --dereference to store what they point to"
            )
        super().__init__(files, self._index.bounds("keys"))
        if not len(self):
            raise LoaderError(f"{self.location} holds no records. Members need names like 0001.jpg and 0001.cls")
        bounds = self._index.bounds("fields")
        self._widths = np.diff(bounds)
        self._columns: dict[str, Any] = {}  # For each field, its column in each shard's table, or -1.
        shards = locate(bounds, np.arange(bounds[-1])).tolist()
        for place, (shard, field) in enumerate(zip(shards, self._index["fields"], strict=True)):
            if field not in self._columns:
                self._columns[field] = np.full(len(files), -1, np.int16)
            self._columns[field][shard] = place - bounds[shard]

    def fields(self) -> Mapping[str, Kind]:
        return {field: decoding(field)[0] for field in self._columns}

    def key(self, index: int) -> str:
        return f"{self.files.names[self.place(index)[0]]}:{self._index['keys'][index]}"

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        fields = tuple(self._columns if wanted is None else filter(self._columns.__contains__, wanted))
        if not fields:
            return {}
        _, starts, stops = self._extents(indices, fields)
        refuse_oversized(stops - starts, "The member's size in bytes")
        stored = zip(fields, self._stored(indices, fields), starts, strict=True)
        return {field: _column(field, members, at == 0) for field, members, at in stored}

    def _extents(self, indices: Indices, fields: Sequence[str]) -> tuple[Indices, Indices, Indices]:
        """Each record's shard, and its members' ranges with a row for each field."""
        shards = locate(self.bounds, indices)
        rows = self._index.bounds("starts")[shards] + (indices - self.bounds[shards]) * self._widths[shards]
        columns = np.stack([self._columns[field][shards] for field in fields])
        cells, known = rows + columns.clip(0), columns >= 0
        return shards, self._index["starts"][cells] * known, self._index["stops"][cells] * known

    def _load(self, indices: Indices, parts: Wanted) -> Sequence[Sequence[Any]]:
        shards, starts, stops = self._extents(indices, parts or ())
        stops = np.where(stops - starts > limits.record_bytes, starts, stops)
        data = self._shards.read_ranges(np.tile(shards, len(starts)), starts.ravel(), stops.ravel())
        return [data[at : at + len(indices)] for at in range(0, len(data), len(indices))]


def _column(field: str, members: Sequence[Any], lacking: Any) -> Column:
    decoder = decoding(field)[1]
    if lacking.any():
        members = [MISSING if lacks else member for member, lacks in zip(members, lacking.tolist(), strict=True)]
    if decoder is None:
        return members
    if decoder is integer:
        with contextlib.suppress(ValueError, TypeError, OverflowError):  # Plain digits need no Python for each.
            return np.array(list(map(int, members)), np.int64)
    try:
        values = [member if member is MISSING else decoder(member) for member in members]
    except ValueError as error:
        raise BadRecord(f"Its .{field} member cannot be read: {error}") from None
    if decoder is integer:
        return [v if v is MISSING else np.int64(v) for v in values] if lacking.any() else np.array(values, np.int64)
    return values


def read_webdataset(paths: Paths, *, storage_options: Options = None) -> Source:
    """Reads WebDataset tar shards with random access.

    Members that share a name up to its first dot are one record, with a field for each extension in lower case:
    `a.jpg` and `a.seg.png` give `jpg` and `seg.png`. `cls` arrives as an integer, `txt` as text, and `json` and `npy`
    parsed, also under a further `.gz` or `.zst`. All else is bytes. The first use scans the shards and keeps an index
    in the cache folder. Compressed shards are unpacked there too.

    Args:
        paths: A shard, a folder, a glob, a brace pattern such as `"train-{000..127}.tar"` or a list, local or an fsspec
            URL. Shards are read in the order of their names.
        storage_options: Passed to fsspec, for credentials and endpoints.

    Raises:
        LoaderError: If a shard is truncated, damaged or not a tar file.
    """
    return source_of(WebDatasetReader(paths, storage_options))


def scan_tar(shards: Unpacked, files: FileSet, number: int) -> Found:
    return index_tar(shards.window(number), files.path(number))


def index_tar(window: Window, shown: str) -> Found:
    """The records' `keys`, the shard's `fields`, and a row by row table of `starts` and `stops`; 0 where one lacks.

    `links` names those that lead to no file of the archive.
    """
    keys: list[bytes] = []
    links: list[bytes] = []
    columns: dict[bytes, int] = {}
    latest: dict[bytes, tuple[int, int]] = {}  # A key's newest row, and a bit for each field that it has.
    cells = array.array("q")
    for name, place in members(window, shown):
        name = name.removeprefix(b"./")
        base = name.rpartition(b"/")[2]
        _, _, field = base.partition(b".")
        if is_system_file(base) or ((b"__" in name or b"/." in b"/" + name) and _METADATA.match(name)):
            continue
        if place is None:
            links.append(name)
        if place is None or not field:
            continue
        key, (start, length) = name[: -len(field) - 1], place
        column = columns.setdefault(field.lower(), len(columns))
        row, held = latest.get(key, (0, -1))
        if held >> column & 1:  # A new key, or one that comes round again.
            row, held = len(keys), 0
            keys.append(key)
        latest[key] = row, held | 1 << column
        cells.extend((row, column, start, start + length))
        if column >= _MOST_FIELDS or len(keys) * len(columns) > _MOST_GAPS + 4 * len(cells):
            raise LoaderError(
                f"{shown} has {len(columns):,} different fields or more. A member's field is all that follows the "
                f"first dot of its name, so {decode(name)} gives {decode(field)!r}. Rename the members without dots"
            )
    rows, places, starts, stops = np.frombuffer(cells, np.int64).reshape(-1, 4).T
    table = np.zeros((2, len(keys) * len(columns)), np.int64)
    table[:, rows * len(columns) + places] = starts, stops
    names = {"keys": Strings.of(keys), "fields": Strings.of(columns), "links": Strings.of(links)}
    return {**names, "starts": table[0], "stops": table[1]}


def upgrade_tar(shards: Unpacked, old: Found, number: int) -> Found | None:
    """Version 1 passed over symbolic links. It still holds for a shard whose members leave no room for one."""
    starts, first = np.unique(old["starts"], return_index=True)
    ends = -(old["stops"][first][starts > 0] // -_BLOCK) * _BLOCK
    edges = np.append(0, ends)
    if (starts[starts > 0] != edges[:-1] + _BLOCK).any() or shards.size(number) - edges[-1] > _LONGEST_PADDING:
        return None
    return None if any(shards.read(number, int(edges[-1]))) else {**old, "links": Strings.of([])}
