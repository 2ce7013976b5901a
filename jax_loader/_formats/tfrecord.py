"""TFRecord shards. Each record is its length, that length's checksum, its bytes, and their checksum."""

from __future__ import annotations

import array
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices, Wanted
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._base.extras import require
from jax_loader._base.limits import limits
from jax_loader._formats.example import ExampleReader, index_kind
from jax_loader._formats.example_schema import Survey
from jax_loader._formats.shards import find_shards
from jax_loader._source import Source, source_of
from jax_loader._storage.files import FileSet, refuse_oversized
from jax_loader._storage.index import Found, shard_index
from jax_loader._storage.listing import Options, Paths
from jax_loader._storage.rows import locate
from jax_loader._storage.store import Data
from jax_loader._storage.strings import Strings
from jax_loader._storage.unpack import Unpacked
from jax_loader._storage.window import Window

_HEAD, _TAIL = 12, 4


class TFRecordReader(ExampleReader):
    kind = "read_tfrecord"

    def __init__(self, paths: Paths, raw: bool = False, storage_options: Options = None) -> None:
        _crc32c()
        files = find_shards(paths, storage_options, "TFRecord shards")
        self._shards = Unpacked(files, is_tfrecord)
        index = shard_index(index_kind("tfrecord", raw), 1, files, functools.partial(_scan, self._shards, raw))
        super().__init__(files, index.bounds("starts"), index, raw)

    def _records(self, indices: Indices) -> Sequence[Data]:
        sizes = self._index["sizes"][indices]
        refuse_oversized(sizes)
        records = []
        for index, stored in zip(indices.tolist(), self._stored(indices)[0], strict=True):
            if not _is_intact(stored):
                raise BadRecord(f"It fails its checksum, at offset {self._index['starts'][index] - _HEAD:,}")
            records.append(memoryview(stored)[:-_TAIL])
        return records

    def _load(self, indices: Indices, parts: Wanted) -> Sequence[Sequence[Any]]:
        starts, sizes = self._index["starts"][indices], self._index["sizes"][indices]
        stops = starts + np.where(sizes > limits.record_bytes, 0, sizes) + _TAIL
        return [self._shards.read_ranges(locate(self._bounds, indices), starts, stops)]


def is_tfrecord(head: bytes) -> bool:
    return len(head) >= _HEAD and _is_intact(head[:_HEAD])


def index_tfrecord(window: Window, size: int, shown: str, raw: bool) -> Found:
    """The `starts` and `sizes` of the records' bytes, and a `survey` of their features."""
    starts, sizes, survey = array.array("q"), array.array("q"), Survey(shown)
    offset = 0
    while offset < size:
        head = window.at(offset, _HEAD)
        if len(head) == _HEAD and not _is_intact(head):
            raise LoaderError(
                f"{shown} is damaged: the length of record {len(starts):,}, at offset {offset:,}, fails its checksum"
                if offset
                else f"{shown} is not a TFRecord file. If it is no shard, leave it out with a narrower pattern"
            )
        length = int.from_bytes(head[:8], "little")
        if offset + _HEAD + length + _TAIL > size:
            raise LoaderError(
                f"{shown} is truncated: it stops at offset {size:,}, inside record {len(starts):,}, which starts at "
                f"offset {offset:,}. Copy it again, or check that its writer was closed"
            )
        if not raw and length <= limits.record_bytes and _is_intact(data := window.at(offset + _HEAD, length + _TAIL)):
            survey.add(memoryview(data)[:-_TAIL])
        starts.append(offset + _HEAD)
        sizes.append(length)
        offset += _HEAD + length + _TAIL
    return {
        "starts": np.frombuffer(starts, np.int64),
        "sizes": np.frombuffer(sizes, np.int64),
        "survey": Strings.of([survey.to_json()]),
    }


def _scan(shards: Unpacked, raw: bool, files: FileSet, number: int) -> Found:
    window = Window(functools.partial(shards.read, number), local=files.local or shards.is_packed(number))
    return index_tfrecord(window, shards.size(number), files.path(number), raw)


def _is_intact(stored: Data) -> bool:
    """Whether the last four bytes are the masked CRC-32C of the rest."""
    crc = _crc32c()(memoryview(stored)[:-4])
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF) == stored[-4:]


@functools.cache
def _crc32c() -> Callable[[Data], int]:
    return require("google_crc32c", extra="tfrecord", purpose="read_tfrecord").value


def read_tfrecord(paths: Paths, *, raw: bool = False, storage_options: Options = None) -> Source:
    """Reads TFRecord shards with random access, without TensorFlow.

    Each feature of a `tf.Example` or `tf.SequenceExample` is a field. One that holds a single value throughout the
    dataset is a scalar or `bytes`; any other is an array, or a list of `bytes`. Checksums are verified. The first use
    scans the shards and keeps an index in the cache folder. Gzip and zlib shards are unpacked there too.

    Args:
        paths: A shard, a folder, a glob, a brace pattern or a list, local or an fsspec URL. Shards are read in the
            order of their names.
        raw: Give each record's bytes as `record`, unparsed.
        storage_options: Passed to fsspec, for credentials and endpoints.

    Raises:
        LoaderError: If a shard is truncated, damaged or not a TFRecord file.
    """
    return source_of(TFRecordReader(paths, raw, storage_options))
