"""Columns as the dense arrays that JAX holds, with nothing wrapped or dropped in silence."""

import functools
from typing import Any

import jax
import numpy as np

from jax_loader._base.columns import MISSING, Column, empty_aligned, is_numeric, kind_of
from jax_loader._base.errors import BadRecord, FieldError
from jax_loader._base.reporting import warn_once

_FLOAT32_EXACT = 2**24  # Every integer up to this is a float32.
_FIXES = {
    "bytes": "holds encoded bytes. Decode it in a transform, such as jl.vision.eval(224), or leave it out with .select",
    "text": "holds text. Turn it into numbers with .tokenize or .map, or leave it out with .select",
    "object": "holds {} values, not numbers. Flatten it with .map, or leave it out with .select",
}


def check_present(name: str, column: list[Any]) -> None:
    for value in column:
        if value is None:
            raise BadRecord(f"the field {name!r} is null. Fill it in with .map, or drop such records with .filter")
        if value is MISSING:
            raise BadRecord(f"it lacks the field {name!r}. Use .select to keep only fields that every record has")


def ragged(name: str, first: tuple[int, ...], second: tuple[int, ...]) -> FieldError:
    return FieldError(
        f"The field {name!r} has rows of different shapes, {first} and {second}. "
        "Give them one shape with .pad(length), .pack(length), or a resize or crop in the transform"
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
        raise FieldError(f"The field {name!r} " + _FIXES[kind_of(column)].format(column.dtype))
    if dtype == column.dtype:
        return column
    if dtype.kind not in "iu":
        return narrowed_floats(name, column, dtype)
    narrow = column.astype(dtype)
    if (wrapped := narrow != column).any():
        raise _too_wide(name, column[wrapped][0])
    return narrow


def narrowed_floats(name: str, wide: Any, dtype: np.dtype[Any]) -> Any:
    """Casts floats to `dtype`, with a warning if that moves a value by a whole unit, as it does ids and timestamps."""
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = wide.astype(dtype, order="C")
        large = narrow.itemsize < wide.itemsize and not abs(narrow).max(initial=0) < _FLOAT32_EXACT
        if large and (lost := abs(narrow - wide) >= 1).any():
            warn_once(
                ("precision", name),
                f"The field {name!r} loses whole units as {dtype}: {wide[lost][0]} becomes "
                f"{narrow[lost][0].item()}. Subtract an offset or make it an integer with .map, or enable "
                "jax_enable_x64, which holds outside a DALI transform",
            )
    return narrow


@functools.cache
def _held_as(dtype: np.dtype[Any], x64: bool) -> np.dtype[Any] | None:
    if not is_numeric(dtype):
        return None
    return jax.dtypes.canonicalize_dtype(dtype if dtype.isnative else dtype.newbyteorder("="))


def _too_wide(name: str, value: Any) -> FieldError:
    return FieldError(
        f"The field {name!r} holds {value}, which JAX would wrap to 32 bits. "
        "Split or renumber it with .map, leave it out with .select, or enable jax_enable_x64"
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
        if array.dtype.hasobject and all(type(item) is int for item in array.flat):
            raise _too_wide(name, max(array.flat, key=abs))
        kind = "object"
    raise FieldError(f"The field {name!r} " + _FIXES[kind].format(type(value).__name__))
