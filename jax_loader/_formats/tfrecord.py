"""TFRecord shards."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices, Wanted
from jax_loader._base.errors import BadRecord
from jax_loader._base.limits import limits
from jax_loader._formats.checksums import crc32c
from jax_loader._formats.example import ExampleReader, index_kind
from jax_loader._formats.shards import find_shards
from jax_loader._formats.tfrecord_index import HEAD, TAIL, is_intact, is_tfrecord, scan_tfrecord
from jax_loader._source import Source, source_of
from jax_loader._storage.files import refuse_oversized
from jax_loader._storage.index import shard_index
from jax_loader._storage.listing import Options, Paths
from jax_loader._storage.rows import locate
from jax_loader._storage.store import Data
from jax_loader._storage.unpack import Unpacked


class TFRecordReader(ExampleReader):
    kind = "read_tfrecord"

    def __init__(self, paths: Paths, raw: bool = False, storage_options: Options = None) -> None:
        crc32c()
        files = find_shards(paths, storage_options, "TFRecord shards")
        self._shards = Unpacked(files, is_tfrecord)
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
        return [self._shards.read_ranges(locate(self._bounds, indices), starts, stops)]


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
