"""`explode`: a row for each element of a record's sequences."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_loader._base.columns import (
    MISSING,
    Column,
    Columns,
    Indices,
    Kind,
    Wanted,
    flat_columns,
    is_numeric,
    kind_of,
    named,
    pick,
)
from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import under_any
from jax_loader._nodes.leaves.leaf import with_readers
from jax_loader._nodes.passes import Pass, Version
from jax_loader._nodes.select import check_fields
from jax_loader._plan.facts import Facts
from jax_loader._plan.graph import inputs, node_name, varies, walk
from jax_loader._plan.indexed import Indexed, fixed_length, locate_records
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Origins, Rows
from jax_loader._plan.scope import Scope
from jax_loader._plan.user_code import origin_of, record_error
from jax_loader._state.cursor import digest
from jax_loader._storage.arrays import bounds_of
from jax_loader._storage.store import Data

_BYTES_FOR_A_PYTHON_STEP = 4096
_PARENT_TAKEN = "explode makes the field 'parent', which the records already have. Rename theirs first"


class Frames:
    """Byte strings that lie in `record`, each from one number of `spans` to the other. None is touched until taken."""

    __slots__ = ("_record", "_spans")

    def __init__(self, record: Data, spans: Indices) -> None:
        self._record, self._spans = record, spans

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, at: int) -> memoryview:
        start, stop = self._spans[at].tolist()
        return memoryview(self._record)[start:stop]


class Explode(Indexed):
    kind = "explode"
    upstream: Node

    def __init__(self, upstream: Node, names: tuple[str, ...], version: Version) -> None:
        if not names:
            raise ValueError("explode needs at least one field")
        self._known = check_fields(upstream, names, "explode")
        if "parent" in (upstream.fields() or ()):
            raise FieldError(_PARENT_TAKEN)
        if not upstream.indexed or varies(upstream):
            fixed_length(upstream, "explode")
        upstream.facts().refuse_to_break_runs("explode", "Explode first")
        self.names, self._version = tuple(sorted(set(names))), version
        self.upstream = _with_frames(upstream, self.names)

    def signature(self) -> str:
        return f"{self.label()[:-1]}, {self.length()} rows, digest {digest(self.bounds):08x})"

    def label(self) -> str:
        return f"explode({', '.join(self.names)})"

    def fields(self) -> Mapping[str, Kind] | None:
        known = self.upstream.fields()
        if known is None or self._known is None or any(known[name] == "object" for name in self._known):
            return None
        return {**known, "parent": "number"}

    def facts(self) -> Facts:
        facts = self.upstream.facts().at_rows(lambda offsets: self.bounds.searchsorted(offsets, "right") - 1)
        return facts.but(
            overlap=facts.overlap or "explode",
            repeats=True,
            starts=lambda: np.unique(self.bounds[self.bounds < self.length()]),
            cheap_rereads=True,
        )

    @functools.cached_property
    def bounds(self) -> Indices:
        """Record `i` gives the rows from `bounds[i]` to `bounds[i + 1]`."""
        return bounds_of(Pass(self.upstream, self.label(), self._counts, self._version).result().each())

    def _counts(self, scope: Scope, records: Rows) -> Indices:
        if self._known and (stored := records.lengths(self._known[0])) is not None:
            return stored
        columns = flat_columns(records.read(self.names))
        for name in self.names:
            if all(value is MISSING for field in under_any(columns, [name]) for value in columns[field]):
                raise record_error(origin_of(records, 0), f"it lacks the field {name!r}, which explode needs")
        name, column = next(iter(columns.items()))
        return np.array([_length(records, row, name, value) for row, value in enumerate(column)], np.int64)

    def length(self) -> int:
        return int(self.bounds[-1])

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        parents = self.bounds.searchsorted(offsets, "right") - 1
        return _Elements(self, scope, epochs, parents, offsets - self.bounds[parents])


def _with_frames(upstream: Node, names: tuple[str, ...]) -> Node:
    """Only where no step between the reader and `explode` would see them."""
    blind = all(step.traits.selects or not inputs(step) for step in walk(upstream))
    return with_readers(upstream, lambda reader: reader._with_frames(names)) if blind else upstream


def _length(records: Rows, row: int, name: str, value: Any) -> int:
    if isinstance(value, list | tuple | Frames) or (kind_of(value) != "bytes" and np.ndim(value) > 0):
        return len(value)
    found = "missing" if value is MISSING else "null" if value is None else f"a single {type(value).__name__}"
    raise record_error(origin_of(records, row), f"explode needs a list or an array in {name!r}, which is {found}")


@dataclass
class _Elements(Rows):
    node: Explode
    scope: Scope
    epochs: Indices
    parents: Indices
    within: Indices

    def __len__(self) -> int:
        return len(self.parents)

    def pick(self, rows: Indices | slice) -> Rows:
        return _Elements(self.node, self.scope, self.epochs[rows], self.parents[rows], self.within[rows])

    def origins(self) -> list[Origins]:
        return self.node.upstream.locate(self.scope, self.epochs, self.parents).origins()

    def read(self, wanted: Wanted) -> Columns:
        theirs = wanted and tuple(name for name in wanted if name != "parent")
        columns = {} if theirs == () else self._elements(theirs)
        if "parent" in columns:
            raise FieldError(_PARENT_TAKEN)
        return named(columns | {"parent": self.parents.copy()}, wanted, len(self))

    def _elements(self, wanted: Wanted) -> Columns:
        parents, parent_of = np.unique(self.parents, return_inverse=True)
        records = locate_records(self.node.upstream, self.scope, parents)  # They are the same in every epoch.
        columns = flat_columns(records.read(wanted))
        with self.scope.runtime.meter.timing(self.scope.path + node_name(self.node), len(self)):
            exploded, bounds = under_any(columns, self.node.names), self.node.bounds
            counts = (bounds[parents + 1] - bounds[parents]).tolist()
            for name in exploded:
                for row, (value, count) in enumerate(zip(columns[name], counts, strict=True)):
                    if (found := _length(records, row, name, value)) != count:
                        reason = f"its {name!r} has {found:,} elements, and explode counted {count:,}"
                        raise record_error(origin_of(records, row), f"{reason}. Exploded fields need equal lengths")
            return {
                name: self._taken(column, parent_of) if name in exploded else pick(column, parent_of)
                for name, column in columns.items()
            }

    def _taken(self, column: Column, parent_of: Indices) -> Column:
        if not isinstance(column, list):
            return column[parent_of, self.within]
        forms = {(it.dtype, it.shape[1:]) if type(it) is np.ndarray else None for it in column}
        # Joining whole records costs less than a Python step for each row, unless they are long.
        regular = len(forms) == 1 and None not in forms and is_numeric(column[0].dtype)
        if regular and sum(it.nbytes for it in column) < _BYTES_FOR_A_PYTHON_STEP * len(self):
            return np.concatenate(column)[bounds_of(map(len, column))[parent_of] + self.within]
        return [column[parent][at] for parent, at in zip(parent_of.tolist(), self.within.tolist(), strict=True)]
