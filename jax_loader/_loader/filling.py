"""What fills the rows that `last_batch="pad"` adds and `on_error="mask"` blanks."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import Columns, Indices
from jax_loader._deliver.assembly import Piece
from jax_loader._nodes.padding import IGNORED_LABEL
from jax_loader._plan.node import Node


class Filling:
    """Zero, but for a field that `pad` or `pack` pads with another value, and for the labels of tokens."""

    def __init__(self, root: Node, of_transform: Mapping[str, Any]) -> None:
        self._root, self._of_transform = root, of_transform

    @functools.cached_property
    def _declared(self) -> Mapping[str, Any]:
        return {**self._root.facts().padding(), **self._of_transform}

    def value(self, name: str, arrays: Columns) -> Any:
        """For one of a batch's fields."""
        prefix, array = name.removesuffix("labels"), arrays[name]
        of_tokens = prefix != name and array.ndim > 1 and any(prefix + it in arrays for it in ("tokens", "input_ids"))
        value = self._declared.get(name, IGNORED_LABEL if of_tokens else 0)
        fits = array.dtype.kind not in "iu" or np.iinfo(array.dtype).min <= value <= np.iinfo(array.dtype).max
        return value if fits else 0  # A later step has made something else of the field.

    def filled(self, pieces: list[Piece], held: Indices) -> list[Piece]:
        """With one more piece for the rows that none has, unless they are all zeros."""
        if sum(len(rows) for rows, _ in pieces) == len(held):
            return pieces
        arrays = pieces[0].arrays
        values = {name: self.value(name, arrays) for name in arrays}
        if not any(values.values()):
            return pieces
        rows = np.setdiff1d(held, np.concatenate([rows for rows, _ in pieces]))
        blank = {name: np.full((len(rows), *it.shape[1:]), values[name], it.dtype) for name, it in arrays.items()}
        return [*pieces, Piece(rows, blank)]
