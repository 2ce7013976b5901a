"""Tries a transform on its first rows. Python cannot be looked into, but most code that is inexact shows it there."""

import functools
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jax_loader._base.columns import Column, Columns
from jax_loader._base.errors import BadRecord, FieldError, RecordError
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._plan.user_code import own_value, record_error
from jax_loader._state.cursor import Cursor
from jax_loader._transform.purity import Inexact

_MOST_ROWS = 64
Read: TypeAlias = Callable[[int, str], Column]  # From a source's number and a field's name.
_WAY_OUT = (
    "Draw random numbers in .random_map or from DALI's random operators, keep nothing between calls, and mix rows in "
    "jax_transform. Or pass deterministic=False to compiled, and one state may then give different batches"
)


class Trial:
    """`call(read, position, count)` transforms some rows. It may add to `sources`: the root, then the co-sources."""

    def __init__(
        self, subject: str, sources: Iterable[Node], call: Callable[[Read, int, int], Columns], runtime: Runtime
    ) -> None:
        self._subject, self._sources, self._call, self._runtime = subject, sources, call, runtime
        self._taken: dict[int, list[tuple[Rows, Cursor]]] = {}
        self._columns: dict[tuple[int, int, str], Any] = {}

    def good_rows(self) -> dict[int, Columns]:
        """What the transform makes of each of the first two rows that it can take, by the row's number."""
        made: dict[int, Columns] = {}
        failures: list[RecordError] = []
        for row in range(_MOST_ROWS):
            try:
                made[row] = self._made([row], position=len(made))
            except RecordError as error:
                failures.append(error)
            except BadRecord as error:
                failures.append(record_error(self._row(0, row).origins()[0], str(error)))
                failures[-1].__cause__ = error.__cause__
            if len(made) == 2:
                break
        if not made:
            raise failures[0]
        return made

    def check_repeats(self, alone: Mapping[int, Columns], *, together: bool) -> None:
        """Makes the rows of `good_rows` again: one by one, and then `together` in one call."""
        moved = []
        for at, (row, first) in enumerate(alone.items()):
            before = _global_generators()
            again = self._made([row], position=at)
            moved.append(before != _global_generators())
            self._compare(first, again, 0, "when it was made a second time")
        if all(moved):
            raise Inexact(f"{self._subject} draws from a global random generator, which no state restores. {_WAY_OUT}")
        if not together or len(alone) < 2:
            return
        try:
            both = self._made(list(alone), position=0)
        except FieldError:
            return  # Rows of different shapes, which a batch of one may have. A step says so where it matters.
        for at, own in enumerate(alone.values()):
            self._compare(own, both, at, "alone than beside a second row")

    def _compare(self, alone: Columns, other: Columns, row: int, when: str) -> None:
        for name in {**alone, **other}:
            try:
                np.testing.assert_equal(other[name][row], alone[name][0])
            except (AssertionError, KeyError):
                raise Inexact(
                    f"{self._subject} gave one row another {name!r} {when}, so no run could be repeated. {_WAY_OUT}"
                ) from None

    def _made(self, rows: Sequence[int], position: int) -> Columns:
        return jax.device_get(self._call(functools.partial(self._read, rows), position, len(rows)))

    def _read(self, rows: Sequence[int], source: int, field: str) -> Column:
        """Each value is read once, so that only the transform is on trial."""
        for row in rows:
            if (source, row, field) not in self._columns:
                self._columns[source, row, field] = self._row(source, row).read((field,))[field][0]
        return [own_value(self._columns[source, row, field]) for row in rows]

    def _row(self, source: int, row: int) -> Rows:
        node, taken = list(self._sources)[source], self._taken.setdefault(source, [])
        scope = Scope(self._runtime, 0, f"{source}/" if source else "")
        while len(taken) <= row:
            span, cursor = node.take(scope, taken[-1][1] if taken else node.start(scope), 1)
            taken.append((span.whole(), cursor))
        return taken[row][0]


def _global_generators() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]
