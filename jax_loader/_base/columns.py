"""Rows in flight are held by field, so that most work needs no Python for each record."""

import ctypes
import decimal
import enum
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
from numpy.typing import NDArray

from jax_loader._base.nesting import are_related, flatten, unflatten

Indices: TypeAlias = NDArray[np.int64]
Record: TypeAlias = dict[str, Any]
# An array whose first axis is the rows, or a list with a value for each row: a number, an array, `str`, `bytes`,
# a `memoryview` of bytes, `None` for a null, or `MISSING`.
Column: TypeAlias = Any
Columns: TypeAlias = dict[str, Column]
# The fields to read. `None` means all of them.
Wanted: TypeAlias = tuple[str, ...] | None
Kind: TypeAlias = Literal["number", "bytes", "text", "object"]
_BYTES_FOR_A_CALL = 1024  # Copying so many costs less than one more call of NumPy.


class _Missing(enum.Enum):
    MISSING = enum.auto()


MISSING = _Missing.MISSING  # Stands for a field that this record lacks.


def is_present(value: Any) -> bool:
    return value is not None and value is not MISSING


def kind_of(value: Any) -> Kind:
    """What one value is. Arrays and lists of numbers count as numbers."""
    if isinstance(value, bytes | bytearray | memoryview):
        return "bytes"
    if isinstance(value, str):
        return "text"
    if isinstance(value, list | tuple):
        return "number" if not value or kind_of(value[0]) == "number" else "object"
    if isinstance(value, np.ndarray | np.generic):
        return "number" if is_numeric(value.dtype) else "text" if value.dtype.kind in "UT" else "object"
    if isinstance(value, int | float | complex | decimal.Decimal):
        return "number"
    return "number" if hasattr(value, "__array_interface__") or hasattr(value, "__array__") else "object"


def is_files(value: Any) -> bool:
    """Whether it is a list of encoded files, such as a window of images."""
    return isinstance(value, list) and bool(value) and kind_of(value[0]) == "bytes"


def is_loss_mask(name: str) -> bool:
    return name.rpartition("/")[2] == "loss_mask"


def is_numeric(dtype: np.dtype[Any]) -> bool:
    # bfloat16 and its kin report the kind "V", as records do.
    return dtype.kind in "biufc" or (dtype.kind == "V" and dtype.type.__module__ == "ml_dtypes")


def to_records(columns: Columns, count: int) -> list[Record]:
    """Rows as users see them: `bytes` for views, and no entry for a missing field."""
    records: list[Record] = [{} for _ in range(count)]
    for name, column in columns.items():
        for record, value in zip(records, column, strict=True):
            if value is not MISSING:
                record[name] = bytes(value) if type(value) is memoryview else value
    return records


def to_columns(records: Sequence[Mapping[str, Any]], wanted: Wanted = None) -> Columns:
    names = dict.fromkeys(itertools.chain.from_iterable(records))
    if wanted is not None:
        tops = {name.partition("/")[0] for name in wanted}
        names = {name: None for name in names if str(name).partition("/")[0] in tops}
    return named({name: [record.get(name, MISSING) for record in records] for name in names}, wanted, len(records))


def flat_columns(columns: Columns) -> Columns:
    """With a column for each field inside a column of dicts."""
    flat: Columns = {}
    for name, column in columns.items():
        if type(column) is list and isinstance(next(filter(is_present, column), None), Mapping):
            flat |= to_columns([flatten({name: value}) if is_present(value) else {} for value in column])
        else:
            flat[name] = column
    return flat


def named(columns: Columns, wanted: Wanted, count: int) -> Columns:
    """A column for each wanted name, which may lie inside a column of dicts, or stand for a dict of several fields."""
    if wanted is None or tuple(columns) == wanted:
        return columns
    by_top: dict[str, list[str]] = {}
    for name in columns:
        by_top.setdefault(str(name).partition("/")[0], []).append(name)

    def column(name: str) -> Column:
        related = [other for other in by_top.get(name.partition("/")[0], ()) if are_related(name, other)]
        if related == [name]:
            return columns[name]
        flat = flat_columns({other: columns[other] for other in related})
        inside = {other[len(name) + 1 :]: flat[other] for other in flat if other.startswith(name + "/")}
        if name in flat or not inside:
            return flat.get(name, [MISSING] * count)
        return [unflatten(record) or MISSING for record in to_records(inside, count)]

    return {name: column(name) for name in wanted}


def pick(column: Column, rows: Indices | slice) -> Column:
    if isinstance(column, list) and not isinstance(rows, slice):
        return [column[row] for row in rows.tolist()]
    return column[rows]


def interleave(parts: Sequence[tuple[Indices | slice, Columns]], count: int) -> Columns:
    """Joins parts that each hold some of `count` rows, in rising order."""
    if len(parts) < 2:
        return parts[0][1] if parts else {}
    places, holders = [rows for rows, _ in parts], [columns for _, columns in parts]
    names = dict.fromkeys(itertools.chain.from_iterable(holders))
    return {name: _scatter(places, [columns.get(name) for columns in holders], count) for name in names}


def _scatter(places: Sequence[Indices | slice], columns: list[Column], count: int) -> Column:
    first, parts = columns[0], zip(places, columns, strict=True)
    if all(
        isinstance(column, np.ndarray) and column.dtype == first.dtype and column.shape[1:] == first.shape[1:]
        for column in columns
    ):
        dense = empty_aligned((count, *first.shape[1:]), first.dtype)
        if dense.nbytes < _BYTES_FOR_A_CALL * len(columns) and slice not in set(map(type, places)):
            dense[np.concatenate(places)] = np.concatenate(columns)  # type: ignore[arg-type]
        else:
            for rows, column in parts:
                dense[rows] = column
        return dense
    values: list[Any] = [MISSING] * count
    for rows, column in parts:
        if column is not None:
            numbers = range(count)[rows] if isinstance(rows, slice) else rows.tolist()
            for row, value in zip(numbers, column, strict=True):
                values[row] = value
    return values


def empty_aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A fresh array on a 64-byte boundary, which JAX on the CPU adopts without a copy."""
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    if size < 4096 or dtype.hasobject:
        return np.empty(shape, dtype)
    raw = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, raw, -ctypes.addressof(ctypes.c_char.from_buffer(raw)) % 64)  # type: ignore[arg-type]


def where_rows(rows: jax.Array, yes: jax.Array, no: Any) -> jax.Array:
    """`jnp.where`, with one condition for each row."""
    return jax.numpy.where(rows.reshape(-1, *[1] * (yes.ndim - 1)), yes, no)
