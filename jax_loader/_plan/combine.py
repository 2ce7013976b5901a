"""`zip` and `concat`, of indexed sources and of streams."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from jax_loader._base.columns import Columns, Indices, Kind, Wanted
from jax_loader._base.errors import LoaderError
from jax_loader._plan.indexed import Indexed
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Origins, Rows, Stretch, chain, flat_origins, gather
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor


def by_name(children: Mapping[str, Node], action: str) -> dict[str, Node]:
    """Sorted, so that the order of the user's dict changes nothing."""
    if not children:
        raise ValueError(f"{action} needs at least one source")
    for name in children:
        if not isinstance(name, str) or not name or "/" in name:
            raise ValueError(f"{action}'s names must be strings, not empty and without '/', not {name!r}")
    return dict(sorted(children.items()))


def common_fields(node: Node) -> Mapping[str, Kind] | None:
    """The fields of a node whose rows come from one child or another."""
    fields: dict[str, Kind] = {}
    for child in node.children.values():
        if (own := child.fields()) is None:
            return None
        fields.update(own)
    return fields


def zipped(children: Mapping[str, Node]) -> Node:
    children = by_name(children, "zip")
    lengths = {name: "endless" if child.endless else child.length() for name, child in children.items()}
    if len(set(lengths.values()) - {None}) > 1:
        raise ValueError(f"zip needs sources of equal length, not {lengths}. Slice them, or use .take(n)")
    return (IndexedZip if all(child.indexed for child in children.values()) else Zip)(children)


def concatenated(nodes: Sequence[Node]) -> Node:
    if not nodes:
        raise ValueError("concat needs at least one source")
    children = {str(at): node for at, node in enumerate(nodes)}
    if endless := [name for name, child in children.items() if child.endless]:
        raise ValueError(f"concat's source {endless[0]} is endless. Give it a length with .take(n)")
    if all(child.indexed for child in nodes):
        return IndexedConcat(children)
    return Concat({name: child for name, child in children.items() if child.length() != 0})


class _Together(Node):
    """Children that pass through their epochs in step."""

    def __init__(self, children: Mapping[str, Node]) -> None:
        self.children, self.endless = children, any(child.endless for child in children.values())

    def start(self, scope: Scope) -> Cursor:
        return Cursor(children=tuple(child.start(scope.child(name)) for name, child in self.children.items()))

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        parts = zip(self.inputs(), self.scopes(scope), cursor.children, strict=True)
        return Cursor(epoch, children=tuple(child.to_epoch(inner, own, epoch) for child, inner, own in parts))


class Zip(_Together):
    kind = "zip"

    def length(self) -> int | None:
        return next((length for child in self.inputs() if (length := child.length()) is not None), None)

    def fields(self) -> Mapping[str, Kind] | None:
        fields: dict[str, Kind] = {}
        for name, child in self.children.items():
            if (own := child.fields()) is None:
                return None
            fields.update({f"{name}/{field}": kind for field, kind in own.items()})
        return fields

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[Stretch, Cursor]:
        parts = zip(self.children.items(), cursor.children, strict=True)
        taken = {name: child.take(scope.child(name), own, count) for (name, child), own in parts}
        after = tuple(own for _, own in taken.values())
        if len({(stretch.size, own.epoch) for stretch, own in taken.values()}) > 1:
            name = min(taken, key=lambda name: (taken[name][0].size, -taken[name][1].epoch))
            rows = cursor.offset + taken[name][0].size
            raise LoaderError(f"zip needs sources of equal length, but {name!r} ended first, after {rows} rows")

        def at(rows: Indices, attempt: int) -> Rows:
            return Zipped({name: stretch.at(rows, attempt) for name, (stretch, _) in taken.items()})

        return Stretch(next(iter(taken.values()))[0].size, at), Cursor(after[0].epoch, after[0].offset, b"", after)

    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        parts = zip(self.inputs(), self.scopes(scope), cursor.children, strict=True)
        after = tuple(child.skip(inner, own, count) for child, inner, own in parts)
        return Cursor(after[0].epoch, after[0].offset, b"", after)


class IndexedZip(Indexed, Zip):
    def length(self) -> int:
        return self.inputs()[0].length() or 0

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        return Zipped({name: child.locate(scope.child(name), epochs, offsets) for name, child in self.children.items()})


class Zipped(Rows):
    def __init__(self, parts: Mapping[str, Rows]) -> None:
        self._parts = parts

    def __len__(self) -> int:
        return len(next(iter(self._parts.values())))

    def pick(self, rows: Indices | slice) -> Rows:
        return Zipped({name: part.pick(rows) for name, part in self._parts.items()})

    def read(self, wanted: Wanted) -> Columns:
        columns = {}
        for name, part in self._parts.items():
            own = None if wanted is None else tuple(f.partition("/")[2] for f in wanted if f.startswith(name + "/"))
            if own != ():
                columns.update({f"{name}/{field}": column for field, column in part.read(own).items()})
        return columns

    def origins(self) -> list[Origins]:
        return [flat_origins(row) for row in zip(*(part.origins() for part in self._parts.values()), strict=True)]

    def lengths(self, field: str) -> Indices | None:
        name, _, inner = field.partition("/")
        return self._parts[name].lengths(inner) if name in self._parts else None


class Concat(_Together):
    """The child at work is the first that is still in this epoch."""

    kind = "concat"

    def length(self) -> int | None:
        lengths = [child.length() for child in self.inputs()]
        return None if None in lengths else sum(length or 0 for length in lengths)

    def fields(self) -> Mapping[str, Kind] | None:
        return common_fields(self)

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[Stretch, Cursor]:
        stretches, after, left = [], list(cursor.children), count
        for at, (name, child) in enumerate(self.children.items()):
            if left and after[at].epoch == cursor.epoch:
                stretch, after[at] = child.take(scope.child(name), after[at], left)
                stretches.append(stretch)
                left -= stretch.size
        epoch = after[-1].epoch
        offset = cursor.offset + count - left if epoch == cursor.epoch else 0
        return chain(stretches), Cursor(epoch, offset, b"", tuple(after))


class IndexedConcat(Indexed, Concat):
    def length(self) -> int:
        return Concat.length(self) or 0

    def starts(self) -> Indices:
        return np.cumsum([0, *(child.length() or 0 for child in self.inputs())])

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        starts, children, scopes = self.starts(), self.inputs(), self.scopes(scope)
        which = np.searchsorted(starts, offsets, side="right") - 1
        return gather(which, lambda at, own: children[at].locate(scopes[at], epochs[own], offsets[own] - starts[at]))
