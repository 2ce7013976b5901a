"""A 64-bit key from a record's values, whichever way a format holds them. Splits rest on it, so it never changes."""

import datetime
import decimal
import enum
import hashlib
import math
import os
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import Column, Columns, flat_columns, is_numeric, is_present, kind_of
from jax_loader._base.errors import FieldError
from jax_loader._plan.facts import UnitKeys, mixed_keys

_LARGE = 4096  # Elements. A larger array is hashed as bytes, which is quicker than widening each element.
_KNOWN_BY_TEXT = (
    int,
    decimal.Decimal,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    uuid.UUID,
    os.PathLike,
    enum.Enum,
)


def content_keys(columns: Columns, count: int) -> UnitKeys:
    """A null or missing field adds nothing, so a field that only new records have leaves the old keys as they are."""
    keys = np.zeros(count, np.uint64)
    for name, column in flat_columns(columns).items():
        own = _column_keys(str(name), column)
        keys += mixed_keys(own ^ np.uint64(_bytes_key(str(name)))) * (own != 0)
    return keys


def _column_keys(name: str, column: Column) -> UnitKeys:
    if isinstance(column, list) and set(map(type, column)) == {float}:
        column = np.array(column)
    if not isinstance(column, list):
        column = np.asarray(column)
        if is_numeric(column.dtype) and math.prod(column.shape[1:]) <= _LARGE:
            return _row_keys(column)
    return np.fromiter((_value_key(name, value) for value in column), np.uint64, len(column))


def _row_keys(rows: np.ndarray) -> UnitKeys:
    """Equal numbers give equal keys in any dtype, since one new record can turn a column of integers into floats."""
    rows = rows.reshape(len(rows), -1)
    if rows.dtype.kind == "c":
        rows = np.concatenate([rows.real, rows.imag], 1)
    if rows.dtype.kind in "biu":
        return _ordered(rows.astype(np.uint64))
    floats = rows.astype(np.float64)
    floats[np.isnan(floats)] = np.nan
    whole = (np.trunc(floats) == floats) & (abs(floats) < 2**63)
    integers = np.where(whole, floats, 0).astype(np.int64)
    return _ordered(np.where(whole, integers, floats.view(np.int64)).view(np.uint64))


def _ordered(words: UnitKeys) -> UnitKeys:
    return mixed_keys(words ^ mixed_keys(np.arange(words.shape[1], dtype=np.uint64))).sum(1, np.uint64)


def _value_key(name: str, value: Any) -> int:
    if not is_present(value):
        return 0
    if isinstance(value, str | bytes | bytearray | memoryview):
        return _bytes_key(value)
    if isinstance(value, Mapping):
        return int(content_keys({key: [inner] for key, inner in value.items()}, 1)[0])
    if (array := _numbers(value)) is not None:
        return int(_row_keys(array[None])[0]) if array.size <= _LARGE else _bytes_key(array.tobytes())
    if isinstance(value, np.datetime64 | np.timedelta64):
        return _bytes_key(str(value))
    if isinstance(value, np.ndarray | np.generic):
        return _value_key(name, value.tolist())
    if isinstance(value, list | tuple):
        return int(_ordered(_column_keys(name, list(value))[None])[0])
    if isinstance(value, _KNOWN_BY_TEXT):
        return _bytes_key(str(value))
    raise FieldError(
        f"split chooses a record's part from its content, and cannot read the {type(value).__name__} in {name!r}. "
        'Name a field that identifies the record, as in by="id", or pass stable=False to split by position'
    )


def _numbers(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value) if kind_of(value) == "number" else None
    except ValueError:  # Nested lists of unequal lengths.
        return None
    return array if array is not None and is_numeric(array.dtype) else None


def _bytes_key(data: Any) -> int:
    data = data.encode("utf-8", "surrogatepass") if isinstance(data, str) else data
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())
