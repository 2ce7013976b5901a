"""`pad`: ragged fields to a fixed length, or to one of a few."""

import bisect
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_loader._base.checks import one_of, whole_number
from jax_loader._base.columns import (
    Columns,
    Indices,
    Kind,
    Record,
    Wanted,
    empty_aligned,
    flat_columns,
    named,
    pick,
    to_columns,
    to_records,
)
from jax_loader._base.deferred import copy_all
from jax_loader._base.errors import BadRecord, FieldError, isolate_bad_rows
from jax_loader._base.nesting import are_related, flatten, under_any
from jax_loader._base.threads import Lock
from jax_loader._nodes.pack.budgets import EVERY_FIELD, Budgets
from jax_loader._nodes.pack.targets import TOKEN_FIELDS, TargetFields, target_fields
from jax_loader._nodes.padding import Padding, count_tokens
from jax_loader._nodes.select import check_fields
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.graph import is_random, node_name
from jax_loader._plan.indexed import Indexed, index_length
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Origins, Rows
from jax_loader._plan.scope import Scope
from jax_loader._plan.stage import Stage, Staged
from jax_loader._plan.user_code import NDIM, as_arrays, common_dtype, is_sequence, origin_of, record_error

_WINDOWS_KEPT = 8
_UNPADDED = ""  # Asks `Rows.lengths` for each row's longest field before padding.


class Pad(Stage):
    kind = "pad"

    def __init__(
        self,
        upstream: Node,
        length: int | Mapping[str, Any],
        value: Any,
        fields: Sequence[str] | None,
        truncate: bool,
        buckets: Sequence[int] | None,
        group: int | None,
        side: str,
        keep_ends: bool,
        targets: bool,
    ) -> None:
        if isinstance(truncate, str):
            raise TypeError(f"truncate must be True or False, not {truncate!r}. Named choices are for pack(overlong=)")
        if isinstance(group, str):
            raise TypeError(
                f"pad's group is a number of rows to sort by length, not {group!r}. To keep rows with the same value "
                "of a field together, use .group(field, size) or .bucket(field)"
            )
        self._names = (fields,) if isinstance(fields, str) else None if fields is None else tuple(fields)
        self._known = check_fields(upstream, self._names or (), "pad")
        self._names = tuple(self._known) if self._known else self._names
        self._padding, self._truncate, self._targets = Padding(upstream, value, keep_ends), truncate, bool(targets)
        # Fields that are named all get the one length.
        images = self._padding.images if fields is None or isinstance(length, Mapping) else []
        self._budgets = Budgets("pad", length, images, 1)
        check_fields(upstream, self._budgets.widths.keys() - {EVERY_FIELD}, "pad")
        self._length = self._budgets.widths if isinstance(length, Mapping) else self._budgets.widths[EVERY_FIELD]
        self._left = one_of("side", side, ("right", "left")) == "left"
        if buckets:
            if isinstance(self._length, dict):
                raise ValueError(
                    "buckets needs one length for all fields. For several lengths, call pad once for each, with fields="
                )
            widths = {whole_number("A bucket", bucket, 1, self._length) for bucket in buckets}
            names = self._names and (*self._names, *self._made(self._names))
            self.buckets = _LengthBuckets(
                tuple(sorted({*widths, self._length})), names, self._left, self._budgets.derived
            )
        if group is not None:
            upstream = Grouped(upstream, whole_number("group", group, 1, 2**20), self._names)
        super().__init__(upstream)
        self.fields()

    def signature(self) -> str:
        return f"pad({self._length}{', left' * self._left}{', targets' * self._targets})"

    def fields(self) -> Mapping[str, Kind] | None:
        known = self.upstream.fields()
        if known is None or not self._known:
            return None
        made = self._made(self._known)
        return {**known, **dict.fromkeys([*made, *(f"{name}_length" for name in (*self._known, *made))], "number")}

    def _made(self, padded: Sequence[str]) -> list[str]:
        tokens = [name for name in padded if self._targets and name.rpartition("/")[2] in TOKEN_FIELDS]
        return [name for own in target_fields("pad", padded) for name in own[1:3]] if tokens else []

    def facts(self) -> Facts:
        return self._padding.facts(super().facts(), self._names)

    @property
    def changed_default(self) -> str | None:
        return self._padding.changed_default("pad", self._names, truncates=self._truncate)

    def lengths(self, inner: Rows, field: str) -> Indices | None:
        return _stored_longest(inner, self.upstream, self._names) if field == _UNPADDED else None

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        columns = rows.inner.read(None)
        chosen = _chosen(flat := flat_columns(columns), self._names)
        for name in [name for name in columns if name not in flat]:  # A dict stays whole unless part of it is padded.
            if under_any(chosen, [name]) and (not wanted or any(are_related(name, it) for it in wanted)):
                columns |= flat_columns({name: columns.pop(name)})
        with (meter := rows.scope.runtime.meter).timing(rows.node_id, len(rows)):
            arrays = {name: _sequences(rows, name, columns[name]) for name in chosen if name in columns}
            widths = {name: self._budgets.width_of(name) for name in arrays}
            columns |= arrays
            self._fit(rows, columns, widths)
            for own in target_fields("pad", chosen) if self._targets else ():
                if own.tokens in widths:
                    columns |= self._with_targets(rows, own, columns)
                    widths |= dict.fromkeys([own.targets, own.loss_mask], widths[own.tokens])
            for name, width in widths.items():
                if f"{name}_length" in columns:
                    raise FieldError(
                        f"pad makes the field '{name}_length', which the records already have. Rename theirs"
                    )
                columns[f"{name}_length"] = lengths = np.array(list(map(len, columns[name])), np.int32)
                if wanted is None or any(are_related(name, it) for it in wanted):
                    columns[name] = padded = self._padded(rows, name, columns[name], width)
                    leads = not self.buckets and name not in self._budgets.derived
                    count_tokens(meter, name, padded, int(lengths.sum()), leads=leads)
        return named(columns, wanted, len(rows))

    def _fit(self, rows: Staged, columns: Columns, widths: Mapping[str, int]) -> None:
        """Truncates the rows that are too long, in place, or refuses the first."""
        overlong = [
            (row, name) for name, it in widths.items() for row, own in enumerate(columns[name]) if len(own) > it
        ]
        if overlong and not self._truncate:
            row, name = overlong[0]
            raise record_error(
                origin_of(rows, row),
                f"{name!r} has length {len(columns[name][row])}, past pad({widths[name]}). Pad to more, or pass "
                "truncate=True. To leave a field alone, name the others in fields=",
            )
        meter, cut, owned = rows.scope.runtime.meter, sorted({row for row, _ in overlong}), set(widths)
        for row in cut:
            try:
                kept = self._padding.truncated(meter, {it: columns[it][row] for it in columns}, widths, left=self._left)
            except BadRecord as error:
                raise record_error(origin_of(rows, row), str(error)) from None
            for name, array in kept.items():
                if name not in owned:  # It is cut with the images, though it is not padded.
                    columns[name], owned = list(columns[name]), owned | {name}
                columns[name][row] = array
        if cut:
            meter.count_truncated(rows.node_id, len(cut))

    def _with_targets(self, rows: Staged, own: TargetFields, columns: Columns) -> Columns:
        if own.targets in columns:
            raise FieldError(
                f"pad(targets=True) makes the field {own.targets!r}, which the records have. Rename theirs"
            )
        given, made = {name: as_arrays(rows, name, columns[name]) for name in own if name in columns}, []
        for row, document in enumerate(to_records(given, len(rows))):
            if others := [name for name, it in document.items() if it.shape[:1] != document[own.tokens].shape[:1]]:
                reason = f"its {others[0]!r} is not as long as its {own.tokens!r}. Pad them in one step"
                raise record_error(origin_of(rows, row), reason)
            made.append(self._padding.with_targets(own, document, 0, len(document[own.tokens])))
        return to_columns(made)

    def _padded(self, rows: Staged, name: str, arrays: list[np.ndarray], width: int) -> np.ndarray:
        value, dtype = self._padding.of(name, common_dtype(arrays))
        padded = empty_aligned((len(rows), width, *_element_shape(arrays)), dtype)
        padded[...] = value
        filled = [(row, array) for row, array in zip(padded, arrays, strict=True) if array.size]
        places = [(row[-len(array) :] if self._left else row[: len(array)], array) for row, array in filled]
        copy_all(places, rows.scope.runtime.workers)
        return padded


def _element_shape(arrays: list[np.ndarray]) -> tuple[int, ...]:
    if set(map(NDIM, arrays)) == {1}:
        return ()
    return max(arrays, key=lambda array: (array.size > 0, array.ndim)).shape[1:]


def _sequences(rows: Staged, name: str, column: Any) -> list[np.ndarray]:
    rest = _element_shape(arrays := as_arrays(rows, name, column))
    for row, array in enumerate(arrays):
        if not array.ndim or (array.size and array.shape[1:] != rest):
            raise FieldError(
                f"pad evens out the first axis only, but {name!r} has the shape {array.shape} in {origin_of(rows, row)}"
            )
    return arrays


@dataclass
class _LengthBuckets:
    widths: tuple[int, ...]
    names: tuple[str, ...] | None
    left: bool
    fixed: Collection[str]  # Fields with a width of their own.

    def width(self, planned: Rows | None, made: Callable[[], Iterable[Columns]]) -> int:
        lengths = None if planned is None else planned.lengths(_UNPADDED)
        if lengths is None:
            lengths = np.concatenate([[0], *(own[f"{name}_length"] for own in made() for name in self._padded(own))])
        return self.widths[min(bisect.bisect_left(self.widths, int(lengths.max())), len(self.widths) - 1)]

    def cut(self, arrays: Columns, width: int) -> Columns:
        kept = slice(-width, None) if self.left else slice(width)
        return arrays | {name: arrays[name][:, kept] for name in self._padded(arrays)}

    def _padded(self, arrays: Columns) -> list[str]:
        return [
            name
            for name in under_any(arrays, self.names or arrays)
            if f"{name}_length" in arrays and name not in self.fixed
        ]


def _chosen(columns: Columns, names: tuple[str, ...] | None) -> list[str]:
    if not names:
        return [name for name, column in columns.items() if any(is_sequence(value) for value in column)]
    if absent := [name for name in names if not under_any(columns, [name])]:
        raise FieldError(f"pad: there is no field {absent[0]!r}. The fields are {list(columns)}")
    return under_any(columns, names)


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
        upstream.facts().refuse_to_break_runs("pad(group=...)", "Leave group= out")
        self.upstream, self.window, self.names = upstream, window, names
        # Where only reading can tell the fields, as after a map, reading one costs as much as reading all.
        self.measured = None if upstream.fields() is None else names
        self.traits = Traits(reorders=is_random(upstream), keeps_records=True)

    def signature(self) -> str:
        return f"group({self.window})"

    def facts(self) -> Facts:
        return self.upstream.facts().but(units=None, starts="pad(group=...)", cheap_rereads=False)

    def length(self) -> int:
        return self.upstream.length() or 0

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        return _GroupedRows(self, scope, epochs, offsets)


class _Window:
    """One window's order. What had to be read to learn it is kept, so that no record is read or tokenised twice."""

    def __init__(self, node: Grouped, scope: Scope, epoch: int, number: int) -> None:
        offsets = np.arange(number * node.window, min((number + 1) * node.window, node.length()))
        rows = node.upstream.locate(scope, np.full_like(offsets, epoch), offsets)
        records: list[Record | None] = [None] * len(rows)
        if (lengths := _stored_longest(rows, node.upstream, node.names)) is None:
            for own, found in isolate_bad_rows(lambda own: rows.pick(own).read(node.measured), len(rows)):
                if not isinstance(found, Exception):
                    records[own] = to_records(found, own.stop - own.start)
            # A bad record counts as empty. It is reported by the step that holds it.
            lengths = np.array([_longest(record or {}, node.names) for record in records])
        order = np.argsort(lengths, kind="stable")
        self.offsets, self.records = offsets[order], pick(records, order)


@dataclass
class _GroupedRows(Rows):
    """Sorts its windows only when asked for their rows: plans are made far ahead, and must read nothing."""

    node: Grouped
    scope: Scope
    epochs: Indices
    offsets: Indices

    def __len__(self) -> int:
        return len(self.offsets)

    def pick(self, rows: Indices | slice) -> Rows:
        return _GroupedRows(self.node, self.scope, self.epochs[rows], self.offsets[rows])

    def read(self, wanted: Wanted) -> Columns:
        rows, records = self._sorted()
        if None in records:
            return rows.read(wanted)
        measured = self.node.measured
        rest = measured and tuple(name for name in wanted or self.node.fields() or () if name not in measured)
        return to_columns(records, wanted) | (rows.read(rest) if rest else {})

    def origins(self) -> list[Origins]:
        return self._sorted()[0].origins()

    def lengths(self, field: str) -> Indices | None:
        return self._sorted()[0].lengths(field)

    def _sorted(self) -> tuple[Rows, list[Any]]:
        """The upstream's rows, and their records where those have been read."""
        node, scope, places = self.node, self.scope, []
        key = scope.path, node_name(node)
        window_at, lock = scope.runtime.scratch(key, lambda: (functools.lru_cache(_WINDOWS_KEPT)(_Window), Lock()))
        with lock:  # Or two prefetching threads would both read a window that they share.
            for epoch, offset in zip(self.epochs.tolist(), self.offsets.tolist(), strict=True):
                places.append((window_at(node, scope, epoch, offset // node.window), offset % node.window))
        offsets = np.array([window.offsets[rank] for window, rank in places])
        return node.upstream.locate(scope, self.epochs, offsets), [window.records[rank] for window, rank in places]


def _longest(record: Record, names: tuple[str, ...] | None) -> int:
    flat = flatten(record)
    return max((len(flat[name]) for name in under_any(flat, names or flat) if is_sequence(flat[name])), default=0)
