"""Shards whose records are `tf.Example`s or plain bytes."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import MISSING, Column, Columns, Indices, Kind, Wanted
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._base.limits import limits
from jax_loader._formats.example_proto import parse_example
from jax_loader._formats.example_schema import Feature, schema_of
from jax_loader._formats.shards import ShardReader
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Index
from jax_loader._storage.store import Data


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
    examples = [parse_example(record) for record in records]
    return {
        field: (_sequences if feature.sequence else _features)(
            feature, [example[feature.sequence].get(feature.name) for example in examples]
        )
        for field, feature in schema.items()
    }


def _features(feature: Feature, stored: list[Any]) -> Column:
    lists = [() if one is None else _values(feature, one) for one in stored]
    if feature.width != 1:
        arrays = [_array(feature, values) for values in lists]
        dense = feature.dtype != "bytes" and all(len(values) == feature.width for values in lists)
        return np.stack(arrays) if dense else arrays
    if all(lists):
        firsts = [values[0] for values in lists]
        return firsts if feature.dtype == "bytes" else np.array(firsts, feature.dtype)
    return [
        _array(feature, values)[0] if values else MISSING if one is None else None
        for one, values in zip(stored, lists, strict=True)
    ]


def _sequences(feature: Feature, stored: list[Any]) -> Column:
    column: list[Any] = []
    for steps in stored:
        lists = [_values(feature, step) for step in steps or ()]
        if feature.width == 1:
            column.append(_array(feature, [values[0] for values in lists]))
        elif feature.kind == "number":
            flat = [_array(feature, values) for values in lists]
            column.append(np.array(flat, feature.dtype).reshape(len(lists), feature.width or 0))
        else:
            column.append([_array(feature, values) for values in lists])
    return column


def _values(feature: Feature, stored: Any) -> Any:
    dtype = stored.WhichOneof("kind")
    values = getattr(stored, dtype).value if dtype else ()
    if values and dtype != feature.dtype:
        raise BadRecord(f"Its feature {feature.name!r} holds {dtype}, where other records hold {feature.dtype}")
    if feature.sequence and feature.width not in (None, len(values)):
        raise BadRecord(f"A step of its feature {feature.name!r} has {len(values)} values, not {feature.width}")
    return values


def _array(feature: Feature, values: Any) -> Any:
    return list(values) if feature.dtype in ("bytes", None) else np.array(values, feature.dtype)
