"""Makes the inputs of `concat` and `mix` agree on their class numbers and dtypes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_loader._base.columns import Column, Columns, Indices, Wanted, is_numeric, is_present
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import TraceScope
from jax_loader._plan.stage import Stage, Staged
from jax_loader._state.cursor import digest

Classes = tuple[str, ...]


def in_agreement(children: Mapping[str, Node], action: str, unify_classes: bool) -> dict[str, Node]:
    """The children, each followed by the steps that it needs to agree with the others."""
    facts = {name: child.facts() for name, child in children.items()}
    agreed = dict(children)
    for field in dict.fromkeys(field for own in facts.values() for field in own.fields):
        known = {name: own.field(field) for name, own in facts.items()}
        numbered = {name: own.classes for name, own in known.items() if own.classes and unify_classes}
        union = _union(list(dict.fromkeys(numbered.values())))
        for name, classes in numbered.items():
            if classes != union[: len(classes)] and known[name].mapped:
                raise ValueError(
                    f"{action}'s sources number the classes in {field!r} differently, and a map in {name!r} may have "
                    f"changed those numbers. Map after {action}, or give the readers the same classes=. If the map "
                    "already makes them agree, pass unify_classes=False"
                )
            if classes != union:
                agreed[name] = _Renumber(agreed[name], field, classes, union, action)
        dtypes = {name: own.dtype for name, own in known.items() if own.dtype is not None and is_numeric(own.dtype)}
        common = np.result_type(*set(dtypes.values())) if dtypes else None
        for name in (name for name, dtype in dtypes.items() if dtype != common):
            agreed[name] = _Promote(agreed[name], field, np.dtype(common))
    return agreed


def _union(lists: Sequence[Classes]) -> Classes:
    """As one reader would number them all, unless a list has them all already, or is in an order of the user's."""
    names = tuple(dict.fromkeys(itertools.chain(*lists)))
    if complete := [own for own in lists if len(own) == len(names)]:
        return complete[0]
    return tuple(sorted(names)) if all(list(own) == sorted(own) for own in lists) else names


class _FieldChange(Stage):
    traits = Traits(traceable=True)

    def __init__(self, upstream: Node, field: str) -> None:
        super().__init__(upstream)
        self._field = field

    def lengths(self, inner: Rows, field: str) -> Indices | None:
        return inner.lengths(field)

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        return self._changed(rows.inner.read(wanted))

    def trace(self, scope: TraceScope, offsets: jax.Array, wanted: Wanted) -> Columns:
        return self._changed(self.upstream.trace(scope, offsets, wanted))

    def _changed(self, columns: Columns) -> Columns:
        return columns | {self._field: self.change(columns[self._field])} if self._field in columns else columns

    def change(self, column: Column) -> Column:
        raise NotImplementedError


class _Renumber(_FieldChange):
    kind = "renumber_classes"

    def __init__(self, upstream: Node, field: str, classes: Classes, union: Classes, action: str) -> None:
        super().__init__(upstream, field)
        numbers = {name: number for number, name in enumerate(union)}
        self._table, self._union, self._action = np.array([numbers[name] for name in classes]), union, action
        self._moves = classes != union[: len(classes)]

    def label(self) -> str:
        return f"renumber_classes({self._field})"

    def signature(self) -> str:
        return f"renumber_classes({self._field}, {digest(self._table):08x})" if self._moves else ""

    @property
    def changed_default(self) -> str | None:
        return (
            f"Pass unify_classes=False to {self._action}, so that each source keeps its numbers" * self._moves or None
        )

    def facts(self) -> Facts:
        facts = super().facts()
        shown = self._union if facts.classes == facts.field(self._field).classes else facts.classes
        return facts.with_field(self._field, classes=self._union).but(classes=shown)

    def change(self, column: Any) -> Any:
        """Numbers that stand for no class, such as -1 for an unlabelled record, stay as they are."""
        if not self._moves:
            return column
        if isinstance(column, list):
            return [self.change(value) if is_present(value) else value for value in column]
        if type(column) is int:
            return int(self._table[column]) if 0 <= column < len(self._table) else column
        known = (column >= 0) & (column < len(self._table))
        dtype = np.promote_types(column.dtype, np.min_scalar_type(len(self._union)))
        return np.where(known, self._table[np.where(known, column, 0).astype(np.int64)], column).astype(dtype)[()]


class _Promote(_FieldChange):
    """The values stay the same, so states do not know of it."""

    kind = "promote"

    def __init__(self, upstream: Node, field: str, dtype: np.dtype[Any]) -> None:
        super().__init__(upstream, field)
        self._dtype = dtype

    def label(self) -> str:
        return f"promote({self._field} to {self._dtype})"

    def signature(self) -> str:
        return ""

    def facts(self) -> Facts:
        return super().facts().with_field(self._field, dtype=self._dtype)

    def change(self, column: Column) -> Column:
        if isinstance(column, list):
            return [np.asarray(value, self._dtype)[()] if is_present(value) else value for value in column]
        return column.astype(
            jax.dtypes.canonicalize_dtype(self._dtype) if isinstance(column, jax.Array) else self._dtype
        )
