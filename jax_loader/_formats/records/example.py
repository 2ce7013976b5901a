"""Shards of `tf.Example`s. Those store only lists, so the whole dataset decides each feature's type and shape."""

from __future__ import annotations

import abc
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import MISSING, Column, Columns, Indices, Kind, Wanted
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._base.limits import limits
from jax_loader._formats.records.example_proto import contents, parse_example
from jax_loader._formats.shards import ShardReader
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Index
from jax_loader._storage.store import Data

_MOST_FEATURES = 50_000


class ExampleReader(ShardReader):
    """The index must hold a `survey` of each shard, unless `raw`."""

    def __init__(self, files: FileSet, bounds: Indices, index: Index, raw: bool) -> None:
        super().__init__(files, bounds)
        self._index = index
        self._schema = None if raw else schema_of(index["survey"])
        if len(self) and self._schema == {}:
            try:
                self._records(np.zeros(1, np.int64))
            except BadRecord as error:
                raise LoaderError(f"{self.location} holds no readable record. In {self.key(0)}: {error}") from None
            raise LoaderError(f"{self.location} holds no tf.Example features. Pass raw=True to get records as bytes")

    @abc.abstractmethod
    def _records(self, indices: Indices) -> Sequence[Data]:
        """Checked bytes."""

    def _depends_on(self) -> tuple[Any, ...]:
        return (self.files, self._schema)

    def fields(self) -> Mapping[str, Kind]:
        if self._schema is None:
            return {"record": "bytes"}
        return {field: feature.kind for field, feature in self._schema.items()}

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        if self._schema is None:
            return {"record": self._records(indices)} if wanted is None or "record" in wanted else {}
        features = {field: self._schema[field] for field in wanted or () if field in self._schema}
        if wanted is not None and not features:
            return {}
        return example_columns(self._records(indices), features or self._schema)


def index_kind(name: str, raw: bool) -> str:
    """A survey leaves out records past the limit, so another limit needs another survey."""
    return f"{name} raw" if raw else f"{name} up to {limits.record_bytes}"


def example_columns(records: Sequence[Data], schema: Mapping[str, Feature]) -> Columns:
    features = list(schema.values())
    rows = [_row(record, features) for record in records]  # One message at a time, so that its memory is reused.
    by_field = zip(schema.items(), *rows, strict=True)
    return {field: _column(feature, list(values)) for (field, feature), *values in by_field}


def _row(record: Data, features: Sequence[Feature]) -> list[Any]:
    context, sequences = parse_example(record)
    return [
        _sequence(feature, sequences.get(feature.name, ()))
        if feature.sequence
        else _value(feature, context.get(feature.name))
        for feature in features
    ]


def _value(feature: Feature, stored: Any) -> Any:
    values = () if stored is None else _values(feature, stored)
    if feature.width != 1:
        return _array(feature, values)
    return values[0] if values else MISSING if stored is None else None


def _sequence(feature: Feature, steps: Sequence[Any]) -> Any:
    lists = [_values(feature, step) for step in steps]
    if feature.width == 1:
        return _array(feature, [values[0] for values in lists])
    arrays = [_array(feature, values) for values in lists]
    shape = len(arrays), feature.width or 0
    return np.array(arrays, feature.dtype).reshape(shape) if feature.kind == "number" else arrays


def _column(feature: Feature, values: list[Any]) -> Column:
    if feature.sequence or feature.kind != "number" or feature.width is None:
        return values
    if feature.width != 1:
        return np.stack(values) if all(len(value) == feature.width for value in values) else values
    if None not in values and MISSING not in values:
        return np.array(values, feature.dtype)
    return [value if value is None or value is MISSING else np.dtype(feature.dtype).type(value) for value in values]


def _values(feature: Feature, stored: Any) -> Any:
    dtype, values = contents(stored)
    if values and dtype != feature.dtype:
        raise BadRecord(f"Its feature {feature.name!r} holds {dtype}, where other records hold {feature.dtype}")
    if feature.sequence and feature.width not in (None, len(values)):
        raise BadRecord(f"A step of its feature {feature.name!r} has {len(values)} values, not {feature.width}")
    return values


def _array(feature: Feature, values: Any) -> Any:
    return list(map(bytes, values)) if feature.dtype in ("bytes", None) else np.array(values, feature.dtype)


class Feature(NamedTuple):
    name: str
    sequence: bool  # Whether it is a feature list of a `SequenceExample`.
    dtype: str | None  # "bytes", "float32" or "int64"; `None` if no record gives it a kind.
    width: int | None  # How many values it holds, at each step if it is a sequence; `None` if that varies.

    @property
    def kind(self) -> Kind:
        if self.dtype == "bytes":
            return "bytes" if self.width == 1 and not self.sequence else "object"
        return "object" if self.dtype is None or (self.sequence and self.width is None) else "number"


class Survey:
    """What the records of one shard hold."""

    def __init__(self, shown: str) -> None:
        self._shown = shown
        self._seen: dict[tuple[bool, str, str | None], list[int]] = {}  # How often; the fewest values; the most.

    def add(self, data: Data) -> None:
        try:
            features, sequences = parse_example(data)
        except BadRecord:  # It is reported when it is read.
            return
        for name, feature in features.items():
            self._note(False, name, feature)
        for name, steps in sequences.items():
            self._entry((True, name, None), 0)
            for step in steps:
                self._note(True, name, step)

    def _note(self, sequence: bool, name: str, feature: Any) -> None:
        dtype, values = contents(feature)
        count = len(values)
        seen = self._seen.get(key := (sequence, name, dtype)) or self._entry(key, count)
        seen[0] += 1
        if not seen[1] <= count <= seen[2]:
            seen[1:] = min(seen[1], count), max(seen[2], count)

    def _entry(self, key: tuple[bool, str, str | None], count: int) -> list[int]:
        seen = self._seen.setdefault(key, [0, count, count])
        if len(self._seen) > _MOST_FEATURES:
            raise LoaderError(f"{self._shown} has over {_MOST_FEATURES:,} features. Pass raw=True and parse in a map")
        return seen

    def to_json(self) -> str:
        return json.dumps([[*key, *seen] for key, seen in self._seen.items()])


def schema_of(surveys: Iterable[str]) -> dict[str, Feature]:
    """Each field's feature. Where records disagree on a type, the commonest wins and the rest are bad records."""
    votes: dict[tuple[bool, str], Counter[str]] = {}
    counts: dict[tuple[bool, str, str | None], set[int]] = {}
    for survey in surveys:
        for sequence, name, dtype, times, fewest, most in json.loads(survey):
            votes.setdefault((sequence, name), Counter()).update({dtype: times * (most > 0)} if dtype else {})
            if times:
                counts.setdefault((sequence, name, dtype), set()).update((fewest, most))
    schema = {}
    for (sequence, name), vote in sorted(votes.items()):
        dtype = max(sorted(vote), key=vote.__getitem__, default=None)
        widths = counts[sequence, name, dtype] if dtype else {1}
        if sequence:
            widths = widths | counts.get((True, name, None), set())
        field = f"sequence/{name}" if name in schema else name
        schema[field] = Feature(name, sequence, dtype, min(widths) if len(widths) == 1 else None)
    return schema
