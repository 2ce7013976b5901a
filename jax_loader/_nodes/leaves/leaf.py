"""The node at the start of an indexed chain, which fetches records from a `Reader`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from jax_loader._base.columns import Columns, Indices, Kind, Record, Wanted, interleave, named, to_columns
from jax_loader._base.errors import BadRecord, Origin, RecordError, isolate_bad_rows
from jax_loader._base.nesting import are_related
from jax_loader._base.retry import retrying
from jax_loader._fingerprint.data import Classes
from jax_loader._nodes.leaves.reader import Reader
from jax_loader._plan.facts import Facts, FieldFacts, RecordKeys, Traits, UnitKeys, mixed_keys
from jax_loader._plan.graph import steps, walk, with_leaves
from jax_loader._plan.growth import Extent
from jax_loader._plan.indexed import Indexed
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Origins, Rows
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Identity, digest

# By the id of each reader that a graph uses twice: the records read so far in this step.
_seen: ContextVar[dict[int, dict[int, Record]] | None] = ContextVar("seen", default=None)


class Leaf(Indexed):
    def __init__(self, reader: Reader, **traits: bool) -> None:
        self.reader, self.kind = reader, reader.kind
        self.traits = Traits(
            passes_columns=True,
            keeps_records=reader._keeps_downloads(),
            **traits,  # type: ignore[arg-type]
        )
        self.data = reader  # Stays the same object under `with_readers`.

    @property
    def changed_default(self) -> str | None:
        return self.reader._changed_default

    @property
    def user_code(self) -> tuple[Any, ...]:  # type: ignore[override]
        return Classes(self.reader._classes_by_field()), *self.reader._depends_on()

    def facts(self) -> Facts:
        reader, traits = self.reader, self.reader._traits
        return Facts(
            units=None if traits.overlaps else self._units,
            overlap=self.kind if traits.overlaps or traits.episodes else "",
            starts=self._starts,
            classes=None if reader.classes is None else tuple(reader.classes),
            fields={name: FieldFacts(tuple(names)) for name, names in reader._classes_by_field().items()},
            chunk_rows=traits.chunk_rows,
            blocks=reader._blocks,
            reads_ahead=reader._reads_ahead(),
            cheap_rereads=traits.cheap_rereads,
        )

    def _starts(self) -> Indices:
        found = self.reader._sequence_starts()
        return np.zeros(1, np.int64) if found is None else np.union1d(0, found[found < self.length()])

    def _units(self, offsets: Indices, record_keys: RecordKeys) -> UnitKeys:
        if not self.reader._traits.episodes:
            return record_keys(self, offsets)
        starts = self._starts()
        episodes = np.add.reduceat(mixed_keys(record_keys(self, np.arange(self.length()))), starts)
        return episodes[starts.searchsorted(offsets, "right") - 1]

    def left_out(self) -> int:
        return self.reader._traits.left_out

    def before_growth(self, extent: Extent) -> Node | None:
        count, leaf = extent.records, self.as_opened()
        if not 0 < count <= self.length():
            return None
        if count < self.length():
            if (reader := leaf.reader._first_records(count)) is None:
                return None
            leaf.reader = reader
        return leaf

    def as_opened(self) -> Leaf:
        """With the reader that the user made, which gives plain values and reads no more than it is asked for."""
        leaf = copy.copy(self)
        leaf.reader = self.data
        return leaf

    def length(self) -> int:
        return len(self.reader)

    def fields(self) -> Mapping[str, Kind] | None:
        return self.reader.fields()

    def identity(self) -> Identity:
        if isinstance(found := self.reader.identity(), Identity):
            return found
        return Identity(self.length(), sizes=digest(str(found)) if found != "" else 0)

    def label(self) -> str:
        return f"{self.kind}({f'{self.reader.location!r}, ' if self.reader.location else ''}{self.length():,} records)"

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        return _Located(self, scope, offsets)

    def origin(self, scope: Scope, index: int) -> Origin:
        return Origin(scope.path[:-1] or self.reader.location or self.kind, index, self.reader.key(index))

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        return self.reader.read(indices, wanted)

    def fetch(self, scope: Scope, indices: Indices, wanted: Wanted) -> Columns:
        def attempt(rows: slice) -> Columns:
            return retrying(lambda: self.read(indices[rows], wanted), f"Reading {self.reader.location or self.kind}")

        parts = []
        for rows, result in isolate_bad_rows(attempt, len(indices), (BadRecord,)):
            if isinstance(result, Exception):
                origin = self.origin(scope, int(indices[rows.start]))
                raise RecordError(origin, str(result)) from (result.__cause__ or result)
            parts.append((rows, result))
        return interleave(parts, len(indices))


def leaves_of(node: Node) -> list[Leaf]:
    return [step for step in walk(node) if isinstance(step, Leaf)]


def dataset_of(leaf: Leaf) -> Hashable:
    """Equal for leaves that read the same records, also where the same files were opened twice."""
    return (leaf.kind, leaf.reader.location, leaf.length()) if leaf.reader.location else id(leaf.data)


def share_records(nodes: Iterable[Node]) -> bool:
    """Whether two of these graphs read one dataset."""
    uses = Counter(dataset for node in nodes for dataset in set(map(dataset_of, leaves_of(node))))
    return max(uses.values(), default=0) > 1


def with_readers(node: Node, change: Callable[[Reader], Reader]) -> Node:
    """The graph with `change(reader)`, a reader of the same records, in place of each. It is copied only if need be."""
    changed = {id(leaf): new for leaf in leaves_of(node) if (new := change(leaf.reader)) is not leaf.reader}

    def replaced(leaf: Any) -> Node:
        if (reader := changed.get(id(leaf))) is not None:
            (leaf := copy.copy(leaf)).reader = reader
            leaf.traits = dataclasses.replace(leaf.traits, keeps_records=reader._keeps_downloads())
        return leaf

    return with_leaves(node, replaced) if changed else node


def for_blocks(block: int, node: Node) -> Node:
    """The graph, with its readers told that `shuffle(block=...)` follows."""
    return with_readers(node, lambda reader: reader.expect_blocks(block))


class _Located(Rows):
    def __init__(self, leaf: Leaf, scope: Scope, indices: Indices) -> None:
        self._leaf, self._scope, self.indices = leaf, scope, indices

    def __len__(self) -> int:
        return len(self.indices)

    def pick(self, rows: Indices | slice) -> Rows:
        return _Located(self._leaf, self._scope, self.indices[rows])

    def origins(self) -> list[Origins]:
        return [self._leaf.origin(self._scope, index) for index in self.indices.tolist()]

    def by_path(self) -> list[tuple[str, Indices]]:
        return [(self._scope.path, np.arange(len(self)))]

    def lengths(self, field: str) -> Indices | None:
        known = self._leaf.fields()
        return self._leaf.reader.lengths(self.indices, field) if known is None or field in known else None

    def read_ahead(self) -> None:
        self._leaf.reader._read_ahead(self.indices)

    def read(self, wanted: Wanted) -> Columns:
        known = None if wanted is None else self._leaf.fields()
        if known is not None and wanted is not None and not all(map(known.__contains__, wanted)):
            # The others lie inside a field of dicts, or a sibling in a mix or a concat has them.
            related = tuple(name for name in known if any(are_related(name, other) for other in wanted))
            return named(self.read(related) if related else {}, wanted, len(self))
        shared = _seen.get()
        if shared and (seen := shared.get(id(self._leaf.data))) is not None:
            return self._read_once(seen, wanted)
        return self._fetch(self.indices, wanted)

    def _fetch(self, indices: Indices, wanted: Wanted) -> Columns:
        with self._scope.runtime.meter.timing(self._scope.path + self._leaf.kind, len(indices)):
            columns = self._leaf.fetch(self._scope, indices, wanted)
        self._leaf.reader._read_on(indices)
        return columns

    def _read_once(self, seen: dict[int, dict[str, Any]], wanted: Wanted) -> Columns:
        known, indices = self._leaf.fields(), self.indices.tolist()
        names = None if known is None else wanted or tuple(known)
        lacking: dict[Wanted, list[int]] = {}
        for index in dict.fromkeys(indices):
            needed = names and tuple(name for name in names if name not in seen.get(index, ()))
            if needed or index not in seen:
                lacking.setdefault(needed, []).append(index)
        for needed, group in lacking.items():
            for name, column in self._fetch(np.array(group), needed).items():
                for index, value in zip(group, column, strict=True):
                    seen.setdefault(index, {})[name] = value
        return to_columns([seen.get(index, {}) for index in indices], wanted)


def used_twice(nodes: Iterable[Node]) -> list[int]:
    """The ids of the readers that these graphs reach more than once. Rereading an array costs less than sharing it."""
    leaves = [it for node in nodes for *_, it in steps(node) if isinstance(it, Leaf) and not it.traits.traceable]
    return [reader for reader, uses in Counter(id(leaf.data) for leaf in leaves).items() if uses > 1]


@contextlib.contextmanager
def reading_once(readers: Iterable[int]) -> Iterator[None]:
    token = _seen.set({reader: {} for reader in readers})
    try:
        yield
    finally:
        _seen.reset(token)
