"""Calling users' Python on records."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from jax_loader._base.columns import Columns, Record, to_records
from jax_loader._base.errors import FieldError, LoaderError, RecordError
from jax_loader._base.jax_settings import loading
from jax_loader._base.retry import may_pass, retrying
from jax_loader._plan.rows import Origins, Rows, flat_origins
from jax_loader._plan.scope import Scope

T = TypeVar("T")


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
    """A record whose arrays and lists may be changed in place without touching the dataset."""
    return {name: value.copy() if isinstance(value, np.ndarray | list) else value for name, value in record.items()}


def own_records(columns: Columns, count: int) -> list[Record]:
    return [own_copy(record) for record in to_records(columns, count)]


def origin_of(rows: Rows, row: int) -> Origins:
    return rows.pick(slice(row, row + 1)).origins()[0]


def blame(origins: Origins, reason: str) -> RecordError:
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
                if not may_pass(error):
                    raise
            return retrying(lambda: call(row), f"{what} on {origin(row)}")
        except (LoaderError, MemoryError):
            raise
        except Exception as error:
            raise blame(origin(row), f"{what} raised {type(error).__name__}: {error}") from error

    def as_on_this_thread(row: int) -> T:
        with loading(x64):
            return guarded(row)

    x64 = jax.enable_x64.value
    return scope.runtime.workers.map(as_on_this_thread, range(count))


def checked_record(result: Any, what: str) -> Mapping[str, Any]:
    if not isinstance(result, Mapping):
        raise FieldError(f"{what} returned a {type(result).__name__}. It must return a dict of fields")
    return result
