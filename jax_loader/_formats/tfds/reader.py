"""A prepared TFDS dataset, typed and shaped by its `features.json`."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Column, Columns, Indices, Kind, Wanted
from jax_loader._base.errors import LoaderError, suspecting
from jax_loader._base.nesting import under_any
from jax_loader._formats.records.example_proto import ExampleView
from jax_loader._formats.shards import ShardReader
from jax_loader._formats.splits import SplitSlice, cut, read_splits
from jax_loader._formats.tfds.episodes import Episodes
from jax_loader._formats.tfds.features import Features, Field
from jax_loader._formats.tfds.folder import FEATURES, TfdsFolder
from jax_loader._formats.tfds.shards import LazyShards, ReaderShards, TFRecordShards
from jax_loader._formats.tfds.values import marked_as_yxyx, value_of
from jax_loader._nodes.leaves.reader import Reader
from jax_loader._source import Source, source_of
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
        version: The dataset's own version, such as `"1.0.0"` or `"1.*.*"`, and not a cache key. By default, the newest.
        storage_options: Passed to fsspec, for credentials and endpoints.

    Raises:
        ValueError: If the split, config or version is unknown. The message lists those that exist.
        FileNotFoundError: If the metadata, or a shard that `split` needs, is missing.
    """
    folder = TfdsFolder(path, config, version, storage_options)

    def read(part: SplitSlice) -> Source:
        reader = TfdsReader(folder, part.name, storage_options)
        _require_shards(reader, part.name, rows := part.rows(len(reader), reader.bounds))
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
        self._fields, self._boxes = features.fields, features.yxyx_boxes
        self._steps_of = {name: steps for steps in features.steps for name in under_any(self._fields, [steps])}
        counted = {steps: self._cheapest(steps) for steps in self._steps_of.values()}
        self._shards: LazyShards[Any] = (
            TFRecordShards(shards, counted)
            if shards.file_format == "tfrecord"
            else ReaderShards(shards, counted, options)
        )
        self._episodes = Episodes(self._shards, self._fields) if counted else None
        self._lazy: frozenset[str] = frozenset()
        self._classes = {name: _class_names(folder, field) for name, field in self._fields.items() if field.classes}
        self.classes = self._classes.get("label") or next(iter(self._classes.values()), None)

    def _classes_by_field(self) -> Mapping[str, Sequence[str]]:
        return self._classes

    def _depends_on(self) -> tuple[Any, ...]:
        return self.files, self._fields, sorted(self._boxes), self.bounds

    def _cheapest(self, steps: str) -> tuple[str, Field]:
        """The field by which to count the steps."""
        own = [(name, self._fields[name]) for name, owner in self._steps_of.items() if owner == steps]
        return min(own, key=lambda it: (it[1].optional, it[1].encoding != "none", it[1].kind != "number", it[1].shape))

    def fields(self) -> Mapping[str, Kind]:
        return {name: field.kind for name, field in self._fields.items()}

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        return self._shards.lengths(indices, self._steps_of[field]) if field in self._steps_of else None

    def expect_blocks(self, block: int) -> Reader:
        return self if self._episodes else super().expect_blocks(block)  # Episodes are cached in any case.

    def _keeps_downloads(self) -> bool:
        return super()._keeps_downloads() or bool(self._episodes and not self.files.local)

    def _with_frames(self, names: tuple[str, ...]) -> Reader:
        reader = copy.copy(self)
        reader._lazy = frozenset(under_any(self._fields, names))
        return reader

    def _load(self, indices: Indices, parts: Wanted) -> Sequence[Sequence[Any]]:
        return [self._shards.load(indices)]

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        names = tuple(self._fields if wanted is None else filter(self._fields.__contains__, wanted))
        if not names:
            return {}
        columns = self._episodes.read(indices, names, self._lazy) if self._episodes else self._parse(indices, names)
        return {
            name: marked_as_yxyx(values) if name in self._boxes else _column(self._fields[name], values)
            for name, values in zip(names, columns, strict=True)
        }

    def _parse(self, indices: Indices, names: tuple[str, ...]) -> list[list[Any]]:
        rows = []
        for row, stored in enumerate(self._stored(indices)[0]):
            with suspecting(row):
                example = ExampleView(self._shards.checked(stored))
                rows.append([value_of(example, name, self._fields[name]) for name in names])
        return list(map(list, zip(*rows, strict=True)))


def _class_names(folder: TfdsFolder, field: Field) -> tuple[str, ...]:
    lines = (folder.text(field.labels_file) or "").split("\n")
    return tuple(filter(None, map(str.strip, lines))) or tuple(map(str, range(field.classes)))


def _require_shards(reader: TfdsReader, split: str, rows: range) -> None:
    """A download may be partial, so long as it holds these rows."""
    sizes, bounds = reader.files.sizes, reader.bounds
    needed = np.minimum(bounds[1:], rows.stop) > np.maximum(bounds[:-1], rows.start)
    if len(absent := np.flatnonzero(needed & (sizes < 0))):
        others = f", nor do {len(absent) - 1:,} more shards" * (len(absent) > 1)
        present = int((sizes < 0).argmax())
        instead = f", or read the split '{split}[:{present}shard]'" * (present > 0)
        raise FileNotFoundError(
            f"{reader.files.path(int(absent[0]))} does not exist{others}. Finish the download{instead}"
        )


def _column(field: Field, values: list[Any]) -> Column:
    regular = field.kind == "number" and len(field.sequences) < 2 and -1 not in field.sequences + field.shape
    return np.array(values) if regular and not any(value is None for value in values) else values
