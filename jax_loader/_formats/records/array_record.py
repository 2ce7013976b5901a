"""ArrayRecord shards."""

import array
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices, Wanted
from jax_loader._base.errors import BadRecord, LoaderError, escaping_errors
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._formats.records.array_record_file import (
    Chunk,
    Decoder,
    Decoders,
    chunks,
    footer_offset,
    last_bytes,
    library,
)
from jax_loader._formats.records.example import ExampleReader, Survey, index_kind
from jax_loader._formats.records.tfrecord import crc32c
from jax_loader._formats.shards import find_shards
from jax_loader._nodes.leaves.reader import ReaderTraits
from jax_loader._source import Source, source_of
from jax_loader._storage.arrays import Strings, bounds_of, groups, locate
from jax_loader._storage.blocks import BlockCache
from jax_loader._storage.files import FileSet, fill
from jax_loader._storage.index import Found, shard_index
from jax_loader._storage.listing import Options, Path, Paths, with_index
from jax_loader._storage.store import Data

NO_CHECKSUM = -1


class ArrayRecordReader(ExampleReader):
    """Every chunk of a shard but its last holds the same number of records, the writer's `group_size`."""

    kind = "read_array_record"
    _traits = ReaderTraits(caches_blocks=True)

    def __init__(
        self, paths: Paths, raw: bool = False, storage_options: Options = None, decoders: Decoders | None = None
    ) -> None:
        """Readers that share `decoders` share one bound on open files. Their shards' names must differ."""
        library()
        files = find_shards(paths, storage_options, "ArrayRecord shards")
        index = shard_index(index_kind("array_record", raw), 2, files, functools.partial(scan_array_record, raw))
        self._group_sizes = np.array(index["group_size"])
        self._decoders = decoders or Decoders()
        self._decoded = BlockCache(files.location, int(self._group_sizes.max()))
        super().__init__(files, bounds_of(index["records"]), index, raw)

    def records_or_faults(self, indices: Indices) -> Sequence[Data | str]:
        """Each record's bytes, or why it is bad."""
        return self._stored(indices)[0]

    def _records(self, indices: Indices) -> Sequence[Data]:
        (records,) = self._stored(indices)
        for record in records:
            if isinstance(record, str):
                raise BadRecord(record)
        return records

    def _load(self, indices: Indices, parts: Wanted) -> Sequence[Sequence[Any]]:
        shards = locate(self.bounds, indices)
        within, places = np.divmod(indices - self.bounds[shards], self._group_sizes[shards])
        numbers = self._index.bounds("starts")[shards] + within
        checksums, sizes = self._index["checksums"][numbers], self._index["sizes"][numbers]
        verbatim = (checksums != NO_CHECKSUM) & (sizes <= limits.record_bytes)
        decoded: list[Any] = [None] * len(numbers)
        if len(rows := np.flatnonzero(verbatim)):
            fill(decoded, rows, self._copy(shards[rows], numbers[rows]))
        if len(rows := np.flatnonzero(~verbatim)):
            if self._group_sizes[shards[rows]].max() == 1:
                fill(decoded, rows, self._decode(numbers[rows].tolist()))
            else:
                fill(decoded, rows, self._decoded.get_many(numbers[rows].tolist(), self._decode, _bytes_of))
        pairs = zip(decoded, places.tolist(), strict=True)
        return [[chunk if isinstance(chunk, str) else chunk[place] for chunk, place in pairs]]

    def _copy(self, shards: Indices, numbers: Indices) -> list[list[bytes] | str]:
        """As `_decode`, for chunks that store one record verbatim."""
        starts, sizes, checksums = (self._index[name][numbers] for name in ("starts", "sizes", "checksums"))
        stored = self.files.read_ranges(shards, starts, self._index["stops"][numbers])
        return list(map(_checked_copy, stored, starts.tolist(), sizes.tolist(), checksums.tolist()))

    def _decode(self, chunk_numbers: list[int]) -> list[list[bytes] | str]:
        """Each chunk's records, or why it is bad."""
        numbers = np.array(chunk_numbers)
        shards = locate(self._index.bounds("starts"), numbers)
        starts, stops, sizes = (self._index[name][numbers] for name in ("starts", "stops", "sizes"))
        firsts = (numbers - self._index.bounds("starts")[shards]) * self._group_sizes[shards]
        counts = np.minimum(self._group_sizes[shards], self._index["records"][shards] - firsts)
        parts = [(shard, rows, self._decoders.find(self.files.names[shard])) for shard, rows in groups(shards)]
        closed = np.array([shard for shard, _, decoder in parts if decoder is None], np.int64)
        data: Sequence[Data | None] = [None] * (len(numbers) + len(closed))
        if not self.files.local:  # The chunks, and the footers of shards that are not open, in one round trip.
            data = self.files.read_ranges(
                np.concatenate([shards, closed]),
                np.concatenate([starts, self._index["footer"][closed]]),
                np.concatenate([np.where(sizes > limits.record_bytes, starts, stops), self.files.sizes[closed]]),
            )
        found = list(map(Chunk, starts.tolist(), stops.tolist(), counts.tolist(), sizes.tolist()))
        tails = iter(data[len(numbers) :])
        decoded: list[Any] = [None] * len(numbers)
        for shard, rows, decoder in parts:
            decoder = decoder or self._decoders.keep(self.files.names[shard], Decoder(self.files, shard, next(tails)))
            for row in rows.tolist():
                try:
                    if sizes[row] > limits.record_bytes:
                        raise BadRecord(beyond_limit("record_bytes", "The size in bytes of its group", int(sizes[row])))
                    decoded[row] = decoder.decode(found[row], int(firsts[row]), data[row])
                except BadRecord as error:
                    decoded[row] = str(error)
            if self.files.local:
                self.files.check(shard)
        return decoded


def _checked_copy(stored: Data, start: int, size: int, checksum: int) -> list[bytes] | str:
    record = last_bytes(stored, start, size)
    return [record] if crc32c()(record) == checksum else f"Its chunk, at offset {start:,}, fails its checksum"


def _bytes_of(chunk: list[bytes] | str) -> int:
    return sum(map(len, chunk)) + 48 * len(chunk)


@escaping_errors()
def read_array_record(
    paths: Paths, *, raw: bool = False, index: Path | None = None, storage_options: Options = None
) -> Source:
    """Reads ArrayRecord shards, local or remote.

    Fields are as in `read_tfrecord`, and the first use scans the shards in the same way. Shards written with
    `group_size:1` suit a full shuffle; for larger groups that do not all fit in memory, use `shuffle(block=...)`.

    Args:
        paths: A shard, a folder, a glob, a brace pattern or a list, local or an fsspec URL. Shards are read in the
            order of their names.
        raw: Give each record's bytes as `record`, unparsed.
        index: The folder or URL that `jax-loader index --index` wrote to, if the index is not beside the data.
        storage_options: Passed to fsspec, for credentials and endpoints.

    Raises:
        LoaderError: If a shard is truncated, damaged or not an ArrayRecord file.
    """
    storage_options = with_index(storage_options, index, paths)
    return source_of(ArrayRecordReader(paths, raw, storage_options))


def scan_array_record(raw: bool, files: FileSet, number: int) -> Found:
    """A chunk that stores one record verbatim gets its CRC-32C in `checksums`, once the library has verified it.

    Such a record is then read from its place with one copy, where the library makes several.
    """
    shown, read = files.path(number), functools.partial(files.read, number)
    footer = footer_offset(read, files.size(number), shown)
    decoder = Decoder(files, number, None if files.local else read(footer))
    window, survey = files.window(number), Survey(shown)
    found, records = array.array("q"), 0
    for chunk in chunks(window, footer, shown):
        checksum = NO_CHECKSUM
        if not raw and chunk.decoded_bytes <= limits.record_bytes:
            verbatim = chunk.records == 1 and decoder.uncompressed
            data = window.at(chunk.start, chunk.stop - chunk.start) if verbatim or not files.local else b""
            with contextlib.suppress(BadRecord):  # It is reported when it is read.
                for record in decoder.decode(chunk, records, None if files.local else data):
                    survey.add(record)
                    if verbatim and last_bytes(data, chunk.start, len(record)) == record:
                        checksum = crc32c()(record)
        found.extend((*chunk, checksum))
        records += chunk.records
    starts, stops, counts, sizes, checksums = np.frombuffer(found, np.int64).reshape(-1, 5).T
    group_size = int(counts.max(initial=1))
    if records != decoder.records or (counts[:-1] != group_size).any():
        raise LoaderError(f"{shown} is damaged: its chunks do not match its footer. Copy it again")
    scalars = {"records": records, "group_size": group_size, "footer": footer}
    per_chunk = {"starts": starts, "stops": stops, "sizes": sizes, "checksums": checksums}
    surveys = Strings.of([survey.to_json()])
    return {**{name: np.array([value]) for name, value in scalars.items()}, **per_chunk, "survey": surveys}
