"""What a dynamic transform is given, and what it gives back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from jax_loader._base.columns import Column, Kind, is_files
from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import flatten, under_any
from jax_loader._plan.user_code import own_value
from jax_loader._transform.dali import ndd
from jax_loader._transform.dynamic import hooks
from jax_loader._transform.tensors import as_tensors, dense_output, for_dali


class _Unread(functools.partial[Any]):
    """Gives a field's value."""


class LazyFields(MutableMapping[str, Any]):
    """Flat fields, each loaded when it is first asked for. `["obs"]` is a view of those whose names begin `obs/`."""

    def __init__(self, values: dict[str, Any], prefix: str = "") -> None:
        self._values, self._prefix = values, prefix

    @classmethod
    def loading(cls, names: Iterable[str], load: Callable[[str], Any]) -> LazyFields:
        return cls({name: _Unread(load, name) for name in names})

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise FieldError(f"The transform asked for the field {name!r}, but the source has only {list(self)}")
        if (path := self._prefix + name) not in self._values:
            return LazyFields(self._values, path + "/")
        if isinstance(value := self._values[path], _Unread):
            value = self._values[path] = value()
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        new = flatten({self._prefix + name: value})
        for path in set(under_any(self._values, [self._prefix + name])) - set(new):
            del self._values[path]
        self._values.update(new)

    def __delitem__(self, name: str) -> None:
        self[name] = {}

    def __contains__(self, name: object) -> bool:
        return bool(under_any(self._values, [f"{self._prefix}{name}"]))

    def __iter__(self) -> Iterator[str]:
        return iter([path.removeprefix(self._prefix) for path in self._values if path.startswith(self._prefix)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def pop(self, name: str, *default: Any) -> Any:  # type: ignore[override]
        value = self.get(name, *default) if default else self[name]
        value = dict(value) if isinstance(value, LazyFields) else value
        del self[name]
        return value

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __repr__(self) -> str:
        return repr(dict(self))


def as_input(name: str, column: Column, kind: Kind) -> Any:
    """A `Batch` of numbers or of files' bytes, which shares the column's memory, or else a list."""
    if kind not in ("number", "bytes") or is_files(column[0]):
        return list(column)
    return hooks.batch_of(as_tensors(for_dali(name, column)))


def own_column(column: Column) -> Column:
    """One that the transform may write to without touching the dataset."""
    return list(map(own_value, column)) if isinstance(column, list) else np.array(column)


def as_output(name: str, value: Any, count: int) -> Column:
    if isinstance(value, bool | int | float | np.number | np.bool_):
        return np.full(count, value)
    if isinstance(value, ndd.Tensor):
        value = np.asarray(value.cpu())
    is_batch = isinstance(value, ndd.Batch)
    if not (is_batch or isinstance(value, list) or getattr(value, "ndim", 0) > 0):
        raise FieldError(f"The transform's {name!r} is a {type(value).__name__}, not a Batch, an array or a number")
    if (rows := value.batch_size if is_batch else len(value)) != count:
        raise FieldError(
            f"The transform was given {count} rows, and its {name!r} has {rows}. It must give one for each: to drop or "
            "add rows, use .filter or .explode; to repeat a constant, ndd.Batch.broadcast(value, batch_size)"
        )
    if is_batch:
        return dense_output(name, hooks.finished(value))
    return value if isinstance(value, list) else np.array(value)  # A copy: the transform may keep and change its own.
