"""`pad`: ragged fields to a fixed length, or to one of a few."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_loader._base.arguments import whole_number
from jax_loader._base.columns import Columns, Indices, Kind, Wanted, empty_aligned
from jax_loader._base.errors import FieldError
from jax_loader._plan.indexed import Indexed
from jax_loader._plan.node import Node
from jax_loader._plan.reorder import index_length
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Scope
from jax_loader._plan.stage import Stage, Staged
from jax_loader._read.projection import check_fields
from jax_loader._read.ragged import as_arrays, common_dtype, is_sequence
from jax_loader._read.user_code import blame, origin_of

_UNPADDED = ""  # Asks `Rows.lengths` for each row's longest field before padding.


class Pad(Stage):
    kind = "pad"

    def __init__(
        self,
        upstream: Node,
        length: int,
        value: Any,
        fields: Sequence[str] | None,
        truncate: bool,
        buckets: Sequence[int] | None,
        group: int | None,
    ) -> None:
        self._names = (fields,) if isinstance(fields, str) else None if fields is None else tuple(fields)
        check_fields(upstream, self._names or (), "pad")
        self._length, self._value, self._truncate = whole_number("pad's length", length, 1), value, truncate
        widths = {whole_number("A bucket", bucket, 1, self._length) for bucket in buckets or ()}
        self.buckets = tuple(sorted({*widths, self._length})) if widths else ()
        if group is not None:
            upstream = Grouped(upstream, whole_number("group", group, 1, 2**20), self._names)
        super().__init__(upstream)

    def signature(self) -> str:
        return f"pad({self._length})"

    def fields(self) -> Mapping[str, Kind] | None:
        known = self.upstream.fields()
        if known is None or self._names is None:
            return None
        return {**known, **{f"{name}_length": "number" for name in self._names}}

    def lengths(self, inner: Rows, field: str) -> Indices | None:
        return _longest(inner, self.upstream, self._names) if field == _UNPADDED else None

    def bucket(self, batch: Rows) -> int:
        """The shortest bucket that holds every row of a global batch."""
        lengths = batch.lengths(_UNPADDED)
        assert lengths is not None
        return self.buckets[min(bisect.bisect_left(self.buckets, int(lengths.max())), len(self.buckets) - 1)]

    def padded_among(self, names: Mapping[str, Any]) -> list[str]:
        return [name for name in self._names or names if f"{name}_length" in names]

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        columns = rows.inner.read(None)
        with rows.scope.runtime.meter.timing(rows.node_id, len(rows)):
            for name in self._names or _sequence_fields(columns):
                if f"{name}_length" in columns:
                    raise FieldError(
                        f"pad makes the field '{name}_length', which the records already have. Rename theirs"
                    )
                if name not in columns:
                    raise FieldError(f"pad: there is no field {name!r}. The fields are {list(columns)}")
                columns[name], columns[f"{name}_length"] = self._padded(rows, name, columns[name])
        return columns if wanted is None else {name: columns[name] for name in wanted if name in columns}

    def _padded(self, rows: Staged, name: str, column: Any) -> tuple[Any, Any]:
        arrays = as_arrays(rows, name, column)
        rest = max(arrays, key=lambda array: (array.size > 0, array.ndim)).shape[1:]
        value = self._value.get(name, 0) if isinstance(self._value, Mapping) else self._value
        padded = empty_aligned((len(rows), self._length, *rest), _holding(common_dtype(arrays), value, name))
        padded[...] = value
        for row, array in enumerate(arrays):
            if not array.ndim or (array.size and array.shape[1:] != rest):
                raise FieldError(
                    f"pad evens out the first axis only, but {name!r} has the shape {array.shape} "
                    f"in {origin_of(rows, row)}"
                )
            if len(array) > self._length and not self._truncate:
                reason = (
                    f"{name!r} has length {len(array)}, past pad({self._length}). Pad to more, or pass truncate=True"
                )
                raise blame(origin_of(rows, row), reason + ". To leave a field alone, name the others in fields=")
            if array.size:
                padded[row, : len(array)] = array[: self._length]
        return padded, np.array([min(len(array), self._length) for array in arrays], np.int32)


def _holding(dtype: np.dtype[Any], value: Any, name: str) -> np.dtype[Any]:
    if dtype.kind not in "iu":
        return dtype
    if not float(value).is_integer():
        raise FieldError(f"pad's value {value!r} does not fit the integers of {name!r}. Give a dict of values by field")
    return dtype if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max else np.result_type(dtype, np.int32)


def _sequence_fields(columns: Columns) -> list[str]:
    return [name for name, column in columns.items() if any(is_sequence(value) for value in column)]


def _longest(rows: Rows, node: Node, names: tuple[str, ...] | None) -> Indices:
    """Each row's longest field: from stored lengths if every field has them, and otherwise by reading."""
    candidates = names or [name for name, kind in (node.fields() or {}).items() if kind == "number"]
    found: list[Any] = [rows.lengths(name) for name in candidates]
    if not found or any(lengths is None for lengths in found):
        columns = rows.read(names)
        arrays = [as_arrays(rows, name, columns[name]) for name in names or _sequence_fields(columns)]
        found = [np.array([len(array) if array.ndim else 0 for array in column]) for column in arrays]
    return functools.reduce(np.maximum, found, np.zeros(len(rows), np.int64))


class Grouped(Indexed):
    """Sorts each window of rows by length, so that a batch's rows need about the same bucket."""

    kind = "group"
    upstream: Node

    def __init__(self, upstream: Node, window: int, names: tuple[str, ...] | None) -> None:
        if not upstream.indexed:
            index_length(upstream, "pad(group=...)")
        self.upstream, self._window, self._names = upstream, window, names
        self.reorders = any(step.randomises for step in upstream.walk())

    def signature(self) -> str:
        return f"group({self._window})"

    def length(self) -> int:
        return self.upstream.length() or 0

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        order = scope.runtime.scratch((scope.path, self.name()), lambda: functools.lru_cache(8)(self._order))
        windows, within = np.divmod(offsets, self._window)
        moved = np.empty_like(offsets)
        for epoch, window in dict.fromkeys(zip(epochs.tolist(), windows.tolist(), strict=True)):
            rows = (epochs == epoch) & (windows == window)
            moved[rows] = order(scope, epoch, window)[within[rows]]
        return self.upstream.locate(scope, epochs, moved)

    def _order(self, scope: Scope, epoch: int, window: int) -> Indices:
        offsets = np.arange(window * self._window, min((window + 1) * self._window, self.length()))
        rows = self.upstream.locate(scope, np.full_like(offsets, epoch), offsets)
        return offsets[np.argsort(_longest(rows, self.upstream, self._names), kind="stable")]
