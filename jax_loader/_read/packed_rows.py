"""Reads the documents of planned rows, and lays their tokens out."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Columns, Indices, Wanted, empty_aligned, kind_of, pick
from jax_loader._base.errors import FieldError
from jax_loader._plan.rows import Origins, Rows, flat_origins
from jax_loader._plan.scope import Scope
from jax_loader._read.ragged import as_arrays, common_dtype
from jax_loader._read.user_code import blame, origin_of

OWN_FIELDS = ("segment_ids", "positions")
# (its window's documents, its number among them, first token, end token, the document's length)
Segment: TypeAlias = tuple[Rows, int, int, int, int]


def check_names(names: Iterable[str]) -> None:
    if taken := [name for name in names if name in OWN_FIELDS]:
        raise FieldError(f"pack makes the field {taken[0]!r}, which the records already have. Rename or drop theirs")


class PackedRows(Rows):
    def __init__(self, scope: Scope, name: str, width: int, rows: list[list[Segment]]) -> None:
        self._scope, self._name, self._width, self._rows = scope, name, width, rows

    def __len__(self) -> int:
        return len(self._rows)

    def pick(self, rows: Indices | slice) -> Rows:
        return PackedRows(self._scope, self._name, self._width, pick(self._rows, rows))

    def origins(self) -> list[Origins]:
        return [flat_origins([origin_of(segment[0], segment[1]) for segment in row]) for row in self._rows]

    def read(self, wanted: Wanted) -> Columns:
        values = self._documents(wanted and tuple(name for name in wanted if name not in OWN_FIELDS))
        with self._scope.runtime.meter.timing(self._scope.path + self._name, len(self)):
            columns = {name: self._laid_out(name, arrays) for name, arrays in values.items()}
            columns["segment_ids"], columns["positions"] = self._numbering()
        return columns if wanted is None else {name: columns[name] for name in wanted}

    def _documents(self, wanted: Wanted) -> dict[str, dict[Rows, dict[int, NDArray[Any]]]]:
        """By field, window and document."""
        needed: dict[Rows, set[int]] = {}
        for row in self._rows if wanted != () else ():
            for segment in row:
                needed.setdefault(segment[0], set()).add(segment[1])
        values: dict[str, dict[Rows, dict[int, NDArray[Any]]]] = {}
        for window, documents in needed.items():
            numbers = sorted(documents)
            rows = window.pick(np.array(numbers))
            for name, column in rows.read(wanted).items():
                if kind_of(column[0]) in ("text", "bytes"):
                    raise FieldError(
                        f"pack cannot lay out the {kind_of(column[0])} of {name!r}. Leave it out with .select"
                    )
                values.setdefault(name, {})[window] = dict(zip(numbers, as_arrays(rows, name, column), strict=True))
        if uneven := [name for name in values if len(values[name]) < len(needed)]:
            raise FieldError(f"pack needs the same fields in every document, and some lack {uneven[0]!r}")
        return values

    def _laid_out(self, name: str, values: dict[Rows, dict[int, NDArray[Any]]]) -> NDArray[Any]:
        arrays = [array for window in values.values() for array in window.values()]
        dtype, rest = common_dtype(arrays), arrays[0].shape[1:]
        pieces, zeros = [], np.zeros((self._width, *rest), dtype)
        for row in self._rows:
            free = self._width
            for window, document, start, stop, length in row:
                array = values[window][document]
                if not array.ndim:  # One number for a document goes to each of its tokens.
                    array = np.broadcast_to(array, length)
                if array.shape != (length, *rest):
                    reason = f"it has {length} tokens, but its {name!r} has the shape {array.shape}"
                    raise blame(origin_of(window, document), reason + ". Leave that field out with .select")
                pieces.append(array[start:stop])
                free -= stop - start
            if free:
                pieces.append(zeros[:free])
        packed = empty_aligned((len(self), self._width, *rest), dtype)
        np.concatenate(pieces, out=packed.reshape(len(self) * self._width, *rest))
        return packed

    def _numbering(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        both = empty_aligned((2, len(self), self._width), np.int32)
        counting = _counting(self._width)
        for ids, positions, row in zip(both[0], both[1], self._rows, strict=True):
            at = 0
            for number, segment in enumerate(row, 1):
                end = at + segment[3] - segment[2]
                ids[at:end], positions[at:end] = number, counting[: end - at]
                at = end
            if at < self._width:
                ids[at:] = positions[at:] = 0
        return both[0], both[1]


@functools.lru_cache(maxsize=8)
def _counting(width: int) -> NDArray[np.int32]:
    return np.arange(width, dtype=np.int32)
