"""`zip`: sources of equal length side by side."""

from collections.abc import Callable, Iterable, Mapping

import jax

from jax_loader._base.columns import Columns, Indices, Kind, Wanted, named
from jax_loader._base.errors import LoaderError
from jax_loader._base.reporting import warn
from jax_loader._plan.facts import Traits
from jax_loader._plan.graph import by_name, inputs, walk
from jax_loader._plan.indexed import Indexed
from jax_loader._plan.node import Node, Stream, scoped_inputs
from jax_loader._plan.rows import Origins, RowRange, Rows, flat_origins
from jax_loader._plan.scope import Scope, TraceScope
from jax_loader._state.cursor import Cursor


def zipped(children: Mapping[str, Node]) -> Node:
    children = by_name(children, "zip")
    _warn_of_packs(children)
    lengths = {name: "endless" if child.endless else child.length() for name, child in children.items()}
    if len(set(lengths.values()) - {None}) > 1:
        raise ValueError(f"zip needs sources of equal length, not {lengths}. Slice them, or use .take(n)")
    return (IndexedZip if all(child.indexed for child in children.values()) else Zip)(children)


def _warn_of_packs(children: Mapping[str, Node]) -> None:
    """Packs of equally many records are likely two sides of the same examples."""
    packed: dict[int, str] = {}
    for name, child in children.items():
        pack = next((step for step in walk(child) if step.kind == "pack"), None)
        if pack and (other := packed.setdefault(sum(step.identity().records for step in walk(pack)), name)) != name:
            return warn(
                f"zip's {other!r} and {name!r} are packed separately, so a row pairs one example's input with "
                'another\'s target. Zip first, and give each field a budget: .pack({"inputs": 512, "targets": 128})'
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
