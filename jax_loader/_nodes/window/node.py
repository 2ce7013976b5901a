"""Windows at fixed offsets from each row."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jax_loader._base.checks import one_of, whole_number
from jax_loader._base.columns import (
    Column,
    Columns,
    Indices,
    Kind,
    Wanted,
    flat_columns,
    interleave,
    is_present,
    kind_of,
    named,
    pick,
    to_columns,
)
from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import are_related, flatten, setting_for, under_any, unflatten
from jax_loader._nodes.keys import keys_of
from jax_loader._nodes.passes import Version
from jax_loader._nodes.select import check_fields
from jax_loader._nodes.split.record_keys import numbered_keys
from jax_loader._plan.facts import Facts, NoUnits, RecordKeys, Traits, UnitKeys
from jax_loader._plan.graph import is_random, node_name, varies
from jax_loader._plan.indexed import Indexed, fixed_length
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Origins, Rows
from jax_loader._plan.scope import Scope, TraceScope
from jax_loader._state.cursor import digest
from jax_loader._storage.arrays import bounds_of, groups

_EVERY_FIELD = ""
_LONGEST = 2**24


class Window(Indexed):
    """A run is a stretch of records that no window may leave. Nothing is held for each window, only for each run."""

    kind = "window"
    traits = Traits(traceable=True)
    upstream: Node
    looks_ahead = False  # Each row needs a later one, whatever its offsets are.

    def __init__(
        self,
        upstream: Node,
        given: Mapping[str, Any],
        stride: int,
        by: str | None,
        edge: str,
        cross_boundaries: bool,
        version: Version,
    ) -> None:
        check_fields(upstream, [] if by is None else [by], "window")
        if not upstream.indexed or varies(upstream):
            fixed_length(upstream, "window")
        if isinstance(disorder := upstream.facts().starts, str) and not cross_boundaries:
            raise ValueError(
                f"window needs neighbouring records, and after {disorder} they no longer follow each other. Make the "
                "windows first, split whole sequences with by=, or divide a series by time with slices such as "
                "source[:n]. To join the rows as they are, pass cross_boundaries=True"
            )
        self.upstream, self._by, self._version, self._crosses = upstream, by, version, cross_boundaries
        self.offsets = _shared({name: _checked(name, given[name]) for name in sorted(given)})
        self._stride = whole_number("stride", stride, 1)
        self.repeats_edge = one_of("edge", edge, ("drop", "repeat")) == "repeat"
        reach = np.concatenate([[0, int(self.looks_ahead)], *self.offsets.values()], None) * (not self.repeats_edge)
        self._behind, self._ahead = -int(reach.min()), int(reach.max())
        plain = check_fields(upstream, given.keys() - {_EVERY_FIELD}, "window") is not None
        known = upstream.fields() if plain else None
        self._fields: Mapping[str, Kind] | None = known and {**known, **dict.fromkeys(self.marks(known), "number")}
        self._grouped: dict[tuple[str, ...], Any] = {}
        self.rereads = upstream.facts().cheap_rereads

    def label(self) -> str:
        sizes = ", ".join(f"{name}{'=' * bool(name)}{_shape(own)}" for name, own in self.offsets.items())
        edge = ", edge=repeat" * self.repeats_edge
        return f"window({sizes}, stride={self._stride}{f', by={self._by}' if self._by else ''}{edge})"

    def signature(self) -> str:
        return f"{self.label()[:-1]}, digest {digest(*self.offsets.values(), self._runs[0]):08x})"

    def fields(self) -> Mapping[str, Kind] | None:
        return self._fields

    def facts(self) -> Facts:
        facts = self.upstream.facts()
        return facts.but(
            units=facts.units and self._units,
            overlap="window",
            repeats=True,
            starts=lambda: np.unique(self._runs[1][self._runs[1] < self.length()]),
            run=1,
        )

    def _units(self, offsets: Indices, record_keys: RecordKeys) -> UnitKeys:
        """A window belongs to its sequence, unless its records have a unit of their own or no other window has them."""
        facts, (own, first, _), bounds = self.upstream.facts(), self.anchors(offsets), self._runs[0]
        assert facts.units
        if facts.overlap:
            keys = facts.units(np.arange(bounds[-1]), record_keys)
            if (keys == keys[bounds[:-1]].repeat(np.diff(bounds))).all():
                return keys[first]
            if not _each_in_one_run(facts.units(np.arange(bounds[-1]), numbered_keys()), bounds):
                raise NoUnits
        elif not self.looks_ahead and self._stride > np.ptp(self._reach()):
            return facts.units(own, record_keys)
        if self._by is not None:
            return keys_of(self.upstream, self._by, "window", self._version).at(first)
        return facts.units(first, record_keys)

    def _reach(self) -> Indices:
        return np.concatenate([*self.offsets.values(), [0] * (_EVERY_FIELD not in self.offsets)], None)

    def rows_read(self) -> int:
        """The most rows of its input that one of its own needs."""
        return 1 + sum(own.size for own in self.offsets.values())

    @property
    def changed_default(self) -> str | None:
        if np.array_equal(self._runs[0], self._bounds_by_field()):
            return None
        return "Pass cross_boundaries=True to window, which then runs over the ends of episodes and over gaps"

    def left_out(self) -> int:
        return int(-(np.diff(self._runs[0]) // -self._stride).sum()) - self.length()

    def _bounds_by_field(self) -> Indices:
        if self._by is None:
            return np.array([0, fixed_length(self.upstream, "window")])
        return np.array(keys_of(self.upstream, self._by, "window", self._version).bounds)

    def offsets_of(self, name: str) -> Indices | None:
        return setting_for(self.offsets, name, None)

    def marks(self, names: Iterable[str]) -> dict[str, str]:
        """The `<field>_valid` that it adds to records with these fields, and the field that each is about."""
        if not self.repeats_edge:
            return {}
        names = list(names)
        marks = {f"{name}_valid": name for name in names if self.offsets_of(name) is not None}
        if taken := [name for name in names if name in marks]:
            raise FieldError(f"window makes the field {taken[0]!r}, which the records already have. Rename theirs")
        return marks

    @functools.cached_property
    def _runs(self) -> tuple[Indices, Indices]:
        """Where each run starts among the records, and among the windows."""
        records = self._bounds_by_field()
        if not self._crosses and callable(starts := self.upstream.facts().starts):
            records = np.union1d(records, starts())
        span, lengths = self._behind + self._ahead, np.diff(records)
        if not (windows := bounds_of(-(np.minimum(span - lengths, 0) // self._stride)))[-1]:
            raise ValueError(
                f"{self.label()} spans {span + 1:,} records, and the longest run has {lengths.max(initial=0):,}. "
                'Use a shorter window, or edge="repeat". A run ends with its episode, file or source, and at a gap, '
                "unless you pass cross_boundaries=True"
            )
        return records, windows

    def length(self) -> int:
        return int(self._runs[1][-1])

    def anchors(self, offsets: Any) -> tuple[Any, Any, Any]:
        """Each window's own record, and the first and last of its run. Takes NumPy or JAX arrays."""
        records, windows = map(jax.numpy.asarray, self._runs) if isinstance(offsets, jax.Array) else self._runs
        run = windows.searchsorted(offsets, side="right") - 1
        return records[run] + self._behind + (offsets - windows[run]) * self._stride, records[run], records[run + 1] - 1

    def neighbours(self, anchors: tuple[Any, Any, Any], offsets: Indices | None) -> tuple[Any, Any]:
        """The records that a field with these offsets comes from, and which of them are not repeated edges."""
        if offsets is None:
            return anchors[0], None
        own, first, last = (array.reshape(-1, *[1] * offsets.ndim) for array in anchors)
        asked = own + offsets
        if not self.repeats_edge:
            return asked, None
        found = asked.clip(first, last)
        return found, found == asked

    def gathered(self, anchors: Any, names: Iterable[str], read: Callable[[Any, Wanted], Columns]) -> Columns:
        """These fields, with a `read` for each set of offsets."""
        columns = {}
        for offsets, own, marks in self._by_offsets(tuple(names)):
            records, valid = self.neighbours(anchors, offsets)
            for name, column in read(records.reshape(-1), own).items():
                columns[name] = functools.reduce(_folded, () if offsets is None else offsets.shape[::-1], column)
            for mark in marks:
                columns[mark] = valid.copy()
        return columns

    def _by_offsets(self, names: tuple[str, ...]) -> list[tuple[Indices | None, tuple[str, ...], dict[str, str]]]:
        """Each set of offsets, with its fields and their marks."""
        if (found := self._grouped.get(names)) is None:
            sharing: dict[int, list[str]] = {}
            for name in names:
                sharing.setdefault(id(self.offsets_of(name)), []).append(name)
            found = [(self.offsets_of(own[0]), tuple(own), self.marks(own)) for own in sharing.values()]
            self._grouped[names] = found
        return found

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        return _Windows(self, scope, epochs, self.anchors(offsets))

    def sources(self, wanted: Wanted) -> tuple[str, ...] | None:
        """The upstream's fields that are needed for these."""
        if (known := self._fields and self.upstream.fields()) is None:
            return None
        if not wanted:
            return tuple(known)
        marks = self.marks(known)
        asked = [name for name in self._fields or () if any(are_related(name, it) for it in wanted)]
        return tuple(dict.fromkeys(marks.get(name, name) for name in asked))

    def trace(self, scope: TraceScope, offsets: jax.Array, wanted: Wanted) -> Columns:
        read = functools.partial(self.upstream.trace, scope)
        columns = self.gathered(self.anchors(offsets), self.sources(wanted) or read(offsets, None), read)
        return {name: columns[name] for name in under_any(columns, wanted or columns)}


def _each_in_one_run(keys: UnitKeys, bounds: Indices) -> bool:
    _, first, of_row = np.unique(keys, return_index=True, return_inverse=True)
    runs = np.arange(len(bounds) - 1).repeat(np.diff(bounds))
    return bool((runs == runs[first][of_row]).all())


def _checked(name: str, given: Any) -> Indices:
    what = f"window's offsets{f' for {name!r}' * bool(name)}"
    if not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        return np.arange(whole_number(what, given, 1, _LONGEST))
    with contextlib.suppress(ValueError):  # Rows of unequal lengths.
        if (offsets := np.asarray(given)).ndim in (1, 2) and offsets.size and offsets.dtype.kind in "iu":
            return offsets.astype(np.int64)
    raise TypeError(
        f"{what} must be a length, or integers such as [-1, 0] or range(16), or a table of them such as "
        f"[range(-1, 3), range(4)], not {given!r:.60}"
    )


def _shape(offsets: Indices) -> str:
    return "x".join(map(str, offsets.shape))


def _shared(offsets: dict[str, Indices]) -> dict[str, Indices]:
    """Equal offsets as one array, since reads are grouped by its identity."""
    distinct = {(own.shape, own.tobytes()): own for own in offsets.values()}
    return {name: distinct[own.shape, own.tobytes()] for name, own in offsets.items()}


def _folded(column: Column, size: int) -> Column:
    """Each `size` values as one row's."""
    if not isinstance(column, list):
        return column.reshape(len(column) // size, size, *column.shape[1:])
    return [_stacked(column[start : start + size]) for start in range(0, len(column), size)]


def _stacked(values: list[Any]) -> Any:
    if absent := [value for value in values if not is_present(value)]:
        return absent[0]
    if isinstance(values[0], Mapping):
        return unflatten({name: _stacked(column) for name, column in to_columns(list(map(flatten, values))).items()})
    if kind_of(values[0]) == "number":
        with contextlib.suppress(ValueError):  # Their shapes differ.
            return np.array(values)
    return [bytes(value) if type(value) is memoryview else value for value in values]


@dataclass
class _Windows(Rows):
    node: Window
    scope: Scope
    epochs: Indices
    anchors: tuple[Indices, Indices, Indices]

    def __len__(self) -> int:
        return len(self.epochs)

    def pick(self, rows: Indices | slice) -> Rows:
        own, first, last = self.anchors
        return _Windows(self.node, self.scope, self.epochs[rows], (own[rows], first[rows], last[rows]))

    def origins(self) -> list[Origins]:
        return self.node.upstream.locate(self.scope, self.epochs, self.anchors[0]).origins()

    def lengths(self, field: str) -> Indices | None:
        if (offsets := self.node.offsets_of(field)) is not None:
            return np.full(len(self), len(offsets))
        return self.node.upstream.locate(self.scope, self.epochs, self.anchors[0]).lengths(field)

    def read(self, wanted: Wanted) -> Columns:
        node, names = self.node, self.node.sources(wanted)
        with self.scope.runtime.meter.timing(self.scope.path + node_name(node), len(self)):
            if node.rereads and names is not None:
                columns = node.gathered(self.anchors, names, self._read_again)
            else:
                columns = self._read_once(names)
            order = filter(columns.__contains__, node.fields() or columns) if wanted is None else wanted
            return named(columns, tuple(order), len(self))

    def _read_again(self, records: Indices, names: Wanted) -> Columns:
        return self.node.upstream.locate(self.scope, records, records).read(names)  # No epoch changes these.

    def _read_once(self, names: Wanted) -> Columns:
        """Reads each record once, in rising order, with just the fields that some window needs of it."""
        node, total = self.node, self.node.upstream.length() or 1
        # A random_map gives a record other values in another epoch.
        epochs, shifts = np.zeros(1, np.int64), np.zeros_like(self.epochs)
        if is_random(node.upstream):
            epochs, shifts = np.unique(self.epochs, return_inverse=True)
        anchors: Any = tuple(array + shifts * total for array in self.anchors)
        uses = [None, *node.offsets.values()] if names is None else list(map(node.offsets_of, names))
        uses = uses[names is None and _EVERY_FIELD in node.offsets :]
        needs = {id(offsets): node.neighbours(anchors, offsets)[0].reshape(-1) for offsets in uses}
        places = np.unique(np.concatenate([np.arange(0), *needs.values()]))
        needed = np.array([np.isin(places, own) for own in needs.values()])
        parts: list[tuple[Indices, Columns]] = []
        for rows in [np.arange(len(places))] if names is None else _alike(needed):
            used = dict(zip(needs, needed[:, rows[0]].tolist(), strict=True))
            shift, records = np.divmod(places[rows], total)
            asked = names and tuple(name for name in names if used[id(node.offsets_of(name))])
            columns = node.upstream.locate(self.scope, epochs[shift], records).read(asked)
            parts.append((places[rows], flat_columns(columns) if names is None else columns))

        def found(records: Indices, own: Wanted) -> Columns:
            holders = [(held, columns) for held, columns in parts if own and own[0] in columns]
            held = np.sort(np.concatenate([held for held, _ in holders]))
            joined = interleave([(held.searchsorted(at), named(it, own, len(at))) for at, it in holders], len(held))
            return {name: pick(column, held.searchsorted(records)) for name, column in joined.items()}

        if names is None:
            fields = parts[0][1]
            if absent := [name for name in node.offsets if name and not under_any(fields, [name])]:
                raise FieldError(f"window: there is no field {absent[0]!r}. The fields are {list(fields)}")
            names = tuple(fields)
        return node.gathered(anchors, names, found)


def _alike(needed: np.ndarray) -> list[Indices]:
    """The columns of a table of booleans, grouped by their content."""
    labels = np.zeros(needed.shape[-1], np.int64)
    for row in needed:
        labels = np.unique(2 * labels + row, return_inverse=True)[1]
    return [columns for _, columns in groups(labels)]
