"""One value as flat bytes, and back. Nothing here can pickle."""

import base64
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import MISSING, Kind, is_numeric, kind_of
from jax_loader._base.errors import FieldError
from jax_loader._storage.store import Data

_KINDS: dict[str, Kind] = {"array": "number", "bytes": "bytes", "text": "text", "json": "object"}


class Form(NamedTuple):
    """How a value is stored. A single number is an array of rank 0."""

    type: str
    dtype: str = "uint8"
    rank: int = 1

    @property
    def kind(self) -> Kind | None:
        return _KINDS.get(self.type) if is_numeric(np.dtype(self.dtype)) else "object"


BYTES, TEXT, JSON, NULL, ABSENT = (Form(name) for name in ("bytes", "text", "json", "null", "missing"))
_forms_of_arrays: dict[tuple[Any, int], Form] = {}  # A dtype's name takes microseconds to make.


def is_flat(array: np.ndarray) -> bool:
    return is_numeric(array.dtype) or array.dtype.kind in "mM"


def to_bytes(field: str, value: Any) -> tuple[Form, tuple[int, ...], Data]:
    """The value's form, shape and bytes."""
    if type(value) is np.ndarray and is_flat(value):
        return _array_bytes(value)
    if value is None or value is MISSING:
        return NULL if value is None else ABSENT, (0,), b""
    if isinstance(value, bytes | bytearray | memoryview):
        form, data = BYTES, bytes(value)
    elif isinstance(value, str):
        form, data = TEXT, value.encode("utf-8", "surrogatepass")
    elif (array := _as_array(value)) is not None:
        return _array_bytes(array)
    else:
        form, data = JSON, json.dumps(_tagged(field, value)).encode()
    return form, (len(data),), data


def rebuild(form: Form, shape: list[int], data: Data) -> Any:
    if form.type == "array":
        return np.frombuffer(data, form.dtype).reshape(shape[: form.rank])[()]
    if form.type == "text":
        return str(data, "utf-8", "surrogatepass")
    if form.type == "json":
        return json.loads(bytes(data), object_hook=_untagged)
    return data if form.type == "bytes" else None if form.type == "null" else MISSING


def _array_bytes(array: np.ndarray) -> tuple[Form, tuple[int, ...], Data]:
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    key = array.dtype, array.ndim
    if key not in _forms_of_arrays:
        _forms_of_arrays[key] = Form("array", array.dtype.name, array.ndim)
    return _forms_of_arrays[key], array.shape, array.tobytes()


def _as_array(value: Any) -> np.ndarray | None:
    if not isinstance(value, np.generic | np.ndarray) and kind_of(value) != "number":
        return None
    try:
        array = np.asarray(value)
    except ValueError:  # Nested lists of unequal lengths.
        return None
    return array if is_flat(array) else None


def _tagged(field: str, value: Any) -> Any:
    """JSON in which every object is a tag, so that no key of the user's can be taken for one."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_tagged(field, item) for item in value]
    if isinstance(value, Mapping):
        return {"dict": [_tagged(field, pair) for pair in value.items()]}
    if isinstance(value, bytes | bytearray | memoryview):
        return {"bytes": base64.b64encode(value).decode()}
    if (array := _as_array(value)) is not None:
        form, shape, data = _array_bytes(array)
        return {"array": _tagged(field, data), "dtype": form.dtype, "shape": shape}
    if isinstance(value, np.ndarray):
        return _tagged(field, value.tolist())
    raise FieldError(
        f"cache cannot store the {type(value).__name__} in the field {field!r}. "
        "Turn it into numbers, text or bytes with .map, or leave it out with .select"
    )


def _untagged(tag: dict[str, Any]) -> Any:
    if "dict" in tag:
        return {tuple(key) if isinstance(key, list) else key: value for key, value in tag["dict"]}
    if "bytes" in tag:
        return base64.b64decode(tag["bytes"])
    return rebuild(Form("array", tag["dtype"], len(tag["shape"])), tag["shape"], tag["array"])
