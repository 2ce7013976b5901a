"""Handling users' records and code, so that a failure names its record."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from jax_loader._base.columns import MISSING, Columns, Record, is_numeric, kind_of, to_records
from jax_loader._base.deferred import DeferredArray
from jax_loader._base.errors import FieldError, LoaderError, RecordError
from jax_loader._base.jax_settings import jax_settings
from jax_loader._base.nesting import NestedRecord
from jax_loader._base.retry import is_transient, retrying
from jax_loader._plan.rows import Origins, Rows, flat_origins
from jax_loader._plan.scope import Scope

T = TypeVar("T")
DTYPE, NDIM = operator.attrgetter("dtype"), operator.attrgetter("ndim")  # With `map`, no Python runs for an array.
_IRREGULAR = "is not a regular array of numbers"


def as_record(item: Any) -> Record:
    """Items that are not dicts become the fields "0", "1", ... or "value"."""
    if type(item) is dict:
        return item
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, tuple):
        return {str(at): value for at, value in enumerate(item)}
    return {"value": item}


def own_copy(record: Record) -> Record:
    """A record whose arrays, lists and dicts may be changed in place without touching the dataset."""
    own, nested = {}, False
    for name, value in record.items():
        own[name] = own_value(value)
        nested = nested or "/" in str(name) or isinstance(value, dict)
    return NestedRecord(own) if nested else own


def own_value(value: Any) -> Any:
    if type(value) is dict:
        return {name: own_value(inner) for name, inner in value.items()}
    if type(value) is DeferredArray:
        return np.asarray(value)
    return value.copy() if isinstance(value, np.ndarray | list) else value


def own_records(columns: Columns, count: int) -> list[Record]:
    return [own_copy(record) for record in to_records(columns, count)]


def origin_of(rows: Rows, row: int) -> Origins:
    return rows.pick(slice(row, row + 1)).origins()[0]


def record_error(origins: Origins, reason: str) -> RecordError:
    first, *others = flat_origins([origins])
    return RecordError(first, reason + (f" (in a row with {', '.join(map(str, others[:4]))})" if others else ""))


def for_each(
    scope: Scope, count: int, call: Callable[[int], T], what: str, origin: Callable[[int], Origins]
) -> list[T]:
    """`call(row)` for each row, on the loader's threads. A failure names its record, unless I/O is at fault."""

    def guarded(row: int) -> T:
        try:
            try:
                return call(row)
            except OSError as error:
                if not is_transient(error):
                    raise
            return retrying(lambda: call(row), f"{what} on {origin(row)}")
        except (LoaderError, MemoryError):
            raise
        except Exception as error:
            raise record_error(origin(row), f"{what} raised {type(error).__name__}: {error}") from error

    def as_on_this_thread(row: int) -> T:
        with jax_settings(x64):
            return guarded(row)

    x64 = jax.enable_x64.value
    return scope.runtime.workers.map(as_on_this_thread, range(count))


def checked_record(result: Any, what: str) -> Mapping[str, Any]:
    if not isinstance(result, Mapping):
        raise FieldError(f"{what} returned a {type(result).__name__}. It must return a dict of fields")
    return result


def is_sequence(value: Any) -> bool:
    return kind_of(value) == "number" and (isinstance(value, list | tuple) or np.ndim(value) > 0)


def as_arrays(rows: Rows, name: str, column: Any) -> list[np.ndarray]:
    """Each row's value as an array of numbers. A `DeferredArray` stays as it is."""
    if set(map(type, column)) == {np.ndarray} and all(map(is_numeric, set(map(DTYPE, column)))):
        return list(column)
    arrays: list[Any] = []
    for row, value in enumerate(column):
        if kind_of(value) == "bytes":
            raise FieldError(
                f"The field {name!r} holds encoded bytes, not numbers. Decode it first with .map, or leave its length "
                "to a transform such as jl.audio.log_mel(frames)"
            )
        try:
            arrays.append(value if type(value) is DeferredArray else np.asarray(value))
        except ValueError:
            arrays.append(np.asarray(None))
        if not is_numeric(arrays[-1].dtype):
            found = "is missing" if value is MISSING else "is null" if value is None else _IRREGULAR
            raise record_error(origin_of(rows, row), f"the field {name!r} {found}")
    return arrays


def common_dtype(arrays: list[np.ndarray]) -> np.dtype[Any]:
    """An empty list has no dtype of its own, though NumPy calls it float64."""
    dtypes = {array.dtype for array in arrays if array.size or array.dtype != np.float64}
    return np.result_type(*dtypes) if dtypes else np.dtype(np.int32)
