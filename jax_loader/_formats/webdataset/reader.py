"""WebDataset: tar shards whose members share a key."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import MISSING, Column, Columns, Indices, Kind, Wanted
from jax_loader._base.errors import BadRecord, LoaderError, escaping_errors
from jax_loader._base.limits import limits
from jax_loader._formats.shards import ShardReader, find_shards
from jax_loader._formats.webdataset.members import members_of
from jax_loader._formats.webdataset.values import decoding, integer, plain_integers
from jax_loader._nodes.leaves.reader import Reader
from jax_loader._source import Source, source_of
from jax_loader._storage.arrays import locate
from jax_loader._storage.files import refuse_oversized
from jax_loader._storage.listing import Options, Path, Paths, with_index


class WebDatasetReader(ShardReader):
    kind = "read_webdataset"
    _views = False

    def __init__(
        self,
        paths: Paths,
        storage_options: Options = None,
        size_files: bool = True,
        *,
        skip_links: bool = False,
        skip_extra_fields: bool = False,
    ) -> None:
        files = find_shards(paths, storage_options, "tar shards")
        self._members = members_of(files, size_files, skip_links)
        self._skip_extra_fields, self._unpacked = skip_extra_fields, self._members.shards
        super().__init__(files, self._members.bounds)
        if not len(self):
            raise LoaderError(f"{self.location} holds no records. Members need names like 0001.jpg and 0001.cls")

    def fields(self) -> Mapping[str, Kind]:
        return {field: decoding(field)[0] for field in self._members.fields}

    def key(self, index: int) -> str:
        shard, row = self.place(index)
        return f"{self.files.names[shard]}:{self._members.key(shard, row)}"

    def _record_names(self, indices: Indices) -> list[str]:
        return [self._members.key(*self.place(index)) for index in indices.tolist()]

    def _depends_on(self) -> tuple[Any, ...]:
        return (self.files, self._members.fields)

    def _with_views(self) -> Reader:
        (reader := copy.copy(self))._views = True
        return reader

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        known = self._members.fields
        fields = known if wanted is None else tuple(filter(known.__contains__, wanted))
        if not fields:
            return {}
        shards, starts, stops = self._extents(indices, fields)
        if wanted is None and not self._skip_extra_fields:
            self._members.refuse_extra_fields(shards)
        refuse_oversized(stops - starts, "The member's size in bytes")
        stored = self._stored(indices, fields) if self._pages else self._fetch(shards, starts, stops)
        return {
            field: _column(field, members, at, self._views)
            for field, members, at in zip(fields, stored, starts, strict=True)
        }

    def _extents(self, indices: Indices, fields: Sequence[str]) -> tuple[Indices, Indices, Indices]:
        """Each record's shard, and its members' ranges with a row for each field."""
        shards = locate(self.bounds, indices)
        return shards, *self._members.extents(shards, indices - self.bounds[shards], fields)

    def _load(self, indices: Indices, parts: Wanted) -> Sequence[Sequence[Any]]:
        shards, starts, stops = self._extents(indices, parts or ())
        return self._fetch(shards, starts, np.where(stops - starts > limits.record_bytes, starts, stops))

    def _fetch(self, shards: Indices, starts: Indices, stops: Indices) -> Sequence[Sequence[Any]]:
        data = self._members.shards.read_views(np.concatenate([shards] * len(starts)), starts.ravel(), stops.ravel())
        return [data[at : at + len(shards)] for at in range(0, len(data), len(shards))]


def _column(field: str, members: Sequence[Any], starts: Indices, views: bool) -> Column:
    decoder, gaps = decoding(field)[1], not starts.all()
    if decoder is None and not gaps and views:
        return members
    members = list(members)
    if gaps:
        members = [member if start else MISSING for member, start in zip(members, starts.tolist(), strict=True)]
    if decoder is None:
        return members
    if decoder is integer and not gaps and (numbers := plain_integers(members)) is not None:
        return numbers
    try:
        values = [member if member is MISSING else decoder(member) for member in members]
    except ValueError as error:
        raise BadRecord(f"Its .{field} member cannot be read: {error}") from None
    if decoder is integer:
        return [v if v is MISSING else np.int64(v) for v in values] if gaps else np.array(values, np.int64)
    return values


@escaping_errors()
def read_webdataset(
    paths: Paths,
    *,
    size_files: bool = True,
    skip_links: bool = False,
    skip_extra_fields: bool = False,
    index: Path | None = None,
    storage_options: Options = None,
) -> Source:
    """Reads WebDataset tar shards with random access.

    Members that share a name up to its first dot are one record, with a field for each extension in lower case:
    `a.jpg` and `a.seg.png` give `jpg` and `seg.png`. `cls` arrives as an integer, `txt` as text, and `json` and `npy`
    parsed, also under a further `.gz` or `.zst`. All else is bytes. The first use scans the shards and keeps an index
    in the cache folder. Compressed shards are unpacked there too.

    Args:
        paths: A shard, a folder, a glob, a brace pattern such as `"train-{000..127}.tar"` or a list, local or an fsspec
            URL. Shards are read in the order of their names.
        size_files: Whether remote shards that have no index are counted from a `sizes.json`, `shardindex.json` or
            `_info.json` beside them. Each is then scanned only when it is first read.
        skip_links: Whether to leave out links that lead outside their archive, rather than refuse the shard.
        skip_extra_fields: For shards that were only counted, whether to leave out fields that the first one lacks.
        index: The folder or URL that `jax-loader index --index` wrote to, if the index is not beside the data.
        storage_options: Passed to fsspec, for credentials and endpoints.

    Raises:
        LoaderError: If a shard is truncated, damaged or not a tar file.
    """
    storage_options = with_index(storage_options, index, paths)
    return source_of(
        WebDatasetReader(
            paths, storage_options, bool(size_files), skip_links=skip_links, skip_extra_fields=skip_extra_fields
        )
    )
