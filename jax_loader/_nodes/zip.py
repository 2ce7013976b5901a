"""`zip`: sources of equal length side by side."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import cast

import jax
import numpy as np

from jax_loader._base.columns import Columns, Indices, Kind, Wanted, named
from jax_loader._base.errors import LoaderError
from jax_loader._nodes.leaves.leaf import share_records
from jax_loader._plan.facts import (
    Facts,
    NoUnits,
    RecordKeys,
    Traits,
    UnitKeys,
    Units,
    common_facts,
    mixed_keys,
)
from jax_loader._plan.graph import by_name, inputs
from jax_loader._plan.indexed import Indexed
from jax_loader._plan.node import Node, Stream, scoped_inputs
from jax_loader._plan.rows import Origins, RowRange, Rows, flat_origins
from jax_loader._plan.scope import Scope, TraceScope
from jax_loader._state.cursor import Cursor


def zipped(children: Mapping[str, Node], paired: bool) -> Node:
    children = by_name(children, "zip")
    if paired:
        _refuse_separate_packs(children)
    lengths = {name: "endless" if child.endless else child.length() for name, child in children.items()}
    if len(set(lengths.values()) - {None}) > 1:
        raise ValueError(f"zip needs sources of equal length, not {lengths}. Slice them, or use .take(n)")
    return (IndexedZip if all(child.indexed for child in children.values()) else Zip)(children)


def _refuse_separate_packs(children: Mapping[str, Node]) -> None:
    """Packs of equally many records are two sides of the same examples."""
    packed: dict[int, str] = {}
    for name, child in children.items():
        if (records := child.facts().packed_records) is not None and (
            other := packed.setdefault(records, name)
        ) != name:
            raise ValueError(
                f"zip's {other!r} and {name!r} are packed separately, so a row would pair one example's input with "
                'another\'s target. Zip first, and give each field a budget: .pack({"inputs": 512, "targets": 128}). '
                "If their rows need not belong together, pass paired=False"
            )


class Zip(Stream):
    kind = "zip"

    def __init__(self, children: Mapping[str, Node]) -> None:
        self.children, self.endless = children, any(child.endless for child in children.values())

    def length(self) -> int | None:
        return next((length for child in inputs(self) if (length := child.length()) is not None), None)

    def fields(self) -> Mapping[str, Kind] | None:
        fields: dict[str, Kind] = {}
        for name, child in self.children.items():
            if (own := child.fields()) is None:
                return None
            fields.update({f"{name}/{field}": kind for field, kind in own.items()})
        return fields

    def facts(self) -> Facts:
        facts = common_facts(
            child.facts().with_fields_moved(f"{name}/".__add__) for name, child in self.children.items()
        )
        return facts.but(overlap=facts.overlap or "zip" * share_records(inputs(self)))

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        parts = zip(self.children.items(), cursor.children, strict=True)
        taken = {name: child.take(scope.child(name), own, count) for (name, child), own in parts}
        after = tuple(own for _, own in taken.values())
        if len({(span.size, own.epoch) for span, own in taken.values()}) > 1:
            name = min(taken, key=lambda name: (taken[name][0].size, -taken[name][1].epoch))
            rows = cursor.offset + taken[name][0].size
            raise LoaderError(f"zip needs sources of equal length, but {name!r} ended first, after {rows} rows")

        def at(rows: Indices, attempt: int) -> Rows:
            return _ZippedRows({name: span.at(rows, attempt) for name, (span, _) in taken.items()})

        return RowRange(next(iter(taken.values()))[0].size, at), Cursor(after[0].epoch, after[0].offset, b"", after)

    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        parts = zip(scoped_inputs(self, scope), cursor.children, strict=True)
        after = tuple(child.skip(inner, own, count) for (child, inner), own in parts)
        return Cursor(after[0].epoch, after[0].offset, b"", after)


class IndexedZip(Indexed, Zip):
    traits = Traits(traceable=True)

    def length(self) -> int:
        return Zip.length(self) or 0

    def facts(self) -> Facts:
        starts = [child.facts().starts for child in inputs(self)]
        disorder = next((own for own in starts if isinstance(own, str)), None)
        return (
            super()
            .facts()
            .but(
                units=self._units if all(child.facts().units for child in inputs(self)) else None,
                starts=disorder or (lambda: np.unique(np.concatenate([own() for own in starts if callable(own)]))),
            )
        )

    def _units(self, offsets: Indices, record_keys: RecordKeys) -> UnitKeys:
        """Children whose rows are related decide, and they must agree on which rows those are."""
        children = inputs(self)
        related = [child for child in children if child.facts().overlap]
        keys = {child: cast(Units, child.facts().units)(offsets, record_keys) for child in children}
        for first, second in itertools.combinations(children, 2):
            if share_records([first, second]) and not np.array_equal(keys[first], keys[second]):
                raise NoUnits
        joined = functools.reduce(np.add, (mixed_keys(keys[child]) for child in related or children))
        if any(len(np.unique(keys[child])) != len(np.unique(joined)) for child in related):
            raise NoUnits
        return joined

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        children = self.children.items()
        return _ZippedRows({name: child.locate(scope.child(name), epochs, offsets) for name, child in children})

    def trace(self, scope: TraceScope, offsets: jax.Array, wanted: Wanted) -> Columns:
        children = self.children
        return _joined(children, wanted, lambda name, own: children[name].trace(scope.child(name), offsets, own))


class _ZippedRows(Rows):
    def __init__(self, parts: Mapping[str, Rows]) -> None:
        self._parts = parts

    def __len__(self) -> int:
        return len(next(iter(self._parts.values())))

    def pick(self, rows: Indices | slice) -> Rows:
        return _ZippedRows({name: part.pick(rows) for name, part in self._parts.items()})

    def read(self, wanted: Wanted) -> Columns:
        return named(_joined(self._parts, wanted, lambda name, own: self._parts[name].read(own)), wanted, len(self))

    def origins(self) -> list[Origins]:
        return [flat_origins(row) for row in zip(*(part.origins() for part in self._parts.values()), strict=True)]

    def lengths(self, field: str) -> Indices | None:
        name, _, inner = field.partition("/")
        return self._parts[name].lengths(inner) if name in self._parts else None


def _joined(names: Iterable[str], wanted: Wanted, read: Callable[[str, Wanted], Columns]) -> Columns:
    columns = {}
    for name in names:
        inside = tuple(field.partition("/")[2] for field in wanted or () if field.startswith(name + "/"))
        own = None if wanted is None or name in wanted else inside
        if own != ():
            columns.update({f"{name}/{field}": column for field, column in read(name, own).items()})
    return columns
