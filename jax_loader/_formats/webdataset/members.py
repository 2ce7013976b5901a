"""Where each record's members lie: from an index of all shards, or of each shard as it is first read."""

import array
import copy
import functools
import re
from collections.abc import Sequence

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import LoaderError
from jax_loader._base.reporting import warn
from jax_loader._base.threads import run_all
from jax_loader._formats.webdataset.size_files import listed_counts
from jax_loader._formats.webdataset.tar import is_tar, members
from jax_loader._storage.arrays import Strings, bounds_of, decode, groups, locate
from jax_loader._storage.blocks import BlockCache
from jax_loader._storage.files import FileSet, Window
from jax_loader._storage.index import Found, expects_index, shard_index
from jax_loader._storage.indexing.migrations import upgrade_tar
from jax_loader._storage.scanning import MOST_AT_ONCE
from jax_loader._storage.store import is_system_file
from jax_loader._storage.unpack import Unpacked

_INDEX = "webdataset", 2
_LINKS_NAMED = 10
_ADVICE = "Run `jax-loader index` on the shards, or pass size_files=False"
_METADATA = re.compile(rb"__[^/]*__(/|$)|(.*/)?(__MACOSX|\.ipynb_checkpoints)/")
_MOST_FIELDS = 4096
_MOST_GAPS = 1 << 22


class Members:
    """From an index of all the shards."""

    def __init__(self, files: FileSet, skip_links: bool) -> None:
        self.shards = Unpacked(files, is_tar)
        scan, upgrade = functools.partial(scan_tar, self.shards), functools.partial(upgrade_tar, self.shards)
        self._index = shard_index(*_INDEX, files, scan, upgrade, by_record=("keys", "starts", "stops"))
        if not skip_links:
            _refuse_links(files, self._index["links"], self._index.bounds("links"))
        self.bounds = np.array(self._index.bounds("keys"))
        bounds = self._index.bounds("fields")
        self._widths = np.diff(bounds)
        self._columns: dict[str, np.ndarray] = {}  # For each field, its column in each shard's table, or -1.
        shards = locate(bounds, np.arange(bounds[-1])).tolist()
        for place, (shard, field) in enumerate(zip(shards, self._index["fields"], strict=True)):
            if field not in self._columns:
                self._columns[field] = np.full(len(files), -1, np.int16)
            self._columns[field][shard] = place - bounds[shard]
        self.fields = tuple(self._columns)

    def key(self, shard: int, row: int) -> str:
        self._index.fetch(np.array([shard]))
        return str(self._index["keys"][int(self.bounds[shard]) + row])

    def extents(self, shards: Indices, rows: Indices, fields: Sequence[str]) -> tuple[Indices, Indices]:
        """The starts and stops of these records' members, with a row for each field; 0 where one lacks."""
        self._index.fetch(shards)
        firsts = self._index.bounds("starts")[shards] + rows * self._widths[shards]
        columns = np.array([self._columns[field][shards] for field in fields])
        cells = firsts + columns * (known := columns >= 0)
        return self._index["starts"][cells] * known, self._index["stops"][cells] * known

    def refuse_extra_fields(self, shards: Indices) -> None:
        """There are none, since `fields` has those of every shard."""


class _Miscounted(LoaderError):
    """A shard is not as its size file says."""


class CountedMembers:
    """A size file has the counts, so a shard is scanned when it is first read. The fields are the first shard's."""

    def __init__(self, files: FileSet, size_file: str, counts: Indices, skip_links: bool) -> None:
        self.shards, self.bounds = Unpacked(files, is_tar, lazily=True), bounds_of(counts)
        self._size_file, self._tables = size_file, BlockCache(files.location, int(counts.max()))
        self._skip_links = skip_links
        self.fields = tuple(self._of([int(counts.nonzero()[0][0])])[0]["fields"])

    def key(self, shard: int, row: int) -> str:
        return str(self._of([shard])[0]["keys"][row])

    def extents(self, shards: Indices, rows: Indices, fields: Sequence[str]) -> tuple[Indices, Indices]:
        starts, stops = np.zeros((2, len(fields), len(rows)), np.int64)
        parts = groups(shards)
        for (_, own), table in zip(parts, self._of([shard for shard, _ in parts]), strict=True):
            stored = list(table["fields"])
            for at, field in enumerate(fields):
                if field in stored:
                    cells = rows[own] * len(stored) + stored.index(field)
                    starts[at, own], stops[at, own] = table["starts"][cells], table["stops"][cells]
        return starts, stops

    def refuse_extra_fields(self, shards: Indices) -> None:
        numbers = np.unique(shards).tolist()
        for shard, table in zip(numbers, self._of(numbers), strict=True):
            if others := [field for field in table["fields"] if field not in self.fields]:
                raise LoaderError(
                    f"{self.shards.files.path(shard)} has the field {others[0]!r}, which the first shard lacks. "
                    f"{_ADVICE}. To leave it out, choose fields with select, or pass skip_extra_fields=True"
                )

    def _of(self, shards: list[int]) -> list[Found]:
        def size(table: Found) -> int:
            return int(2 * table["starts"].nbytes + table["keys"].data.nbytes + table["keys"].bounds.nbytes)

        return self._tables.get_many(shards, lambda lacking: run_all(self._scan, lacking, MOST_AT_ONCE), size)

    def _scan(self, shard: int) -> Found:
        file = self.shards.files.subset([shard])
        index = shard_index(*_INDEX, file, lambda *_: scan_tar(self.shards, self.shards.files, shard))
        if len(index["keys"]) != (expected := self.bounds[shard + 1] - self.bounds[shard]):
            raise _Miscounted(
                f"{file.path(0)} holds {len(index['keys']):,} records, but {self._size_file} says {expected:,}. "
                + _ADVICE
            )
        if not self._skip_links:
            _refuse_links(file, index["links"], index.bounds("links"))
        return copy.deepcopy(dict(index))  # A mapping would hold a descriptor.


def members_of(files: FileSet, size_files: bool, skip_links: bool) -> Members | CountedMembers:
    """Counts are trusted only where they spare downloading every shard."""
    if size_files and not files.local and len(files) > 1 and not expects_index(*_INDEX, files):
        try:
            if listed := listed_counts(files):
                return CountedMembers(files, *listed, skip_links)
        except _Miscounted as error:
            warn(f"{error}. For now, every shard is scanned")
    return Members(files, skip_links)


def _refuse_links(files: FileSet, links: Strings, bounds: Indices) -> None:
    if count := len(links):
        first = np.arange(min(count, _LINKS_NAMED))
        named = ", ".join(map(":".join, zip(files.names.take(locate(bounds, first)), links.take(first), strict=True)))
        raise LoaderError(
            f"{files.location} has {count:,} link{'s' * (count > 1)} to no file of the same archive: {named}"
            f"{', ...' * (count > _LINKS_NAMED)}. Make the tar with --dereference to store what they point to, "
            "or pass skip_links=True to leave them out"
        )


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
