"""The lengths that are known without reading: stored by a pass, published, or remembered from an earlier epoch."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.threads import Lock
from jax_loader._nodes.pack.exchange import hosts
from jax_loader._nodes.pack.lengths import UNKNOWN, indexed_lengths, lengths_pass
from jax_loader._nodes.pack.published import published_lengths
from jax_loader._nodes.pack.settings import Packing
from jax_loader._nodes.passes import Pass, Runs
from jax_loader._plan.graph import inputs, is_random, varies, with_upstream
from jax_loader._plan.indexed import Indexed, locate_records
from jax_loader._plan.node import Node
from jax_loader._plan.rows import BufferedRows, Rows
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._plan.stage import Stage, with_stages
from jax_loader._state.cursor import Cursor

_REMEMBERED = 1 << 24  # Documents of one source, at 4 bytes each. A larger one seldom has a second epoch.
Lookup = Callable[[Indices], Any]  # From records' numbers to a row of lengths for each.


def stored_lengths(lengths: Pass, packing: Packing) -> Runs | None:
    """`version` asks one process for the pass. Several hosts never wait for one: they measure as they go."""
    return lengths.result() if packing.version is not None and hosts()[1] == 1 else lengths.stored()


class Known(NamedTuple):
    """Some documents' lengths, which may be `UNKNOWN`."""

    lengths: Indices
    places: list[tuple[_Table, Indices, Indices]]  # Each table, which documents it has, and their records in it.

    def remember(self, lengths: Indices) -> None:
        for table, rows, records in self.places:
            table.remember(records, lengths[rows])


class KnownLengths:
    """Of the rows of `node`. Each source is looked up at first use, unless the `runs` of the whole are given."""

    def __init__(self, packing: Packing, node: Node, runs: Runs | None = None) -> None:
        self._packing, self.node, self._runs, self._lock = packing, node, runs, Lock()
        self._tables: list[_Table] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return KnownLengths, (self._packing, self.node, self._runs)

    def at(self, scope: Scope, inner: Cursor, numbers: Indices) -> Known:
        """For these rows from the cursor on."""
        known = Known(np.full((len(numbers), len(self._packing.widths)), UNKNOWN), [])
        with self._lock:
            if (numbered := self._numbered) is None:
                return known
        span = numbered.take(scope, inner, int(numbers[-1]) + 1)[0]
        tables, records = span.at(numbers.copy(), 0).read(None)["place"].T  # Read-only numbers would be located ahead.
        for number in np.unique(tables).tolist():
            table, rows = self._tables[number], np.flatnonzero(tables == number)
            known.lengths[rows] = table.at(records[rows])
            known.places.append((table, rows, records[rows]))
        return known

    @functools.cached_property
    def _numbered(self) -> Node | None:
        """A graph with the same order and cursors, whose rows are places in the tables."""
        graph = None if is_random(self.node) else self._in_tables(self.node, (), is_fixed=False)
        return graph if any(table.is_useful for table in self._tables) else None

    def _in_tables(self, node: Node, stages: tuple[Stage, ...], *, is_fixed: bool) -> Node | None:
        """`stages` follow the node, first to last. It `is_fixed` if a later step has one order in every epoch."""
        packing, was_fixed, is_fixed = self._packing, is_fixed, node.indexed and not varies(node)
        staged = with_stages(node, stages)
        if (
            is_fixed
            and not was_fixed
            and (runs := self._runs or stored_lengths(lengths_pass(packing, staged), packing))
        ):
            return self._table(node, runs.at, is_whole=True)
        if isinstance(node, Stage):
            return self._in_tables(node.upstream, (node, *stages), is_fixed=is_fixed)
        if node.traits.selects and (given := inputs(node)):
            inners = [inner for it in given if (inner := self._in_tables(it, stages, is_fixed=is_fixed))]
            if len(inners) < len(given):
                return None
            if node.upstream:
                return with_upstream(node, inners[0])
            (node := copy.copy(node)).children = dict(zip(node.children, inners, strict=True))
            return node
        if not is_fixed:
            return None
        in_format = functools.partial(_in_format, packing, staged)
        if node.length() and in_format(np.arange(1)) is not None:
            return self._table(node, in_format, is_whole=True)
        return self._table(node, published_lengths(packing, node, stages), is_whole=False)

    def _table(self, node: Node, lookup: Lookup | None, *, is_whole: bool) -> Node:
        # One host reads every document anyway, so it gains nothing by remembering.
        size, remembers = node.length() or 0, not is_whole and hosts()[1] > 1
        memory = np.zeros((size, len(self._packing.widths)), np.int32) if remembers and size <= _REMEMBERED else None
        self._tables.append(_Table(lookup, memory))
        return _Places(len(self._tables) - 1, size)


def _in_format(packing: Packing, node: Node, records: Indices) -> Indices | None:
    with Runtime(1) as runtime:
        return indexed_lengths(packing, node, locate_records(node, Scope(runtime), records))


class _Table:
    """One source's lengths. `memory` holds them less `UNKNOWN`, so that pages of zeros need never be touched."""

    def __init__(self, lookup: Lookup | None, memory: np.ndarray | None) -> None:
        self._lookup, self._memory = lookup, memory
        self.is_useful = lookup is not None or memory is not None

    def at(self, records: Indices) -> Any:
        found = None if self._lookup is None else self._lookup(records)
        found = UNKNOWN if found is None else found
        return found if self._memory is None else np.where(found == UNKNOWN, self._memory[records] + UNKNOWN, found)

    def remember(self, records: Indices, lengths: Indices) -> None:
        if self._memory is not None:
            self._memory[records] = lengths - UNKNOWN


class _Places(Indexed):
    kind = "lengths"

    def __init__(self, table: int, size: int) -> None:
        self._table, self._size = table, size

    def length(self) -> int:
        return self._size

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        places = np.stack([np.full(len(offsets), self._table), offsets], 1)
        return BufferedRows({"place": places}, np.arange(len(offsets)), lambda _: [])
