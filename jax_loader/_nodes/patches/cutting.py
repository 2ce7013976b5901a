"""Finds the arrays that a patch is cut from, and cuts them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_loader._base.columns import (
    Column,
    Columns,
    Indices,
    Kind,
    Wanted,
    empty_aligned,
    flat_columns,
    is_numeric,
    named,
)
from jax_loader._base.errors import BadRecord, FieldError
from jax_loader._base.nesting import under_any
from jax_loader._base.retry import retrying
from jax_loader._nodes.leaves.lazy_arrays import LazyRow
from jax_loader._nodes.leaves.stored_arrays import Region
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Scope
from jax_loader._plan.user_code import origin_of, record_error

START = "patch_start"
START_TAKEN = f"patches makes the field {START!r}, which the records already have. Rename theirs first"
_LARGEST_DESCRIPTION = 256  # Values. An array no larger, such as an affine matrix, may describe the others.


@dataclass(frozen=True)
class Cutter:
    shape: tuple[int, ...]
    fields: tuple[str, ...] | None  # The arrays to cut, if the user named them.

    def arguments(self) -> str:
        return str(self.shape) + (f", fields={sorted(self.fields)}" if self.fields else "")

    def kinds(self, upstream: Node) -> Mapping[str, Kind] | None:
        known = upstream.fields()
        return None if known is None or "object" in known.values() else {**known, START: "number"}

    def read(self, records: Rows, wanted: Wanted) -> "Arrays":
        """All arrays decide where a patch lies, so that it does not depend on which fields are in use."""
        names = wanted and self.fields and tuple(dict.fromkeys(it for it in (*self.fields, *wanted) if it != START))
        columns = flat_columns(records.read(names or None))
        if START in columns:
            raise FieldError(START_TAKEN)
        return Arrays(self, records, columns)


class Arrays:
    """The columns of some records, in which large arrays may be unread.

    Attributes:
        extents: For each record, the sizes of the axes that are cut.
    """

    def __init__(self, cutter: Cutter, records: Rows, columns: Columns) -> None:
        self._shape, self._named, self._records, self._columns = cutter.shape, cutter.fields, records, columns
        names = list(columns) if cutter.fields is None else under_any(columns, cutter.fields)
        found = [self._extent(row, {it: _shape_of(columns[it][row]) for it in names}) for row in range(len(records))]
        self.extents: Indices = np.array([extent for extent, _ in found], np.int64).reshape(-1, len(cutter.shape))
        self._to_cut = [own for _, own in found]

    def cut(self, scope: Scope, rows: Indices, starts: Indices, wanted: Wanted) -> Columns:
        """A patch of record `rows[i]` from `starts[i]`, for each `i`."""
        regions = [
            tuple(slice(at, at + side) for at, side in zip(own, self._shape, strict=True)) for own in starts.tolist()
        ]
        names = self._columns if wanted is None else under_any(self._columns, wanted)
        columns = {name: self._column(scope, name, rows.tolist(), regions) for name in names}
        return named(columns | {START: starts}, wanted, len(rows))

    def _extent(self, row: int, shapes: dict[str, tuple[int, ...] | None]) -> tuple[tuple[int, ...], list[str]]:
        """The largest array sets it. Also gives the names of the arrays that have it."""
        axes = len(self._shape)
        arrays = {name: shape for name, shape in shapes.items() if shape and len(shape) >= axes}
        if not arrays or (self._named and len(arrays) < len(shapes)):
            found = ", ".join(f"{name!r} {shape or 'is no array'}" for name, shape in shapes.items())
            raise self._error(
                row,
                f"a patch of {self._shape} needs arrays of {axes} axes or more, and it has {found or 'none'}. If each "
                "group or file is one record, pass records= to read_hdf5 or read_zarr",
            )
        largest = max(sorted(arrays), key=lambda name: (math.prod(arrays[name]), arrays[name]))
        extent = arrays[largest][:axes]
        if any(size < side for size, side in zip(extent, self._shape, strict=True)):
            raise self._error(
                row,
                f"its {largest!r} has the shape {arrays[largest]}, and a patch of {self._shape} does not fit its "
                "leading axes. Use a smaller patch. If channels come first, start the patch with their number",
            )
        for name, shape in arrays.items():
            is_small = not self._named and math.prod(shape) < min(math.prod(self._shape), _LARGEST_DESCRIPTION + 1)
            if shape[:axes] != extent and not is_small:
                raise self._error(
                    row,
                    f"its {largest!r} is {arrays[largest]} and its {name!r} is {shape}, so one patch cannot be cut "
                    "from both. Name the arrays to cut with fields=, and the others stay whole",
                )
        return extent, [name for name, shape in arrays.items() if shape[:axes] == extent]

    def _column(self, scope: Scope, name: str, rows: list[int], regions: list[Region]) -> Column:
        column, to_cut = self._columns[name], [name in self._to_cut[row] for row in rows]
        if isinstance(column, np.ndarray) and not any(to_cut):
            return column[rows]
        values, unread = [column[row] for row in rows], []
        for at, (value, region, is_cut) in enumerate(zip(values, regions, to_cut, strict=True)):
            if type(value) is LazyRow:
                unread.append((at, value, region if is_cut else ()))
            elif is_cut:
                values[at] = np.asarray(value)[region]

        def read(job: tuple[int, LazyRow, Region]) -> None:
            at, array, region = job
            try:
                values[at] = retrying(lambda: array[region], f"Reading {name!r}")
            except BadRecord as error:
                raise self._error(rows[at], str(error)) from (error.__cause__ or error)

        scope.runtime.workers.map(read, unread)
        return _stacked(values) if any(to_cut) else values

    def _error(self, row: int, reason: str) -> Exception:
        return record_error(origin_of(self._records, row), reason)


def _shape_of(value: Any) -> tuple[int, ...] | None:
    """`None` unless it is an array of numbers, or nested lists of them."""
    if isinstance(value, list | tuple):
        try:
            value = np.asarray(value)
        except ValueError:
            return None
    return value.shape if isinstance(dtype := getattr(value, "dtype", None), np.dtype) and is_numeric(dtype) else None


def _stacked(values: list[Any]) -> Column:
    """Always copies, since a view would keep the whole array alive."""
    if len({(it.shape, it.dtype) if type(it) is np.ndarray else None for it in values}) > 1:
        return [it.copy() if isinstance(it, np.ndarray) else it for it in values]
    dtype = values[0].dtype
    return np.stack(
        values, out=empty_aligned((len(values), *values[0].shape), dtype if dtype.isnative else dtype.newbyteorder())
    )
