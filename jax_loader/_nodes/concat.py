"""`concat`: sources end to end."""

from collections.abc import Mapping, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_loader._base.columns import Columns, Indices, Kind, Wanted, where_rows
from jax_loader._base.errors import FieldError
from jax_loader._nodes.joining import in_agreement
from jax_loader._nodes.leaves.leaf import share_records
from jax_loader._plan.facts import (
    Facts,
    RecordKeys,
    Traits,
    UnitKeys,
    Units,
    common_facts,
)
from jax_loader._plan.graph import common_fields, inputs, outline
from jax_loader._plan.growth import Extent
from jax_loader._plan.indexed import Indexed
from jax_loader._plan.node import Node, Stream, scoped_inputs
from jax_loader._plan.rows import RowRange, Rows, chain, gather
from jax_loader._plan.scope import Scope, TraceScope
from jax_loader._plan.stage import before_growth
from jax_loader._state.cursor import Cursor
from jax_loader._storage.arrays import bounds_of, groups


def concatenated(nodes: Sequence[Node], unify_classes: bool = True) -> Node:
    if not nodes:
        raise ValueError("concat needs at least one source")
    children = {str(at): node for at, node in enumerate(nodes)}
    if endless := [name for name, child in children.items() if child.endless]:
        raise ValueError(f"concat's source {endless[0]} is endless. Give it a length with .take(n)")
    facts = common_facts(node.facts() for node in nodes)
    if facts.run > 1 and any((node.length() or node.facts().run) % facts.run for node in nodes if node.length() != 0):
        facts.refuse_to_break_runs("concat", f"Give each source a multiple of {facts.run} rows")
    children = in_agreement(children, "concat", unify_classes)
    if all(child.indexed for child in nodes):
        return IndexedConcat(children)
    return Concat({name: child for name, child in children.items() if child.length() != 0})


class Concat(Stream):
    """The child at work is the first that is still in this epoch."""

    kind = "concat"
    traits = Traits(selects=True)

    def __init__(self, children: Mapping[str, Node]) -> None:
        self.children = children

    def length(self) -> int | None:
        lengths = [child.length() for child in inputs(self)]
        return None if None in lengths else sum(length or 0 for length in lengths)

    def fields(self) -> Mapping[str, Kind] | None:
        return common_fields(self)

    def facts(self) -> Facts:
        facts = super().facts()
        return facts.but(overlap=facts.overlap or "concat", repeats=True) if share_records(inputs(self)) else facts

    def as_index(self, *, build: bool = True) -> Node | None:
        if self.indexed:
            return self
        children = {name: child.as_index(build=build) for name, child in self.children.items()}
        return IndexedConcat(children) if all(children.values()) else None  # type: ignore[arg-type]

    def realigned(self, scope: Scope, cursor: Cursor) -> Cursor:
        if all(own.epoch > cursor.epoch for own in cursor.children):
            return self.to_epoch(scope, cursor, cursor.epoch + 1)
        if self.length() is None:
            return cursor
        parts = zip(inputs(self), cursor.children, strict=True)
        return cursor._replace(
            offset=sum(own.offset if own.epoch == cursor.epoch else it.length() or 0 for it, own in parts)
        )

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        spans, after, left = [], list(cursor.children), count
        for at, (child, inner) in enumerate(scoped_inputs(self, scope)):
            if left and after[at].epoch == cursor.epoch:
                span, after[at] = child.take(inner, after[at], left)
                spans.append(span)
                left -= span.size
        epoch = after[-1].epoch
        offset = cursor.offset + count - left if epoch == cursor.epoch else 0
        return chain(spans), Cursor(epoch, offset, b"", tuple(after))


class IndexedConcat(Indexed, Concat):
    traits = Traits(traceable=True, selects=True)

    def length(self) -> int:
        return Concat.length(self) or 0

    def facts(self) -> Facts:
        children, bounds = [child.facts() for child in inputs(self)], self._starts

        def units(offsets: Indices, record_keys: RecordKeys) -> UnitKeys:
            keys, starts = np.empty(len(offsets), np.uint64), bounds()
            for at, own in groups(starts.searchsorted(offsets, "right") - 1):
                keys[own] = cast(Units, children[at].units)(offsets[own] - starts[at], record_keys)
            return keys

        def starts() -> Indices:
            joined = [first + child.starts() for first, child in zip(bounds(), children, strict=False)]  # type: ignore[operator]
            return np.union1d(0, (found := np.concatenate(joined))[found < self.length()])

        def blocks() -> Indices:
            parts = zip(children, bounds(), np.diff(bounds()).tolist(), strict=False)
            found = [(first, rows, child.blocks_of(rows)) for child, first, rows in parts]
            return np.concatenate([first + (np.array([0, rows]) if own is None else own) for first, rows, own in found])

        disorder = next((child.starts for child in children if isinstance(child.starts, str)), None)
        known = all(child.units for child in children)
        return super().facts().but(units=units if known else None, starts=disorder or starts, blocks=blocks)

    def before_growth(self, extent: Extent) -> Node | None:
        """Sources may have been added after its last, which may itself have grown."""
        if not extent.joined:
            return before_growth(inputs(self)[0], extent)
        children, left = dict[str, Node](), extent.records
        for name, child in self.children.items():
            if left < (records := Extent.of(outline(child, name)).records):
                earlier = before_growth(child, Extent(left))
                return earlier and IndexedConcat(children | {name: earlier})
            children[name] = child
            if not (left := left - records):
                return IndexedConcat(children)
        return None

    def _starts(self) -> Indices:
        return bounds_of(child.length() or 0 for child in inputs(self))

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        starts, children = self._starts(), scoped_inputs(self, scope)

        def of_child(at: int, own: Indices) -> Rows:
            child, inner = children[at]
            return child.locate(inner, epochs[own], offsets[own] - starts[at])

        return gather(np.searchsorted(starts, offsets, side="right") - 1, of_child)

    def trace(self, scope: TraceScope, offsets: jax.Array, wanted: Wanted) -> Columns:
        columns: Columns = {}
        for (name, child), start in zip(self.children.items(), self._starts().tolist(), strict=False):
            if length := child.length():
                part = child.trace(scope.child(name), jnp.clip(offsets - start, 0, length - 1), wanted)
                if columns and part.keys() != columns.keys():
                    raise FieldError(
                        f"concat's sources have different fields: {list(columns)} and {list(part)}. Make them alike "
                        "with .select or .rename"
                    )
                columns = {key: where_rows(offsets >= start, new, columns.get(key, new)) for key, new in part.items()}
        return columns
