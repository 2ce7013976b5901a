"""Columns as the dense arrays that JAX holds, with nothing wrapped or dropped in silence."""

import contextlib
import copy
import decimal
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_loader._base.columns import MISSING, Column, Columns, empty_aligned, flat_columns, is_numeric, kind_of
from jax_loader._base.errors import BadRecord, FieldError
from jax_loader._base.nesting import under_any

_FLOAT32_EXACT = 2**24  # Every integer up to this is a float32.
_FIXES = {
    "bytes": "holds encoded bytes. Decode it in a transform, such as jl.vision.eval(224)",
    "text": "holds text. Turn it into numbers with .tokenize or .map",
    "object": "holds {} values, not numbers. Convert them with .map",
}
_SCALARS = int, float, complex, np.number, np.bool_, np.datetime64


def _or_on_host(name: str) -> str:
    return f", keep it as it is with compiled(host=[{name!r}]), or leave it out with .select"


def _not_numbers(name: str, kind: str, found: Any) -> FieldError:
    return FieldError(f"The field {name!r} {_FIXES[kind].format(found)}{_or_on_host(name)}")


def check_present(name: str, column: list[Any]) -> None:
    for value in column:
        if value is None:
            raise BadRecord(f"the field {name!r} is null. Fill it in with .map, or drop such records with .filter")
        if value is MISSING:
            raise BadRecord(
                f"it lacks the field {name!r}. Use .select to keep only fields that every record has, "
                'or mix(missing="zeros")'
            )


def ragged(name: str, first: tuple[int, ...], second: tuple[int, ...]) -> FieldError:
    return FieldError(
        f"The field {name!r} has rows of different shapes, {first} and {second}. "
        f"Give them one shape with .pad(length), .pack(length), or a resize or crop in the transform{_or_on_host(name)}"
    )


def to_array(name: str, column: Column) -> Any:
    """One array, in a dtype that JAX holds as it is. JAX arrays stay where they are."""
    if isinstance(column, np.ndarray):
        if column.dtype.hasobject:
            column = _stacked(name, list(column))
    elif isinstance(column, list):
        column = _stacked(name, column)
    else:
        return column
    dtype = _held_as(column.dtype, jax.enable_x64.value)
    if dtype is None:
        raise _not_numbers(name, kind_of(column), column.dtype)
    if dtype == column.dtype:
        return column
    if dtype.kind not in "iu":
        return narrowed_floats(name, column, dtype)
    narrow = column.astype(dtype)
    if (wrapped := narrow != column).any():
        raise _too_wide(name, column[wrapped][0])
    return narrow


def to_batch(columns: Columns, host: Sequence[str] = ()) -> Columns:
    """Flat fields, as arrays for JAX but for those that `host` names."""
    columns = flat_columns(columns)
    kept = under_any(columns, host) if host else []
    for name in host:
        inside = [columns[field] for field in under_any(kept, [name])]
        sparse = all(type(column) is list for column in inside)
        if not inside or (sparse and any(all(it is MISSING for it in row) for row in zip(*inside, strict=True))):
            check_present(name, [MISSING])
    return {name: to_host(column) if name in kept else to_array(name, column) for name, column in columns.items()}


def to_host(column: Column) -> np.ndarray:
    """The values unchanged. Those that are not single numbers of one type make an array of objects."""
    if not isinstance(column, list):
        return np.asarray(column)
    if len(set(map(type, column))) == 1 and isinstance(column[0], _SCALARS):
        with contextlib.suppress(OverflowError):
            return np.array(column, np.int64 if type(column[0]) is int else None)
    return np.fromiter(map(_owned, column), object, len(column))


def _owned(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_owned, value))
    return None if value is MISSING else bytes(value) if type(value) is memoryview else copy.copy(value)


def narrowed_floats(name: str, wide: Any, dtype: np.dtype[Any]) -> Any:
    """Casts floats to `dtype`, unless that moves a value by a whole unit, as it does ids and timestamps."""
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = wide.astype(dtype, order="C")
        large = narrow.itemsize < wide.itemsize and not abs(narrow).max(initial=0) < _FLOAT32_EXACT
        if large and (lost := abs(narrow - wide) >= 1).any():
            raise _rounded(name, wide[lost][0], narrow[lost][0].item())
    return narrow


def _rounded(name: str, value: Any, rounded: Any) -> FieldError:
    return FieldError(
        f"The field {name!r} holds {value}, which JAX would round to {rounded}. If that does no harm, pass "
        f"compiled(round_floats=True). Or subtract an offset with .map, enable jax_enable_x64{_or_on_host(name)}"
    )


@functools.cache
def _held_as(dtype: np.dtype[Any], x64: bool) -> np.dtype[Any] | None:
    if not is_numeric(dtype):
        return None
    return jax.dtypes.canonicalize_dtype(dtype if dtype.isnative else dtype.newbyteorder("="))


def _too_wide(name: str, value: Any) -> FieldError:
    return FieldError(
        f"The field {name!r} holds {value}, which JAX would wrap to 32 bits. "
        f"Split or renumber it with .map, enable jax_enable_x64{_or_on_host(name)}"
    )


def _stacked(name: str, values: list[Any]) -> Any:
    check_present(name, values)
    if all(type(value) is int for value in values):
        try:
            return np.array(values, np.int64)
        except OverflowError:
            raise _too_wide(name, max(values, key=abs)) from None
    arrays = [numbers(name, value) for value in values]
    for array in arrays:
        if array.shape != arrays[0].shape:
            raise ragged(name, arrays[0].shape, array.shape)
    dtype = np.result_type(*{array.dtype for array in arrays})
    return np.stack(arrays, out=empty_aligned((len(arrays), *arrays[0].shape), dtype))


def _from_decimals(name: str, decimals: np.ndarray) -> np.ndarray:
    floats = decimals.astype(np.float64)
    for exact, near in zip(decimals.flat, floats.flat, strict=True):
        if exact.is_finite() and abs(decimal.Decimal(float(near)) - exact) >= 1:
            raise _rounded(name, exact, near)
    return floats


def numbers(name: str, value: Any) -> Any:
    """One row's value as an array."""
    if isinstance(value, list | tuple) and any(item is None for item in value):
        raise BadRecord(f"the field {name!r} holds a null. Fill it in with .map, or drop such records with .filter")
    if (kind := kind_of(value)) == "number":
        try:
            array = np.asarray(value)
        except ValueError:
            raise FieldError(
                f"The field {name!r} holds nested lists of unequal lengths. Even them out with .map"
            ) from None
        if is_numeric(array.dtype):
            return array
        if array.dtype.hasobject and all(isinstance(item, decimal.Decimal) for item in array.flat):
            return _from_decimals(name, array)
        if array.dtype.hasobject and all(type(item) is int for item in array.flat):
            raise _too_wide(name, max(array.flat, key=abs))
        kind = "object"
    raise _not_numbers(name, kind, type(value).__name__)
