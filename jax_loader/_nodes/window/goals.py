"""`jl.future`: fields from a later row of the same sequence."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_loader._base.checks import whole_number
from jax_loader._base.columns import MISSING, Columns, Indices, Kind, Wanted, flat_columns, named
from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import are_related, by_field, is_under, under_any
from jax_loader._nodes.select import check_fields
from jax_loader._nodes.window.node import Window
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.graph import node_name
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Origins, Rows
from jax_loader._plan.scope import Scope
from jax_loader._state.keys import fold, host_key, split_words


@dataclass(frozen=True)
class Future:
    field: str
    within: int | None

    def __repr__(self) -> str:
        return f"future({self.field}{f', within={self.within}' if self.within else ''})"


def future(field: str, *, within: int | None = None) -> Future:
    """For `window`: a field from a later row of the same sequence, such as a goal image.

    Every later row is equally likely, and the draw depends only on the seed and the row's place. Goals with the same
    `within` come from the same row.

    Args:
        field: A field, or the parent of several.
        within: The goal is at most so many rows ahead.

    Example:
        >>> steps = jl.from_arrays({"time": np.arange(5)}).window({"goal": jl.future("time")})
        >>> all(row["time"] < row["goal"] for row in steps)
        True
    """
    if not isinstance(field, str) or not field:
        raise TypeError(f"future takes the name of a field, not {field!r:.60}")
    return Future(field, None if within is None else whole_number("within", within, 1, 2**62))


def windows(upstream: Node, offsets: Any, *settings: Any) -> Node:
    """`settings` are those of `Window`."""
    given = by_field(offsets)
    if not given:
        raise ValueError("window needs the offsets of at least one field")
    goals = {name: given[name] for name in sorted(given) if isinstance(given[name], Future)}
    if "" in goals:
        raise TypeError('A goal needs a name of its own, as in window({"goal": jl.future("image")})')
    others = {name: own for name, own in given.items() if name not in goals}
    return GoalWindow(upstream, goals, others, *settings) if goals else Window(upstream, others, *settings)


class GoalWindow(Window):
    traits = Traits(randomises=True)
    looks_ahead = True

    def __init__(self, upstream: Node, goals: Mapping[str, Future], *settings: Any) -> None:
        super().__init__(upstream, *settings)
        self.goals = goals
        self.goal_marks = {f"{name}_valid": name for name in goals} if self.repeats_edge else {}
        self._plain = check_fields(upstream, [goal.field for goal in goals.values()], "future") is not None
        self.check_names(self._fields or ())

    def check_names(self, others: Any) -> None:
        for name in filter(self.is_own, others):
            raise FieldError(f"window would replace the field {name!r} with a goal. Give the goal another name")

    def is_own(self, name: str) -> bool:
        return any(is_under(name, own) for own in (*self.goals, *self.goal_marks))

    def label(self) -> str:
        goals = ", ".join(f"{name}={goal}" for name, goal in self.goals.items())
        return super().label().replace("window(", f"window({goals}{', ' * bool(self.offsets)}", 1)

    def _as_goals(self, by_name: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of the goals' fields, under their new names."""
        return {
            name + inner[len(goal.field) :]: by_name[inner]
            for name, goal in self.goals.items()
            for inner in under_any(by_name, [goal.field])
        }

    def fields(self) -> Mapping[str, Kind] | None:
        if not (self._fields and self._plain):
            return None
        marks: dict[str, Kind] = dict.fromkeys(self.goal_marks, "number")
        return {**self._fields, **self._as_goals(self.upstream.fields() or {}), **marks}

    def facts(self) -> Facts:
        facts = super().facts()
        return facts.but(
            fields={**facts.fields, **self._as_goals(facts.fields)},
            padding=lambda: {**(own := facts.padding()), **self._as_goals(own)},
            cheap_rereads=False,
        )

    def rows_read(self) -> int:
        return super().rows_read() + len(self.goals)

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        key = fold(host_key(scope.seed, scope.key_path + node_name(self)), split_words(epochs))
        high, low = fold(key, split_words(offsets))
        own, _, last = self.anchors(offsets)
        draws = (high >> 2).astype(np.int64) << 32 | low
        return _WithGoals(self, scope, super().locate(scope, epochs, offsets), np.stack([epochs, own, last, draws]))


@dataclass
class _WithGoals(Rows):
    node: GoalWindow
    scope: Scope
    inner: Rows
    table: Indices  # Each row's epoch, its record, the last of its sequence, and a random number.

    def __len__(self) -> int:
        return len(self.inner)

    def pick(self, rows: Indices | slice) -> Rows:
        return _WithGoals(self.node, self.scope, self.inner.pick(rows), self.table[:, rows])

    def origins(self) -> list[Origins]:
        return self.inner.origins()

    def lengths(self, field: str) -> Indices | None:
        return None if self.node.is_own(field) else self.inner.lengths(field)

    def read(self, wanted: Wanted) -> Columns:
        node, (epochs, own, last, draws) = self.node, self.table
        theirs = wanted and tuple(name for name in wanted if not node.is_own(name))
        columns = {} if theirs == () else dict(self.inner.read(theirs))
        node.check_names(columns)
        for name, goal in node.goals.items():
            if wanted is None or any(are_related(name, it) for it in wanted):
                choices = (last - own).clip(1, goal.within)
                later = node.upstream.locate(self.scope, epochs, np.minimum(own + 1 + draws % choices, last))
                columns |= self._read_as(name, goal.field, later)
        return named(columns | dict.fromkeys(node.goal_marks, own < last), wanted, len(self))

    def _read_as(self, name: str, field: str, later: Rows) -> Columns:
        names = under_any(self.node.upstream.fields() or (), [field]) or [field]
        found = flat_columns(later.read(tuple(names)))
        if not self.node.fields() and all(type(it) is list and it[0] is MISSING for it in found.values()):
            raise FieldError(f"future: there is no field {field!r}. The fields are {list(later.read(None))}")
        return {name + inner[len(field) :]: column for inner, column in found.items()}
