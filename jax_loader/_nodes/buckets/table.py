"""Which bucket each record is in, from a stored pass."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.checks import function, name_of
from jax_loader._base.columns import MISSING, Columns, Indices, Record, Wanted, is_present, to_records
from jax_loader._base.errors import FieldError, isolate_bad_rows
from jax_loader._nodes.keys import key_of, plain_value
from jax_loader._nodes.passes import Pass, Version
from jax_loader._nodes.select import check_fields
from jax_loader._plan.indexed import locate_records
from jax_loader._plan.node import Node
from jax_loader._plan.probe import first_good_row
from jax_loader._plan.rows import Origins, Rows
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._plan.user_code import for_each, origin_of, own_copy, record_error
from jax_loader._state.cursor import digest
from jax_loader._storage.arrays import bounds_of

MOST_BUCKETS = 1024
_BAD = 0x7FF8_0BAD_0BAD_0BAD  # What the pass stores for a bad record. As a float it is a NaN, which no value may be.
By = str | Callable[[Record], Any]


def bucket_key(value: Any) -> int:
    """Equal for 3, 3.0 and `np.int32(3)`, and for a tuple and an array of the same numbers."""
    return key_of(plain_value(value))


class Rule:
    """The arguments of `bucket`."""

    def __init__(self, by: By, edges: Iterable[float] | None, version: Version) -> None:
        self.by, self.version = by if isinstance(by, str) else function("bucket's by", by), version
        self.code = () if isinstance(by, str) else (by,)
        self.edges = None if edges is None else _checked_edges(edges)
        self.name = f"bucket({by if isinstance(by, str) else name_of(by)})"

    def values(self, scope: Scope, rows: Rows) -> Any:
        """Each row's value, as an array or a list."""
        origin, by = functools.partial(origin_of, rows), self.by
        if isinstance(by, str):
            found = rows.read((by,)).get(by, [MISSING] * len(rows))
            if not isinstance(found, list) and (found := np.asarray(found)).size == len(rows):
                kind = found.dtype.kind
                if kind in "iu" or (self.edges and kind == "f" and not np.isnan(found).any()):
                    return found.reshape(-1)
        else:
            records = to_records(rows.read(None), len(rows))
            found = for_each(scope, len(rows), lambda row: by(own_copy(records[row])), self.name, origin)
        values = []
        for row, value in enumerate(found):
            if not is_present(value) or (plain := plain_value(value)) != plain:
                state = "missing" if value is MISSING else "null" if value is None else "NaN"
                raise record_error(origin(row), f"its value for {self.name} is {state}")
            if not (isinstance(plain, Real) if self.edges else _is_plain(plain)):
                kinds = (
                    "one number, such as len(record['tokens'])" if self.edges else "a number, text or a few of those"
                )
                raise FieldError(
                    f"{self.name} gives {value!r:.60} for {origin(row)}. Pass a function that gives {kinds}"
                )
            values.append(plain)
        return values

    def stored(self, scope: Scope, rows: Rows) -> NDArray[np.uint64]:
        """With edges, the values' bits, so that other edges need no new pass. Otherwise their keys."""
        values = self.values(scope, rows)
        if self.edges:
            return np.asarray(values, np.float64).view(np.uint64)
        return np.array([*map(key_of, values)], np.uint64) if isinstance(values, list) else values.astype(np.uint64)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list) else isinstance(value, Real | str)


def _checked_edges(given: Any) -> tuple[float, ...]:
    edges = [plain_value(edge) for edge in given] if np.iterable(given) and not isinstance(given, str) else []
    if not edges or not all(isinstance(edge, Real) and not math.isnan(edge) for edge in edges):
        raise ValueError(f"edges must be a list of numbers, such as [4, 8, 16], not {given!r:.100}")
    return tuple(sorted(set(edges)))


class Members(NamedTuple):
    keys: tuple[int, ...]
    runs: Indices  # The number of each run of rows, sorted by bucket.
    bounds: Indices  # Where each bucket starts among those.
    bad: Indices  # The rows that have no value. They join the largest bucket, and fail when they are read.
    digest: int


class Table:
    """The buckets of one indexed source. Its pass is made at first use, and shared by all copies of a graph."""

    def __init__(self, node: Node, rule: Rule) -> None:
        if isinstance(rule.by, str) and (found := check_fields(node, [rule.by], "bucket")) not in (None, [rule.by]):
            raise FieldError(f"bucket needs one field, and {rule.by!r} stands for {found}")
        self._node, self.rule, self.run = node, rule, node.facts().run

    @functools.cached_property
    def members(self) -> Members:
        rule, what = self.rule, self.rule.name + " with edges" * bool(self.rule.edges)
        if not self._node.length():
            raise ValueError(f"{rule.name} has an empty source, so it has no buckets")
        stored = Pass(self._node, what, self._measure, rule.version, rule.code).result().each()
        good = stored != _BAD
        keys, found = self._at_edges(stored, good) if rule.edges else np.unique(stored[good], return_inverse=True)
        if len(keys) > MOST_BUCKETS:
            raise ValueError(
                f"{rule.name} makes {len(keys):,} buckets, and the limit is {MOST_BUCKETS:,}. Each is a shape to "
                "compile, so pass a few edges=, or a function that rounds the value"
            )
        bucket = np.full(len(stored), np.bincount(found).argmax(), np.int16)
        bucket[good] = found
        if self.run > 1 and (bucket.reshape(-1, self.run) != bucket[:: self.run, None]).any():
            self._node.facts().refuse_to_break_runs(rule.name, "Bucket by a value that the rows of a run share")
        bucket, numbers = bucket[:: self.run], tuple(map(int, keys))
        runs, bounds = np.argsort(bucket, kind="stable"), bounds_of(np.bincount(bucket))
        return Members(numbers, runs, bounds, np.flatnonzero(~good), digest(*numbers, bucket.astype("<i2").tobytes()))

    def _measure(self, scope: Scope, rows: Rows) -> NDArray[np.uint64]:
        stored = np.full(len(rows), _BAD, np.uint64)
        for own, found in isolate_bad_rows(lambda own: self.rule.stored(scope, rows.pick(own)), len(rows)):
            if not isinstance(found, Exception):
                stored[own] = found
        if (stored == _BAD).all():  # If the first records are all bad too, the fault is not theirs.
            first_good_row({scope: self._node}, lambda rows: self.rule.stored(scope, rows[0]))
        return stored

    def _at_edges(self, stored: NDArray[np.uint64], good: NDArray[np.bool_]) -> tuple[list[int], Indices]:
        edges, values = self.rule.edges or (), stored[good].view(np.float64)
        # As a float32, 4.1 may lie just past the edge 4.1.
        found = np.searchsorted([it if isinstance(it, int) else max(it, float(np.float32(it))) for it in edges], values)
        if (counts := np.bincount(found, minlength=len(edges) + 1))[-1]:
            with Runtime(1) as runtime:
                largest = locate_records(self._node, Scope(runtime), np.flatnonzero(good)[[values.argmax()]])
                raise ValueError(
                    f"{self.rule.name}: {counts[-1]:,} records pass the last edge, {edges[-1]}. The largest value is "
                    f"{values.max():g}, in {origin_of(largest, 0)}. Add an edge for them, or .filter them out"
                )
        return [bucket_key(edges[at]) for at in np.flatnonzero(counts)], ((counts > 0).cumsum() - 1)[found]

    @functools.cached_property
    def values(self) -> dict[int, Hashable]:
        keys, runs, bounds, bad, _ = self.members
        if self.rule.edges:
            return {key: edge for edge in self.rule.edges if (key := bucket_key(edge)) in keys}
        own = (runs[start:stop] * self.run for start, stop in itertools.pairwise(bounds))
        firsts = np.array([np.setdiff1d(rows[: len(bad) + 1], bad)[0] for rows in own])
        with Runtime(1) as runtime:
            found = self.rule.values(Scope(runtime), locate_records(self._node, Scope(runtime), firsts))
        return {key: _hashable(plain_value(value)) for key, value in zip(keys, found, strict=True)}


def _hashable(value: Any) -> Hashable:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


class Unmeasured(Rows):
    """Rows of which some had no value. Reading those raises what the pass met, for `on_error` to deal with."""

    def __init__(self, inner: Rows, bad: NDArray[np.bool_], rule: Rule, scope: Scope) -> None:
        self._inner, self._bad, self._rule, self._scope = inner, bad, rule, scope

    def __len__(self) -> int:
        return len(self._inner)

    def pick(self, rows: Indices | slice) -> Rows:
        return Unmeasured(self._inner.pick(rows), self._bad[rows], self._rule, self._scope)

    def read(self, wanted: Wanted) -> Columns:
        if not (bad := np.flatnonzero(self._bad)).size:
            return self._inner.read(wanted)
        self._rule.values(self._scope, first := self._inner.pick(bad[:1]))
        raise record_error(
            origin_of(first, 0), f"{self._rule.name} failed on it in its stored pass. For a new pass, change version="
        )

    def origins(self) -> list[Origins]:
        return self._inner.origins()
