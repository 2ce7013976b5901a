"""`compiled(round_floats=True)`: float64 becomes float32, however far that moves a value."""

import decimal
from typing import Any

import numpy as np

from jax_loader._base.columns import Columns, Indices, Wanted
from jax_loader._base.nesting import under_any
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.stage import Stage, Staged


class RoundFloats(Stage):
    kind = "round_floats"

    def __init__(self, upstream: Node, kept: tuple[str, ...]) -> None:
        super().__init__(upstream)
        self._kept = kept

    def signature(self) -> str:
        return ""  # It is a setting of the loader, which states do not record.

    def lengths(self, inner: Rows, field: str) -> Indices | None:
        return inner.lengths(field)

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        columns = rows.inner.read(wanted)
        kept = under_any(columns, self._kept)
        return {name: column if name in kept else rounded(column) for name, column in columns.items()}


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: rounded(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(rounded, value))
    if isinstance(value, float | decimal.Decimal) or (isinstance(value, np.ndarray) and value.dtype.str[1:] == "f8"):
        with np.errstate(over="ignore"):
            return np.asarray(value, np.float32)[()]
    return value
