"""`pad`: ragged fields to a fixed length, or to one of a few."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_loader._base.arguments import whole_number
from jax_loader._base.bisection import isolate_bad_rows
from jax_loader._base.columns import Columns, Indices, Kind, Record, Wanted, empty_aligned, pick, to_columns, to_records
from jax_loader._base.errors import FieldError, RecordError
from jax_loader._base.locks import Lock
from jax_loader._plan.indexed import Indexed
from jax_loader._plan.node import Node
from jax_loader._plan.reorder import index_length
from jax_loader._plan.rows import Origins, Rows, gather
from jax_loader._plan.scope import Scope
from jax_loader._plan.stage import Stage, Staged
from jax_loader._read.projection import check_fields
from jax_loader._read.ragged import as_arrays, common_dtype, is_sequence
from jax_loader._read.user_code import blame, origin_of

_WINDOWS_KEPT = 8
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
        return _stored_longest(inner, self.upstream, self._names) if field == _UNPADDED else None

    def bucket(self, stored: Rows | None, padded: Callable[[], Iterable[Mapping[str, Any]]]) -> int:
        """The shortest bucket that holds a global batch: by its `stored` lengths, or else by its `padded` arrays."""
        lengths = None if stored is None else stored.lengths(_UNPADDED)
        if lengths is None:
            found = [arrays[f"{name}_length"] for arrays in padded() for name in self.padded_among(arrays)]
            lengths = np.concatenate([[0], *found])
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


def _stored_longest(rows: Rows, node: Node, names: tuple[str, ...] | None) -> Indices | None:
    """The length of each row's longest field, if the index stores the lengths of all."""
    candidates = names or [name for name, kind in (node.fields() or {}).items() if kind == "number"]
    found: list[Any] = [rows.lengths(name) for name in candidates]
    return np.max(found, axis=0) if found and all(lengths is not None for lengths in found) else None


class Grouped(Indexed):
    """Sorts each window of rows by length, so that a batch's rows need about the same bucket."""

    kind = "group"
    upstream: Node

    def __init__(self, upstream: Node, window: int, names: tuple[str, ...] | None) -> None:
        if not upstream.indexed:
            index_length(upstream, "pad(group=...)")
        self.upstream, self.window, self.names = upstream, window, names
        self.reorders = any(step.randomises for step in upstream.walk())

    def signature(self) -> str:
        return f"group({self.window})"

    def length(self) -> int:
        return self.upstream.length() or 0

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        return _GroupedRows(self, scope, epochs, offsets)


class _GroupedRows(Rows):
    """Sorts its windows only when asked for their rows: plans are made far ahead, and must read nothing."""

    def __init__(self, node: Grouped, scope: Scope, epochs: Indices, offsets: Indices) -> None:
        self._node, self._scope, self._epochs, self._offsets = node, scope, epochs, offsets

    def __len__(self) -> int:
        return len(self._offsets)

    def pick(self, rows: Indices | slice) -> Rows:
        return _GroupedRows(self._node, self._scope, self._epochs[rows], self._offsets[rows])

    def read(self, wanted: Wanted) -> Columns:
        return self._sorted().read(wanted)

    def origins(self) -> list[Origins]:
        return self._sorted().origins()

    def lengths(self, field: str) -> Indices | None:
        return self._sorted().lengths(field)

    def _sorted(self) -> Rows:
        node, scope = self._node, self._scope
        window_at = scope.runtime.scratch((scope.path, node.name()), lambda: _WindowCache(node))
        numbers, within = np.divmod(self._offsets, node.window)
        windows, which = np.unique([self._epochs, numbers], axis=1, return_inverse=True)
        return gather(which, lambda at, own: window_at(scope, *windows[:, at].tolist()).rows(within[own]))


class _WindowCache:
    """The windows used last. Threads that ask for one together get the same object, and so share its reads."""

    def __init__(self, node: Grouped) -> None:
        self._find, self._lock = functools.lru_cache(_WINDOWS_KEPT)(functools.partial(_Window, node)), Lock()

    def __call__(self, scope: Scope, epoch: int, number: int) -> _Window:
        with self._lock:
            return self._find(scope, epoch, number)


class _Window:
    """One window's order. What had to be read to learn it is kept, so that no record is read or tokenised twice."""

    def __init__(self, node: Grouped, scope: Scope, epoch: int, number: int) -> None:
        self._node, self._scope, self._epoch = node, scope, epoch
        self._offsets = np.arange(number * node.window, min((number + 1) * node.window, node.length()))
        self._sorted: Rows | None = None
        self._lock = Lock()

    def rows(self, ranks: Indices) -> Rows:
        with self._lock:
            if self._sorted is None:
                self._sorted = self._sort()
        return self._sorted.pick(ranks)

    def _sort(self) -> Rows:
        upstream, names = self._node.upstream, self._node.names
        rows = self._locate(self._offsets)
        records: list[Record | None] = [None] * len(rows)
        known = upstream.fields()
        # Where only reading can tell the fields, as after a map, reading one costs as much as reading all.
        wanted = None if known is None else names
        if (lengths := _stored_longest(rows, upstream, names)) is None:
            for own, found in isolate_bad_rows(lambda own: rows.pick(own).read(wanted), len(rows), (RecordError,)):
                if not isinstance(found, Exception):
                    records[own] = to_records(found, own.stop - own.start)
            # A bad record counts as empty. It is reported by the step that holds it.
            lengths = np.array([_longest(record or {}, names) for record in records])
        order = np.argsort(lengths, kind="stable")
        unread = () if wanted is None or known is None else tuple(name for name in known if name not in wanted)
        return _ReadAhead(self._locate, self._offsets[order], pick(records, order), unread)

    def _locate(self, offsets: Indices) -> Rows:
        return self._node.upstream.locate(self._scope, np.full_like(offsets, self._epoch), offsets)


class _ReadAhead(Rows):
    """Rows in any order, with those of their `records` that have been read, less the `unread` fields."""

    def __init__(
        self, locate: Callable[[Indices], Rows], offsets: Indices, records: list[Any], unread: tuple[str, ...]
    ) -> None:
        self._locate, self._offsets, self._records, self._unread = locate, offsets, records, unread

    def __len__(self) -> int:
        return len(self._offsets)

    def pick(self, rows: Indices | slice) -> Rows:
        return _ReadAhead(self._locate, self._offsets[rows], pick(self._records, rows), self._unread)

    def read(self, wanted: Wanted) -> Columns:
        if None in self._records:
            return self._locate(self._offsets).read(wanted)
        columns = to_columns(self._records, wanted)
        rest = tuple(name for name in wanted or self._unread if name in self._unread)
        return columns | self._locate(self._offsets).read(rest) if rest else columns

    def origins(self) -> list[Origins]:
        return self._locate(self._offsets).origins()

    def lengths(self, field: str) -> Indices | None:
        return self._locate(self._offsets).lengths(field)


def _longest(record: Record, names: tuple[str, ...] | None) -> int:
    return max((len(record[name]) for name in names or record if is_sequence(record.get(name))), default=0)
