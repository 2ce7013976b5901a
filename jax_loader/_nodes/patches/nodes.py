"""One patch of each record at random, or all the patches of a grid."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.checks import whole_number
from jax_loader._base.columns import Columns, Indices, Kind, Wanted
from jax_loader._base.errors import FieldError
from jax_loader._nodes.leaves.leaf import Leaf, with_readers
from jax_loader._nodes.passes import Pass, Runs, Version
from jax_loader._nodes.patches.cutting import START, START_TAKEN, Cutter
from jax_loader._nodes.select import check_fields
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.graph import inputs, node_name, walk, with_leaves
from jax_loader._plan.indexed import Indexed, fixed_length, locate_records
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Origins, Rows
from jax_loader._plan.scope import Scope
from jax_loader._plan.stage import Stage, Staged
from jax_loader._plan.user_code import origin_of, record_error
from jax_loader._state.cursor import digest
from jax_loader._state.keys import fold, host_key, split_words
from jax_loader._storage.arrays import bounds_of, locate

_RECORDS_AT_ONCE = 8


def patches(upstream: Node, shape: Any, stride: Any, fields: Any, version: Version) -> Node:
    names = None if fields is None else (fields,) if isinstance(fields, str) else tuple(fields)
    if names == ():
        raise ValueError("patches needs at least one name in fields=")
    check_fields(upstream, names or (), "patches")
    if START in (upstream.fields() or ()):
        raise FieldError(START_TAKEN)
    cutter = Cutter(_sizes("shape", shape, 1), names)
    if stride is None:
        return RandomPatch(_with_lazy_rows(upstream), cutter)
    if len(strides := _sizes("stride", stride, len(cutter.shape))) != len(cutter.shape):
        raise ValueError(f"stride must be one number, or one for each axis of the shape {cutter.shape}, not {stride!r}")
    return PatchGrid(_with_lazy_rows(upstream.as_index() or upstream), cutter, strides, version)


def _sizes(name: str, value: Any, axes: int) -> tuple[int, ...]:
    sizes = tuple(whole_number(name, it, 1) for it in (value if isinstance(value, Iterable) else [value] * axes))
    if not sizes:
        raise ValueError(f"{name} needs a size for at least one axis, as in (32, 32, 32)")
    return sizes


def _with_lazy_rows(upstream: Node) -> Node:
    """Only where no step between the reader and `patches` would look at them."""
    blind = all(step.traits.selects or step.traits.passes_columns or not inputs(step) for step in walk(upstream))
    return (
        with_leaves(with_readers(upstream, lambda reader: reader._with_lazy_rows()), _unshared) if blind else upstream
    )


def _unshared(leaf: Any) -> Node:
    """Leaves with the same `data` share what they read in a step, and another branch must not get unread rows."""
    if not isinstance(leaf, Leaf) or leaf.reader is leaf.data or leaf.traits.traceable:
        return leaf
    (leaf := copy.copy(leaf)).data = copy.copy(leaf.data)
    return leaf


class RandomPatch(Stage):
    kind = "patches"
    traits = Traits(randomises=True)

    def __init__(self, upstream: Node, cutter: Cutter) -> None:
        super().__init__(upstream)
        self._cutter = cutter

    def signature(self) -> str:
        return f"patches({self._cutter.arguments()})"

    def fields(self) -> Mapping[str, Kind] | None:
        return self._cutter.kinds(self.upstream)

    def facts(self) -> Facts:
        return super().facts().but(starts="patches")  # Neighbours show different places.

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        arrays = self._cutter.read(rows.inner, wanted)
        with rows.scope.runtime.meter.timing(rows.node_id, len(rows)):
            key = fold(host_key(rows.scope.seed, rows.node_id), split_words(rows.epochs[:, None]))
            key = fold(key, split_words(rows.offsets[:, None]))
            high, low = fold(key, split_words(np.arange(len(self._cutter.shape))))
            starts = ((high >> 2).astype(np.int64) << 32 | low) % (arrays.extents - self._cutter.shape + 1)
            return arrays.cut(rows.scope, np.arange(len(rows)), starts, wanted)


class _Grid(NamedTuple):
    """Records in run `i` of `extents` have `counts[i]` patches along each axis. Its rows start at `bounds[i]`."""

    extents: Runs
    counts: Indices
    bounds: Indices


class PatchGrid(Indexed):
    """The last patch along an axis is moved back to end with the array."""

    kind = "patches"
    upstream: Node

    def __init__(self, upstream: Node, cutter: Cutter, stride: tuple[int, ...], version: Version) -> None:
        fixed_length(upstream, "patches with a stride")
        upstream.facts().refuse_to_break_runs("patches with a stride", "Cut the patches first")
        self.upstream, self.cutter, self._stride, self._version = upstream, cutter, stride, version

    def label(self) -> str:
        return f"patches({self.cutter.arguments()}, stride={self._stride})"

    def signature(self) -> str:
        extents = self._grid.extents
        return f"{self.label()[:-1]}, digest {digest(np.array(extents.bounds), np.array(extents.values)):08x})"

    def fields(self) -> Mapping[str, Kind] | None:
        return self.cutter.kinds(self.upstream)

    def facts(self) -> Facts:
        facts = self.upstream.facts().at_rows(lambda offsets: self._places(offsets)[0])
        return facts.but(overlap=facts.overlap or "patches", repeats=True, starts="patches", chunk_rows=None)

    def length(self) -> int:
        return int(self._grid.bounds[-1])

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        return _Patches(self, scope, epochs, *self._places(offsets))

    @functools.cached_property
    def _grid(self) -> _Grid:
        found = Pass(self.upstream, f"patches({self.cutter.arguments()})", self._extents, self._version).result()
        extents = found._replace(values=found.values.reshape(-1, len(self._stride)))
        counts = -((self.cutter.shape - extents.values) // self._stride) + 1
        return _Grid(extents, counts, bounds_of(counts.prod(1) * np.diff(extents.bounds)))

    def _extents(self, scope: Scope, records: Rows) -> Indices:
        """A few records at a time, since they may be large and have to be read whole."""
        parts = (records.pick(slice(at, at + _RECORDS_AT_ONCE)) for at in range(0, len(records), _RECORDS_AT_ONCE))
        return np.concatenate([self.cutter.read(part, (START,)).extents for part in parts])

    def _places(self, offsets: Indices) -> tuple[Indices, Indices, Indices]:
        """Each row's record, that record's extent, and where the patch starts."""
        grid = self._grid
        runs = locate(grid.bounds, offsets)
        counts, extents = grid.counts[runs], grid.extents.values[runs]
        records, within = np.divmod(offsets - grid.bounds[runs], counts.prod(1))
        cells = np.empty_like(counts)
        for axis in reversed(range(counts.shape[1])):
            within, cells[:, axis] = np.divmod(within, counts[:, axis])
        return (
            grid.extents.bounds[runs] + records,
            extents,
            np.minimum(cells * self._stride, extents - self.cutter.shape),
        )


@dataclass
class _Patches(Rows):
    node: PatchGrid
    scope: Scope
    epochs: Indices
    records: Indices
    extents: Indices
    starts: Indices

    def __len__(self) -> int:
        return len(self.records)

    def pick(self, rows: Indices | slice) -> Rows:
        return _Patches(
            self.node, self.scope, self.epochs[rows], self.records[rows], self.extents[rows], self.starts[rows]
        )

    def origins(self) -> list[Origins]:
        return self.node.upstream.locate(self.scope, self.epochs, self.records).origins()

    def read(self, wanted: Wanted) -> Columns:
        records, rows = np.unique(self.records, return_inverse=True)
        arrays = self.node.cutter.read(locate_records(self.node.upstream, self.scope, records), wanted)
        for row in np.flatnonzero((arrays.extents[rows] != self.extents).any(1)).tolist():
            reason = f"its arrays were {self.extents[row].tolist()} in size when patches were counted, and differ now"
            raise record_error(origin_of(self, row), f"{reason}. Pass another version= to count them again")
        with self.scope.runtime.meter.timing(self.scope.path + node_name(self.node), len(self)):
            return arrays.cut(self.scope, rows, self.starts.copy(), wanted)
