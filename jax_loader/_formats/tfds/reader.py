"""A prepared TFDS dataset, typed and shaped by its `features.json`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Column, Columns, Indices, Kind, Wanted
from jax_loader._base.errors import LoaderError, suspecting
from jax_loader._formats.records.example_proto import ExampleView
from jax_loader._formats.shards import ShardReader
from jax_loader._formats.splits import SplitSlice, cut, read_splits
from jax_loader._formats.tfds.features import Features, Field
from jax_loader._formats.tfds.folder import FEATURES, TfdsFolder
from jax_loader._formats.tfds.shards import LazyShards, ReaderShards, TFRecordShards
from jax_loader._formats.tfds.values import value_of
from jax_loader._nodes.leaves.reader import Reader
from jax_loader._source import Source, source_of
from jax_loader._storage.blocks import BlockCache
from jax_loader._storage.listing import Options, Path


def read_tfds(
    path: Path, split: str, *, config: str | None = None, version: str | None = None, storage_options: Options = None
) -> Source:
    """Reads a dataset that TensorFlow Datasets prepared, as TFRecord, ArrayRecord or Parquet, without TensorFlow.

    Tensors have the shapes and dtypes of `features.json`, text is `str`, and images stay encoded. Nested features are
    `a/b` fields, and a sequence adds a first axis. An RLDS episode is one record, so `.explode("steps")` gives a row
    for each step. Opening reads only the metadata, and a shard is indexed when it is first needed.

    Args:
        path: The dataset's folder, or that of one config or version, local or an fsspec URL.
        split: As TFDS writes it: `"train"`, `"train[:90%]"`, `"train[:500]+test"`, `"train[:4shard]"` or `"all"`.
        config: By default, the dataset's default or only one.
        version: Such as `"1.0.0"` or `"1.*.*"`. By default, the newest.
        storage_options: Passed to fsspec, for credentials and endpoints.

    Raises:
        ValueError: If the split, config or version is unknown. The message lists those that exist.
        FileNotFoundError: If the metadata, or a shard that `split` needs, is missing.
    """
    folder = TfdsFolder(path, config, version, storage_options)

    def read(part: SplitSlice) -> Source:
        reader = TfdsReader(folder, part.name, storage_options)
        rows, bounds = part.rows(len(reader), reader.bounds), reader.bounds
        needed = np.minimum(bounds[1:], rows.stop) > np.maximum(bounds[:-1], rows.start)
        if len(absent := np.flatnonzero(needed & (reader.files.sizes < 0))):
            first = int(absent[0])
            others = f", nor do {len(absent) - 1:,} more shards" * (len(absent) > 1)
            instead = f", or read the split '{part.name}[:{first}shard]'" * (
                reader.files.sizes[:first].min(initial=1) > 0 < first
            )
            raise FileNotFoundError(f"{reader.files.path(first)} does not exist{others}. Finish the download{instead}")
        return cut(source_of(reader), rows)

    return read_splits(split, folder.splits, folder.location, read)


class TfdsReader(ShardReader):
    kind = "read_tfds"

    def __init__(self, folder: TfdsFolder, split: str, options: Options) -> None:
        shards, described = folder.shards(split), folder.json(FEATURES)
        super().__init__(shards.files, shards.bounds)
        try:
            features = Features(described)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            cause = error if type(error) is ValueError else "it does not describe TFDS features"
            raise LoaderError(
                f"Cannot use {folder.location}/{FEATURES}: {cause}. jl.read_tfrecord gives the values as stored"
            ) from error
        self._fields = features.fields
        self._steps_of = {name: steps for steps in features.steps for name in self._fields if _under(name, steps)}
        self._shards: LazyShards[Any] = (
            TFRecordShards(shards, {steps: self._cheapest(steps) for steps in self._steps_of.values()})
            if shards.file_format == "tfrecord"
            else ReaderShards(shards, options)
        )
        self._mapped = shards.file_format == "tfrecord" and self.files.local
        self._episodes = BlockCache(self.location, 1)
        labels = [field for field in (self._fields.get("label"), *self._fields.values()) if field and field.classes]
        if labels:
            lines = (folder.text(labels[0].labels_file) or "").split("\n")
            self.classes = tuple(filter(None, map(str.strip, lines))) or tuple(map(str, range(labels[0].classes)))

    def _cheapest(self, steps: str) -> tuple[str, Field]:
        own = [(name, self._fields[name]) for name, owner in self._steps_of.items() if owner == steps]
        return min(own, key=lambda it: (it[1].optional, it[1].encoding != "none", it[1].kind != "number", it[1].shape))

    def fields(self) -> Mapping[str, Kind]:
        return {name: field.kind for name, field in self._fields.items()}

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        return self._shards.lengths(indices, self._steps_of[field]) if field in self._steps_of else None

    def expect_blocks(self, block: int) -> Reader:
        return self if self._steps_of else super().expect_blocks(block)  # Episodes are cached in any case.

    def _load(self, indices: Indices, parts: Wanted) -> Sequence[Sequence[Any]]:
        return [self._shards.load(indices)]

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        names = tuple(self._fields if wanted is None else filter(self._fields.__contains__, wanted))
        if not names:
            return {}
        if self._steps_of:
            rows = self._read_episodes(indices, names)
        else:
            rows = []
            for row, stored in enumerate(self._stored(indices)[0]):
                with suspecting(row):
                    example = ExampleView(self._shards.checked(stored))
                    rows.append([value_of(example, name, self._fields[name]) for name in names])
        return {name: _column(self._fields[name], values) for name, *values in zip(names, *rows, strict=True)}

    def _read_episodes(self, indices: Indices, names: tuple[str, ...]) -> list[list[Any]]:
        """An episode is read again for each of its steps, so it is verified and parsed only once."""
        keys = [(index, names) for index in indices.tolist()]
        rows = self._episodes.get_many(keys, functools.partial(self._parse_episodes, names), _memory)
        if not any(type(value) is _Spans for row in rows for value in row):
            return [list(map(_own_lists, row)) for row in rows]
        return [
            [value.of(memoryview(stored)) if type(value) is _Spans else _own_lists(value) for value in row]
            for row, stored in zip(rows, self._shards.load(indices), strict=True)
        ]

    def _parse_episodes(self, names: tuple[str, ...], keys: list[tuple[int, Any]]) -> list[list[Any]]:
        stored = self._shards.load(np.array([index for index, _ in keys]))
        examples = (ExampleView(self._shards.checked(one)) for one in stored)
        return [[self._to_cache(example, name) for name in names] for example in examples]

    def _to_cache(self, example: ExampleView, name: str) -> Any:
        field = self._fields[name]
        if self._mapped and field[:3] == ("bytes", (-1,), ()) and not field.optional:
            return _Spans(np.array(example.spans(name), np.int64).reshape(-1, 2))
        return _frozen(value_of(example, name, field))


class _Spans(NamedTuple):
    """Where an episode's images lie in its record. The cache holds this in their place, and so fits far more."""

    ranges: Indices

    def of(self, record: memoryview) -> list[memoryview]:
        return [record[start:stop] for start, stop in self.ranges.tolist()]


def _under(name: str, prefix: str) -> bool:
    return f"{name}/".startswith(f"{prefix}/")


def _column(field: Field, values: list[Any]) -> Column:
    regular = field.kind == "number" and len(field.sequences) < 2 and -1 not in field.sequences + field.shape
    return np.array(values) if regular and not any(value is None for value in values) else values


def _frozen(value: Any) -> Any:
    """Fit for the cache: read-only, and no view that would keep a whole record alive."""
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    return list(map(_frozen, value)) if type(value) is list else bytes(value) if type(value) is memoryview else value


def _own_lists(value: Any) -> Any:
    """So that a `map` which changes a list does not change the cache."""
    if type(value) is not list:
        return value
    return list(map(_own_lists, value)) if value and type(value[0]) is list else value.copy()


def _memory(value: Any) -> int:
    if isinstance(value, list | _Spans):
        return 64 + sum(map(_memory, value))
    return 64 + (len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", 0))
