"""`from_sequence`: anything with `__len__` and `__getitem__`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import Columns, Indices, Wanted, to_columns
from jax_loader._plan.scope import Scope
from jax_loader._read.leaf import Leaf
from jax_loader._read.reader import Reader
from jax_loader._read.user_code import as_record, for_each
from jax_loader._state.identity import Identity


class _SequenceReader(Reader):
    kind = "from_sequence"

    def __init__(self, items: Any) -> None:
        self.items, self._length = items, len(items)

    def __len__(self) -> int:
        return self._length

    def identity(self) -> Identity:
        return Identity(self._length)

    @property
    def is_users(self) -> bool:
        return type(self.items) not in (list, tuple, np.ndarray)

    def fields(self) -> None:
        return None

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        return to_columns([as_record(self.items[index]) for index in indices.tolist()], wanted)


class SequenceLeaf(Leaf):
    """`__getitem__` is users' code that often decodes or waits, so it runs as a `map` does."""

    reader: _SequenceReader

    def __init__(self, items: Any) -> None:
        if isinstance(items, dict):
            raise TypeError("from_sequence takes records by number. For a dict of columns, use from_arrays")
        if isinstance(items, str | bytes) or not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
            raise TypeError(
                f"from_sequence needs a list of records, or an object with __len__ and __getitem__, "
                f"not a {type(items).__name__}. For an iterator, use from_iterable"
            )
        super().__init__(_SequenceReader(items))

    def fetch(self, scope: Scope, indices: Indices, wanted: Wanted) -> Columns:
        items, numbers = self.reader.items, indices.tolist()
        if type(items) in (list, tuple) and len(items) == len(self.reader):
            return self.reader.read(indices, wanted)
        records: list[Mapping[str, Any]] = for_each(
            scope,
            len(numbers),
            lambda row: as_record(items[numbers[row]]),
            f"{type(items).__name__}.__getitem__",
            lambda row: self.origin(scope, numbers[row]),
        )
        return to_columns(records, wanted)
