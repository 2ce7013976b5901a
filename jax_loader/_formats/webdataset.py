"""WebDataset: tar shards whose members share a key."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import MISSING, Column, Columns, Indices, Kind, Wanted
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._base.limits import limits
from jax_loader._base.warning import warn
from jax_loader._formats.shards import ShardReader, find_shards, without_empty
from jax_loader._formats.webdataset_index import scan_tar, upgrade_tar
from jax_loader._formats.webdataset_tar import is_tar
from jax_loader._formats.webdataset_values import decoding, integer
from jax_loader._source import Source, source_of
from jax_loader._storage.files import refuse_oversized
from jax_loader._storage.index import shard_index
from jax_loader._storage.listing import Options, Paths
from jax_loader._storage.rows import locate
from jax_loader._storage.unpack import Unpacked

_LINKS_NAMED = 10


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
        return f"{self._files.names[int(locate(self._bounds, np.array(index)))]}:{self._index['keys'][index]}"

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
        shards = locate(self._bounds, indices)
        rows = self._index.bounds("starts")[shards] + (indices - self._bounds[shards]) * self._widths[shards]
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
    parsed, also under a further `.gz`. All else is bytes. The first use scans the shards and keeps an index in the
    cache folder. Compressed shards are unpacked there too.

    Args:
        paths: A shard, a folder, a glob, a brace pattern such as `"train-{000..127}.tar"` or a list, local or an fsspec
            URL. Shards are read in the order of their names.
        storage_options: Passed to fsspec, for credentials and endpoints.

    Raises:
        LoaderError: If a shard is truncated, damaged or not a tar file.
    """
    return source_of(WebDatasetReader(paths, storage_options))
