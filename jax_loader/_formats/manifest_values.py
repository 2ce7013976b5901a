"""Gives each field of JSON records one dtype and rank, however a single record happens to write it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_loader._base.columns import MISSING, Column
from jax_loader._formats.arrow_fields import Holds, merged

_ANYTHING = Holds("object")
_SCALARS = {
    type(None): Holds(None),
    bool: Holds("number", "bool"),
    int: Holds("number", "int64"),
    float: Holds("number", "float64"),
    str: Holds("text"),
}


def flat_items(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if type(value) is dict:
            yield from flat_items(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


@functools.lru_cache(maxsize=1024)
def joined(first: Holds, second: Holds) -> Holds:
    return merged(first, second) or _ANYTHING


def holds_of(value: Any) -> Holds:
    if type(value) is not list:
        too_large = type(value) is int and not -(2**63) <= value < 2**63
        return _ANYTHING if too_large else _SCALARS.get(type(value), _ANYTHING)
    if value and set(map(type, value)) in ({int}, {float}):
        value = [min(value), max(value)]
    inner = functools.reduce(joined, set(map(holds_of, value)), Holds(None))
    return _ANYTHING if inner == _ANYTHING or inner.depth > 30 else inner._replace(depth=inner.depth + 1)


def to_column(values: list[Any], holds: Holds, width: int) -> Column:
    """`width` is the length of the inner lists of a field of lists of lists, or 0 if they vary."""
    if holds.kind != "number":
        return values
    if not holds.depth and None not in values and MISSING not in values:
        return np.array(values, holds.dtype)
    return [_numbers(value, np.dtype(holds.dtype), holds.depth, width) for value in values]


def _numbers(value: Any, dtype: np.dtype[Any], depth: int, width: int) -> Any:
    if value is None or value is MISSING:
        return value
    if not depth:
        return dtype.type(value)
    if not value:
        return np.empty((0, *[width] * (depth - 1)), dtype)
    if depth == 1 and None not in value:  # NumPy would turn a null into NaN.
        return np.array(value, dtype)
    items = [_numbers(item, dtype, depth - 1, width) for item in value]
    regular = all(isinstance(item, np.ndarray) and item.shape == items[0].shape for item in items)
    return np.stack(items) if regular else items
