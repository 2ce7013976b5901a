"""RLDS episodes. Each is read again for every window of its steps, so it is verified and parsed only once."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._formats.records.example_proto import ExampleView
from jax_loader._formats.tfds.features import Field
from jax_loader._formats.tfds.shards import LazyShards
from jax_loader._formats.tfds.values import value_of
from jax_loader._nodes.explode import Frames
from jax_loader._storage.blocks import BlockCache
from jax_loader._storage.store import Data


class Episodes:
    """In place of an episode's images, the cache holds where they lie in its record, and so fits far more."""

    def __init__(self, shards: LazyShards[Any], fields: Mapping[str, Field]) -> None:
        self._shards, self._fields = shards, fields
        self._parsed, self._fetched = BlockCache(shards.files.location, 1), BlockCache(shards.files.location, 1)
        self._verified: set[int] = set()  # A window asks for several sets of fields, each parsed by itself.

    def __reduce__(self) -> tuple[Any, ...]:
        return Episodes, (self._shards, self._fields)

    def read(self, indices: Indices, names: tuple[str, ...], lazy: Collection[str]) -> list[list[Any]]:
        """For each of these fields, its value in each episode. Images in the `lazy` ones are left as `Frames`."""
        keys = [(index, names) for index in indices.tolist()]
        rows = self._parsed.get_many(keys, functools.partial(self._parse, names), _memory)
        records = self._records(indices) if any(_is_frames(self._fields[name]) for name in names) else []
        columns = []
        for name, *values in zip(names, *rows, strict=True):
            if _is_frames(self._fields[name]):
                columns.append(list(map(Frames if name in lazy else _copies, records, values)))
            else:
                columns.append(list(map(_own_lists, values)))
        return columns

    def _records(self, indices: Indices) -> list[Any]:
        if self._shards.is_mapped:
            return self._shards.load(indices)
        return self._fetched.get_many(indices.tolist(), self._fetch, _memory)

    def _fetch(self, indices: list[int]) -> list[Any]:
        return list(map(_frozen, self._shards.load(np.array(indices))))

    def _parse(self, names: tuple[str, ...], keys: list[tuple[int, Any]]) -> list[list[Any]]:
        indices = [index for index, _ in keys]
        examples = map(self._example, indices, self._records(np.array(indices)))
        return [[self._value(example, name) for name in names] for example in examples]

    def _example(self, index: int, stored: Any) -> ExampleView:
        example = ExampleView(self._shards.checked(stored, again=index in self._verified))
        if self._shards.is_mapped:  # Or else it may be fetched again, and damaged on the way.
            self._verified.add(index)
        return example

    def _value(self, example: ExampleView, name: str) -> Any:
        if _is_frames(field := self._fields[name]):
            return np.array(example.spans(name), np.int64).reshape(-1, 2)
        return _frozen(value_of(example, name, field))


def _is_frames(field: Field) -> bool:
    """Whether it is one byte string for each step."""
    return (field.kind, field.sequences, field.shape, field.optional) == ("bytes", (-1,), (), False)


def _copies(record: Data, spans: Indices) -> list[bytes]:
    return [bytes(record[start:stop]) for start, stop in spans.tolist()]


def _frozen(value: Any) -> Any:
    """Fit for the cache: read-only, and no view that would keep a whole record or download alive."""
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    return list(map(_frozen, value)) if type(value) is list else bytes(value) if type(value) is memoryview else value


def _own_lists(value: Any) -> Any:
    """So that a `map` which changes a list does not change the cache."""
    if type(value) is not list:
        return value
    return list(map(_own_lists, value)) if value and type(value[0]) is list else value.copy()


def _memory(value: Any) -> int:
    if isinstance(value, list):
        return 64 + sum(map(_memory, value))
    return 64 + (len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", 0))
