"""A record for each group or file, whose arrays have shapes of their own."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Columns, Indices, Kind, Wanted
from jax_loader._base.errors import LoaderError
from jax_loader._fingerprint.data import Data
from jax_loader._formats.chunked.reader import as_column, field_kind, fields_in
from jax_loader._formats.numpy import _within
from jax_loader._nodes.leaves.lazy_arrays import LazyArray
from jax_loader._nodes.leaves.reader import Reader
from jax_loader._nodes.leaves.stored_arrays import Region, Rows, Stored
from jax_loader._state.cursor import Identity, digest


class Case(NamedTuple):
    name: str  # Its side of a split rests on it.
    where: str  # For messages.
    arrays: Mapping[str, Stored]


class CaseReader(Reader):
    """Every case has the same arrays. Numbers of different types get one that holds them all."""

    _lazy = False

    def __init__(self, cases: Sequence[Case], location: str) -> None:
        if not cases or not cases[0].arrays:
            raise LoaderError(f"{location} has no records with arrays. Check group= and records=")
        for case in cases:
            if _form(case) != _form(cases[0]):
                raise LoaderError(
                    f"{case.where} has {_form(case) or 'no arrays'}, but {cases[0].where} has {_form(cases[0])}. "
                    "Choose the arrays that all have with keys="
                )
        self.location, self._cases = location, cases
        self._dtypes = {key: _common_dtype([it.arrays[key].dtype for it in cases]) for key in cases[0].arrays}
        self._fields = fields_in(self._dtypes)

    def __len__(self) -> int:
        return len(self._cases)

    def identity(self) -> Identity:
        shapes = (str([case.arrays[key].shape for key in sorted(self._dtypes)]) for case in self._cases)
        return Identity(len(self), digest(*sorted(self._fields), *(it.name for it in self._cases)), digest(*shapes))

    def fields(self) -> Mapping[str, Kind]:
        return {name: field_kind(self._no_rows(name, 0)) for name in self._fields}

    def key(self, index: int) -> str:
        return self._cases[index].where

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        if self._no_rows(field, 0).ndim < 2:
            return None
        return np.array([self._no_rows(field, index).shape[1] for index in indices.tolist()], np.int64)

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        names = self._fields if wanted is None else wanted
        return {name: [self._value(name, index) for index in indices.tolist()] for name in names}

    def _value(self, name: str, index: int) -> Any:
        key, path = self._fields[name]
        array, row = self._array(key, index), np.zeros(1, np.int64)
        if self._lazy and not path and (unread := array.lazy_rows(row)):
            return unread[0]
        return as_column(_within(array.take(row), path))[0]

    def _array(self, key: str, index: int) -> LazyArray:
        return LazyArray(key, [_as_one_row(self._cases[index].arrays[key], self._dtypes[key])], self.key(index))

    def _no_rows(self, name: str, index: int) -> np.ndarray:
        key, path = self._fields[name]
        return _within(np.empty((0, *self._cases[index].arrays[key].shape), self._dtypes[key]), path)

    def _with_lazy_rows(self) -> Reader:
        (reader := copy.copy(self))._lazy = True
        return reader

    def _record_names(self, indices: Indices) -> Sequence[str]:
        return [self._cases[index].name for index in indices.tolist()]

    def _depends_on(self) -> tuple[Any, ...]:
        return (_Content(self),)


class _Content(Data):
    def __init__(self, reader: CaseReader) -> None:
        self._reader = reader

    def sample(self) -> int | None:
        keys, last = sorted(self._reader._dtypes)[:4], len(self._reader) - 1
        samples = [self._reader._array(key, index).sample() for index in sorted({0, last // 2, last}) for key in keys]
        return None if None in samples else digest(*filter(None, samples))

    def parts(self) -> list[Any]:
        return [part for case in self._reader._cases for it in case.arrays.values() for part in it.depends_on()]


def checked_records(records: Any, *others: str) -> str:
    if records not in ("rows", *others):
        raise ValueError(f"records must be one of {', '.join(map(repr, ('rows', *others)))}, not {records!r}")
    return str(records)


def _form(case: Case) -> str:
    """Equal for cases that can be records of one source."""
    kinds = {**dict.fromkeys("biufc", "numbers"), "S": "bytes", "U": "text"}
    arrays = sorted(case.arrays.items())
    return ", ".join(f"{key!r} ({len(it.shape)} axes of {kinds.get(it.dtype.kind, it.dtype)})" for key, it in arrays)


def _common_dtype(dtypes: list[np.dtype[Any]]) -> np.dtype[Any]:
    return dtypes[0] if len(set(dtypes)) == 1 else np.result_type(*set(dtypes))


def _as_one_row(stored: Stored, dtype: np.dtype[Any]) -> Stored:
    read = functools.partial(_one_row, stored, dtype)
    return stored._replace(shape=(1, *stored.shape), dtype=dtype, chunks=1, read=read, guarded=True, tiled=True)


def _one_row(stored: Stored, dtype: np.dtype[Any], rows: Rows, region: Region) -> np.ndarray:
    values = stored.read(region[0] if region else slice(0, stored.shape[0] if stored.shape else 1), region[1:])
    return (values[None] if stored.shape else values).astype(dtype, copy=False)
