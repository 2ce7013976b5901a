"""Decides each feature's type and shape from the whole dataset, since `tf.Example` stores only lists."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from jax_loader._base.columns import Kind
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._formats.example_proto import contents, parse_example
from jax_loader._storage.store import Data

_MOST_FEATURES = 50_000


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
