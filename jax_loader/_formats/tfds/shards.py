"""The serialised records of a split. The metadata has their counts, so a shard is indexed only when first read."""

import abc
import contextlib
import functools
from typing import Any, Generic, TypeVar

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._base.limits import limits
from jax_loader._base.processes import usable_cores
from jax_loader._base.threads import run_all
from jax_loader._formats.arrow.parquet import ParquetReader
from jax_loader._formats.arrow.schema import pa
from jax_loader._formats.records.array_record import ArrayRecordReader
from jax_loader._formats.records.array_record_file import Decoders, library
from jax_loader._formats.records.example_proto import ExampleView, parsers
from jax_loader._formats.records.tfrecord import HEAD, TAIL, crc32c, find_records, is_intact
from jax_loader._formats.tfds.features import Field
from jax_loader._formats.tfds.folder import INFO, Shards
from jax_loader._formats.tfds.values import value_of
from jax_loader._nodes.leaves.reader import Reader
from jax_loader._storage.arrays import groups, locate
from jax_loader._storage.files import FileSet, fill, refuse_oversized
from jax_loader._storage.index import Found, shard_index
from jax_loader._storage.listing import Options
from jax_loader._storage.store import Data

T = TypeVar("T")
Counted = dict[str, tuple[str, Field]]  # For each nested dataset, one of its fields.
_REMOTE_AT_ONCE = 16
_WORTH_MAPPING = 256 << 10


class LazyShards(abc.ABC, Generic[T]):
    """`T` is what it takes to read from one shard."""

    is_mapped = False  # Whether loading a record again costs nothing.

    def __init__(self, shards: Shards, counted: Counted) -> None:
        parsers()
        self.files, self.bounds, self._counted = shards.files, shards.bounds, counted
        self._open: dict[int, T] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": {}}

    @abc.abstractmethod
    def load(self, indices: Indices) -> list[Any]:
        """What is stored for each record. A bad one is found by `checked`, as it may be only a neighbour."""

    @abc.abstractmethod
    def checked(self, stored: Any, *, again: bool = False) -> Data:
        """The record's bytes. With `again`, these very bytes have passed before."""

    def lengths(self, indices: Indices, steps: str) -> Indices:
        """Of one of the nested datasets. A bad episode counts as one step, so that it is read and reported."""
        lengths = np.ones(len(indices), np.int64)
        for row in range(len(indices)):  # One at a time, since episodes may be large.
            with contextlib.suppress(BadRecord):
                example = ExampleView(self.checked(self.load(indices[row : row + 1])[0]))
                lengths[row] = len(value_of(example, *self._counted[steps]))
        return lengths

    @abc.abstractmethod
    def _index(self, shard: FileSet) -> tuple[T, int]:
        """Opens one shard, and counts its records."""

    def _place(self, indices: Indices) -> tuple[Indices, Indices]:
        """Each record's shard, which is then open, and its row there."""
        numbers = locate(self.bounds, indices)
        if closed := sorted(set(numbers.tolist()) - self._open.keys()):
            run_all(self._open_shard, closed, usable_cores() if self.files.local else _REMOTE_AT_ONCE)
        return numbers, indices - self.bounds[numbers]

    def _open_shard(self, number: int) -> None:
        opened, count = self._index(self.files.subset([number]))
        if count != (expected := self.bounds[number + 1] - self.bounds[number]):
            raise LoaderError(
                f"{self.files.path(number)} holds {count:,} records, but {INFO} says {expected:,}. Copy both again"
            )
        self._open[number] = opened


class TFRecordShards(LazyShards[tuple[FileSet, Found]]):
    """The scan of a shard also counts its episodes' steps, so that a remote one is not fetched again for that."""

    def __init__(self, shards: Shards, counted: Counted) -> None:
        crc32c()
        super().__init__(shards, counted)
        self.is_mapped = self.files.local

    def _index(self, shard: FileSet) -> tuple[tuple[FileSet, Found], int]:
        kind = f"tfds {list(self._counted.values())} up to {limits.record_bytes}"
        index = shard_index(kind, 1, shard, functools.partial(_scan, self._counted))
        copied = {name: np.array(values) for name, values in index.items()}  # A mapping would hold a descriptor.
        return (shard, copied), len(index["edges"]) - 1

    def _column(self, name: str, numbers: Indices, rows: Indices) -> Indices:
        places = zip(numbers.tolist(), rows.tolist(), strict=True)
        return np.array([self._open[number][1][name][row] for number, row in places], np.int64)

    def load(self, indices: Indices) -> list[Any]:
        numbers, rows = self._place(indices)
        starts, stops = self._column("edges", numbers, rows) + HEAD, self._column("edges", numbers, rows + 1)
        sizes = stops - starts - TAIL
        stops = np.where(sizes > limits.record_bytes, starts, stops)
        if self.files.local and len(self.files) > limits.open_files and sizes.mean() >= _WORTH_MAPPING:
            # Shard by shard they are mapped however many there are, so only the part of an episode in use is read.
            stored: list[Any] = [None] * len(indices)
            for number, own in groups(numbers):
                fill(stored, own, self._open[number][0].read_ranges(np.zeros_like(own), starts[own], stops[own]))
        else:
            stored = self.files.read_ranges(numbers, starts, stops)
        return [data or size for data, size in zip(stored, sizes.tolist(), strict=True)]

    def checked(self, stored: Any, *, again: bool = False) -> Data:
        if isinstance(stored, int):
            refuse_oversized(np.array([stored]))
        record = memoryview(stored)[:-TAIL]
        if not (again or is_intact(record, stored[-TAIL:])):
            raise BadRecord("It fails its checksum")
        return record

    def lengths(self, indices: Indices, steps: str) -> Indices:
        return self._column(f"lengths {steps}", *self._place(indices))


def _scan(counted: Counted, files: FileSet, number: int) -> Found:
    lengths: dict[str, dict[int, int]] = {steps: {} for steps in counted}

    def count(row: int, record: Data) -> None:
        with contextlib.suppress(BadRecord):
            example = ExampleView(record)
            for steps, field in counted.items():
                lengths[steps][row] = len(value_of(example, *field))

    starts = find_records(files.window(number), files.path(number), count if counted else None)
    found = {"edges": np.append(starts - HEAD, files.size(number))}
    for steps, known in lengths.items():
        found[f"lengths {steps}"] = np.array([known.get(row, 1) for row in range(len(starts))], np.int64)
    return found


class ReaderShards(LazyShards[Reader]):
    """ArrayRecord or Parquet, through a reader for each shard."""

    def __init__(self, shards: Shards, counted: Counted, options: Options) -> None:
        self._parquet = shards.file_format == "parquet"
        pa.load() if self._parquet else library()
        super().__init__(shards, counted)
        self._options, self._decoders = options, Decoders()

    def _index(self, shard: FileSet) -> tuple[Reader, int]:
        if self._parquet:
            reader: Reader = ParquetReader(shard.path(0), self._options)
        else:
            reader = ArrayRecordReader(shard.path(0), True, self._options, self._decoders)
        return reader, len(reader)

    def load(self, indices: Indices) -> list[Any]:
        numbers, rows = self._place(indices)
        stored: list[Any] = [None] * len(indices)

        def read(part: tuple[int, Indices]) -> None:
            reader, own = self._open[part[0]], rows[part[1]]
            if isinstance(reader, ArrayRecordReader):
                fill(stored, part[1], reader.records_or_faults(own))
            else:
                fill(stored, part[1], list(reader.read(own, ("data",))["data"]))

        if self.files.local:
            for part in groups(numbers):
                read(part)
        else:
            run_all(read, groups(numbers), _REMOTE_AT_ONCE)
        return stored

    def checked(self, stored: Any, *, again: bool = False) -> Data:
        if stored is None or isinstance(stored, str):
            raise BadRecord(stored or "It is null")
        return stored
