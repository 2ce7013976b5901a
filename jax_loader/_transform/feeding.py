"""Columns in the forms that DALI takes without a copy."""

from __future__ import annotations

from typing import Any

import numpy as np

from jax_loader._base.columns import Column
from jax_loader._base.errors import FieldError
from jax_loader._read.conversion import check_present, narrowed_floats, numbers
from jax_loader._read.ragged import common_dtype
from jax_loader._transform.dali import import_dali


def for_dali(name: str, column: Column) -> Any:
    """One dense array, or a list of buffers with one dtype and rank. Nothing is fed until every input has passed."""
    if not isinstance(column, list):
        array = np.asarray(column)
        return _cast(name, numbers(name, array), _fed_as(array.dtype))
    if set(map(type, column)) <= {bytes, memoryview, bytearray}:
        return column
    check_present(name, column)
    arrays = [numbers(name, value) for value in column]
    dtype, widest = _fed_as(common_dtype(arrays)), max(arrays, key=np.ndim)
    # An empty list stands for no boxes as well as for no labels.
    arrays = [array.reshape(0, *widest.shape[1:]) if array.shape == (0,) else array for array in arrays]
    if odd := [array.shape for array in arrays if array.ndim != widest.ndim]:
        raise FieldError(
            f"The field {name!r} has the shapes {widest.shape} and {odd[0]}. DALI needs one rank: use .map"
        )
    if not widest.ndim:
        return _cast(name, np.array(arrays), dtype)
    return [_cast(name, array, dtype) for array in arrays]


def _cast(name: str, array: Any, dtype: np.dtype[Any]) -> Any:
    narrows = dtype.kind == "f" and dtype.itemsize < array.itemsize
    return narrowed_floats(name, array, dtype) if narrows else np.ascontiguousarray(array, dtype)


def _fed_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return (
        np.dtype(np.float32)
        if dtype.kind == "V" or (dtype.kind == "f" and dtype.itemsize > 4)
        else dtype.newbyteorder("=")
    )


def form_of(data: Any) -> tuple[Any, int]:
    """The dtype and rank. A pipeline that sees either change is spoilt."""
    if isinstance(data, list) and not isinstance(data[0], np.ndarray):
        return np.dtype(np.uint8), 1
    return (data[0].dtype, data[0].ndim) if isinstance(data, list) else (data.dtype, data.ndim - 1)


def as_tensors(data: Any) -> Any:
    """Spares DALI's Python from inspecting every sample."""
    tensors = import_dali().tensors
    return list(map(tensors.TensorCPU, data)) if isinstance(data, list) else tensors.TensorListCPU(data)
