"""TFRecord shards. Each record is its length, that length's checksum, its bytes, and their checksum."""

import array
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_loader._base.checks import require
from jax_loader._base.columns import Indices, Wanted
from jax_loader._base.errors import BadRecord, LoaderError, escaping_errors
from jax_loader._base.limits import limits
from jax_loader._formats.records.example import ExampleReader, Survey, index_kind
from jax_loader._formats.shards import find_shards
from jax_loader._source import Source, source_of
from jax_loader._storage.arrays import Strings, locate
from jax_loader._storage.files import FileSet, Window, refuse_oversized
from jax_loader._storage.index import Found, shard_index
from jax_loader._storage.listing import Options, Path, Paths, with_index
from jax_loader._storage.store import Data
from jax_loader._storage.unpack import Unpacked

HEAD, TAIL = 12, 4
_MOST_HEADS = 1 << 16


class TFRecordReader(ExampleReader):
    kind = "read_tfrecord"

    def __init__(self, paths: Paths, raw: bool = False, storage_options: Options = None) -> None:
        crc32c()
        files = find_shards(paths, storage_options, "TFRecord shards", may_be_empty=True)
        self._shards = self._unpacked = Unpacked(files, is_tfrecord)
        index = shard_index(index_kind("tfrecord", raw), 1, files, functools.partial(scan_tfrecord, self._shards, raw))
        super().__init__(files, index.bounds("starts"), index, raw)

    def _records(self, indices: Indices) -> Sequence[Data]:
        sizes = self._index["sizes"][indices]
        refuse_oversized(sizes)
        records = []
        for index, stored in zip(indices.tolist(), self._stored(indices)[0], strict=True):
            records.append(memoryview(stored)[:-TAIL])
            if not is_intact(records[-1], stored[-TAIL:]):
                raise BadRecord(f"It fails its checksum, at offset {self._index['starts'][index] - HEAD:,}")
        return records

    def _load(self, indices: Indices, parts: Wanted) -> Sequence[Sequence[Any]]:
        starts, sizes = self._index["starts"][indices], self._index["sizes"][indices]
        stops = starts + np.where(sizes > limits.record_bytes, 0, sizes) + TAIL
        return [self._shards.read_ranges(locate(self.bounds, indices), starts, stops)]


@escaping_errors()
def read_tfrecord(
    paths: Paths, *, raw: bool = False, index: Path | None = None, storage_options: Options = None
) -> Source:
    """Reads TFRecord shards with random access, without TensorFlow.

    Each feature of a `tf.Example` or `tf.SequenceExample` is a field. One that holds a single value throughout the
    dataset is a scalar or `bytes`; any other is an array, or a list of `bytes`. Checksums are verified. The first use
    scans the shards and keeps an index in the cache folder. Gzip and zlib shards are unpacked there too.

    Args:
        paths: A shard, a folder, a glob, a brace pattern or a list, local or an fsspec URL. Shards are read in the
            order of their names.
        raw: Give each record's bytes as `record`, unparsed.
        index: The folder or URL that `jax-loader index --index` wrote to, if the index is not beside the data.
        storage_options: Passed to fsspec, for credentials and endpoints.

    Raises:
        LoaderError: If a shard is truncated, damaged or not a TFRecord file.
    """
    storage_options = with_index(storage_options, index, paths)
    return source_of(TFRecordReader(paths, raw, storage_options))


def is_tfrecord(head: bytes) -> bool:
    return len(head) >= HEAD and is_intact(head[:8], head[8:HEAD])


def is_intact(data: Data, checksum: Data) -> bool:
    """Whether `checksum` is the masked CRC-32C of `data`."""
    crc = crc32c()(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF == int.from_bytes(checksum, "little")


def scan_tfrecord(shards: Unpacked, raw: bool, files: FileSet, number: int) -> Found:
    return index_tfrecord(shards.window(number), files.path(number), raw)


def index_tfrecord(window: Window, shown: str, raw: bool) -> Found:
    """The `starts` and `sizes` of the records' bytes, and a `survey` of their features."""
    survey = Survey(shown)
    starts = find_records(window, shown, None if raw else lambda _, record: survey.add(record))
    sizes = np.diff(starts, append=window.size + HEAD) - (HEAD + TAIL)
    return {"starts": starts, "sizes": sizes, "survey": Strings.of([survey.to_json()])}


def find_records(window: Window, shown: str, visit: Callable[[int, Data], None] | None) -> Indices:
    """Where each record's bytes start. `visit` is given the number and the bytes of each that is intact."""
    starts = array.array("q")
    lengths: dict[bytes, int] = {}  # By head, for those whose checksum has held.
    size, largest = window.size, limits.record_bytes
    offset, head = 0, window.at(0, HEAD)
    while offset < size:
        if (length := lengths.get(head)) is None:
            if len(head) == HEAD and not is_tfrecord(head):
                raise _damaged(shown, len(starts), offset)
            length = int.from_bytes(head[:8], "little")
            if len(lengths) < _MOST_HEADS:
                lengths[head] = length
        start = offset + HEAD
        if start + length + TAIL > size:
            raise LoaderError(
                f"{shown} is truncated: it stops at offset {size:,}, inside record {len(starts):,}, which starts at "
                f"offset {offset:,}. Copy it again, or check that its writer was closed"
            )
        starts.append(start)
        offset = start + length + TAIL
        if visit is None or length > largest:
            head = window.at(offset, HEAD)
        else:
            record, after = window.at(start, length), window.at(start + length, TAIL + HEAD)
            if is_intact(record, after[:TAIL]):
                visit(len(starts) - 1, record)
            head = after[TAIL:]
    return np.frombuffer(starts, np.int64)


def _damaged(shown: str, record: int, offset: int) -> LoaderError:
    if not offset:
        return LoaderError(
            f"{shown} is not a TFRecord file. If it is not a shard, leave it out with a narrower pattern"
        )
    return LoaderError(f"{shown} is damaged: the length of record {record:,}, at offset {offset:,}, fails its checksum")


@functools.cache
def crc32c() -> Callable[[Data], int]:
    return require("google_crc32c", extra="tfrecord", purpose="Verifying records").value
