"""What `pad` and `pack` share: fields whose values are sequences of numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import MISSING, is_numeric, kind_of
from jax_loader._plan.rows import Rows
from jax_loader._read.user_code import blame, origin_of


def is_sequence(value: Any) -> bool:
    return kind_of(value) == "number" and (isinstance(value, list | tuple) or np.ndim(value) > 0)


def as_arrays(rows: Rows, name: str, column: Any) -> list[NDArray[Any]]:
    """Each row's value as an array of numbers."""
    if set(map(type, column)) == {np.ndarray} and all(map(is_numeric, {value.dtype for value in column})):
        return list(column)
    arrays = []
    for row, value in enumerate(column):
        try:
            arrays.append(np.asarray(value))
        except ValueError:
            arrays.append(np.asarray(None))
        if not is_numeric(arrays[-1].dtype):
            found = (
                "is missing"
                if value is MISSING
                else "is null"
                if value is None
                else "is not a regular array of numbers"
            )
            raise blame(origin_of(rows, row), f"the field {name!r} {found}")
    return arrays


def common_dtype(arrays: list[NDArray[Any]]) -> np.dtype[Any]:
    """An empty list has no dtype of its own, though NumPy calls it float64."""
    dtypes = {array.dtype for array in arrays if array.size or array.dtype != np.float64}
    return np.result_type(*dtypes) if dtypes else np.dtype(np.int32)
