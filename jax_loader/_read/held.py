"""Rows that a stream had to read in order to plan."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from jax_loader._base.columns import MISSING, Columns, Indices, Wanted, pick
from jax_loader._base.errors import Origin
from jax_loader._plan.rows import Origins, Rows, Stretch
from jax_loader._plan.scope import Scope


class Held(Rows):
    def __init__(self, columns: Columns, rows: Indices, origin: Callable[[int], Origins]) -> None:
        self._columns, self._rows, self._origin = columns, rows, origin

    def __len__(self) -> int:
        return len(self._rows)

    def pick(self, rows: Indices | slice) -> Rows:
        return Held(self._columns, self._rows[rows], self._origin)

    def read(self, wanted: Wanted) -> Columns:
        columns, rows = self._columns, self._rows
        return {
            name: pick(columns[name], rows) if name in columns else [MISSING] * len(rows) for name in wanted or columns
        }

    def origins(self) -> list[Origins]:
        return [self._origin(row) for row in self._rows.tolist()]

    def stretch(self) -> Stretch:
        return Stretch(len(self), lambda rows, _: self.pick(rows))


def numbered(scope: Scope, kind: str, columns: Columns, rows: range, offset: int) -> Stretch:
    """`rows` of what a stream has made. The first is at `offset` in its epoch."""
    source = scope.path[:-1] or kind
    return Held(
        columns, np.arange(rows.start, rows.stop), lambda row: Origin(source, offset + row - rows.start)
    ).stretch()
