"""Rows that start fetching the blocks which their stripe needs next."""

from __future__ import annotations

from dataclasses import dataclass

from jax_loader._base.columns import Columns, Indices, Wanted
from jax_loader._plan.rows import Origins, Rows


@dataclass
class Leading(Rows):
    """`later` has a row for each of `rows`. Only the host that reads a row will want the one that follows it."""

    rows: Rows
    later: Rows

    def __len__(self) -> int:
        return len(self.rows)

    def pick(self, rows: Indices | slice) -> Rows:
        return Leading(self.rows.pick(rows), self.later.pick(rows))

    def read(self, wanted: Wanted) -> Columns:
        columns = self.rows.read(wanted)
        self.later.read_ahead()
        return columns

    def origins(self) -> list[Origins]:
        return self.rows.origins()

    def lengths(self, field: str) -> Indices | None:
        return self.rows.lengths(field)

    def by_path(self) -> list[tuple[str, Indices]]:
        return self.rows.by_path()
