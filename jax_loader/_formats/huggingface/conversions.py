"""Gives one stored value the type that a card declares, as `datasets` casts it."""

import decimal
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import MISSING, is_present
from jax_loader._formats.arrow.schema import pa
from jax_loader._formats.classes import integer_of, position_of
from jax_loader._formats.manifest.labels import label_name
from jax_loader._storage.json_values import parse_json

Convert = Callable[[Any], Any]  # It raises `ValueError` for a value that does not fit.

LABEL = "class_label"
TEXT = ("string", "large_string", "string_view")
MEDIA = ("image", "audio", "video", "pdf", "nifti", "mesh")
_NUMBER = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


def number_dtype(dtype: str) -> str | None:
    dtype = {"float": "float32", "double": "float64"}.get(dtype, dtype)
    return dtype if _NUMBER.fullmatch(dtype) else None


def within(value: Any, path: tuple[str, ...], depth: int, convert: Convert) -> Any:
    """Converts what lies at `path` in dicts, and inside up to `depth` lists."""
    if not is_present(value):
        return value
    if depth and isinstance(value, list | np.ndarray):
        return [within(item, path, depth - 1, convert) for item in value]
    if not path:
        return convert(value)
    if isinstance(value, dict) and path[0] in value:
        return value | {path[0]: within(value[path[0]], path[1:], depth, convert)}
    return value


def is_all_text(values: Any, path: tuple[str, ...], depth: int) -> bool:
    """A quick check of a whole column, which spares conversations a conversion of every message."""
    types = set(map(type, values)) - {type(None), type(MISSING)}
    if depth and types == {list}:
        return is_all_text([item for it in values if type(it) is list for item in it], path, depth - 1)
    if path and types == {dict}:
        return is_all_text([it.get(path[0]) for it in values if type(it) is dict], path[1:], depth)
    return types <= {str}


def on_arrays(values: Any, convert: Convert) -> Any:
    """Converts a column of numbers, an array at a time."""
    if isinstance(values, list):
        return [on_arrays(value, convert) for value in values]
    return convert(np.asarray(values))[()] if is_present(values) else values


def cast(dtype: str, values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        found = values.astype(dtype, copy=False)
    if found is not values and dtype != "bool":
        changed = np.isinf(found) & np.isfinite(values) if found.dtype.kind == "f" else found != values
        if changed.any():
            raise ValueError(f"{values[changed].flat[0]} does not fit {dtype}")
    return found


def renumbered(count: int, numbers: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    """Labels of `count` classes, with these `numbers` if they get new ones. A label of -1 stands for none."""
    values = values if values.dtype.kind in "iu" else cast("int64", values)
    if values.size and values.max() >= count:
        raise ValueError(f"{values.max()} is not the number of one of its {count:,} classes")
    return values if numbers is None else np.where(values < 0, values, numbers[values.clip(0)]).astype(values.dtype)


def to_label(numbers: Mapping[str, int], value: Any) -> int | None:
    if not isinstance(value, str):
        number: int | None = int(to_number("int64", value))
    elif (number := numbers.get(value)) is None:
        if not (name := label_name(value)):
            return None
        number = integer_of(name) if (number := position_of(name, numbers)) is None else number
    if number is None or number >= len(numbers):
        raise ValueError(f"{value!r:.60} is not one of its classes")
    return number


def to_number(dtype: str, value: Any) -> Any:
    if isinstance(value, str):
        if dtype == "bool" and value.lower() not in _TRUTHS:
            raise ValueError(f"{value!r:.60} is not true or false")
        value = _TRUTHS[value.lower()] if dtype == "bool" else float(value) if "float" in dtype else int(value)
    if (array := np.asarray(value)).dtype.kind not in "biuf":
        raise ValueError(f"{value!r:.60} does not fit {dtype}")
    return cast(dtype, array).tolist()


def to_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, dict | list | np.ndarray):
        return json.dumps(value, separators=(",", ":"), default=lambda it: it.tolist())
    return str(pa.scalar(value).cast("string").as_py())


def from_json(value: Any) -> Any:
    """Text that is not JSON stands for itself."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError:
        return value


def to_media(fetch: Callable[[str], bytes], value: Any) -> Any:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    return fetch(value) if value and isinstance(value, str) else value or None


def other_conversion(dtype: str) -> Convert | None:
    """For times, decimals and bytes that are stored as text or as numbers."""
    if dtype.startswith("decimal"):
        return _to_decimal
    if re.match(r"timestamp|date|time|duration|(large_)?binary", dtype):
        return functools.partial(_by_arrow, dtype)
    return None


def _to_decimal(value: Any) -> Any:
    try:
        return decimal.Decimal(value) if isinstance(value, str) else value
    except decimal.InvalidOperation:
        raise ValueError(f"{value!r:.60} is not a decimal") from None


def _by_arrow(dtype: str, value: Any) -> Any:
    if not isinstance(value, str | int | np.integer):
        return value
    zoned = re.fullmatch(r"timestamp\[(\w+), *tz=.*\]", dtype)
    found = pa.array([value]).cast(pa.timestamp(zoned[1], "UTC") if zoned else pa.type_for_alias(dtype))
    return found.to_numpy()[0] if dtype.startswith(("timestamp", "duration")) else found[0].as_py()
