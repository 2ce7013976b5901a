"""What Zarr, HDF5 and xarray share: a field for each array, and choosing arrays that have equally many rows."""

import copy
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Column, Columns, Indices, Kind, Wanted, kind_of
from jax_loader._base.errors import LoaderError
from jax_loader._fingerprint.data import Unsampled
from jax_loader._formats.chunked.conventions import (
    Sibling,
    Variable,
    check_one_dimension,
    time_coordinate,
    with_bounds_units,
)
from jax_loader._formats.chunked.time_steps import are_dates, shown_label, stretch_starts
from jax_loader._formats.numpy import _column, _kind, _members, _within
from jax_loader._nodes.leaves.lazy_arrays import LazyArray
from jax_loader._nodes.leaves.reader import Reader, ReaderTraits
from jax_loader._nodes.leaves.stored_arrays import Stored
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.arrays import bounds_of

LONE = "value"  # The field of an array that is in no group.
_SAMPLED_ARRAYS = 4


class Part(NamedTuple):
    """Arrays with equally many rows, by name."""

    arrays: Mapping[str, Stored]
    times: Stored | None = None  # The time of each row.
    is_decoded: bool = False  # Whether some values are not those that are stored.


def part_of(variables: Mapping[str, Variable], sibling: Sibling, where: str, *, decode: bool) -> Part:
    if not decode:
        return Part({name: it.stored for name, it in variables.items()})
    check_one_dimension(variables, where)
    variables = {name: with_bounds_units(it, sibling) for name, it in variables.items()}
    arrays, times = {name: it.decoded(where) for name, it in variables.items()}, time_coordinate(variables, sibling)
    return Part(arrays, times and times.as_times(where), any(it.is_encoded() for it in variables.values()))


class ChunkedReader(Reader):
    """`parts` are joined end to end. Each has the same arrays, by name.

    Attributes:
        chunk_rows: The rows in a chunk of the array that has the largest rows, unless each can be read alone.
    """

    _lazy = False

    def __init__(self, parts: Sequence[Part], location: str) -> None:
        self.location = location
        self._arrays = {key: LazyArray(key, [part.arrays[key] for part in parts], location) for key in parts[0].arrays}
        self._bounds = bounds_of(next(iter(part.arrays.values())).shape[0] for part in parts)
        times = [part.times for part in parts if part.times]
        self._times = times if len(times) == len(parts) and len({it.dtype.kind for it in times}) == 1 else None
        if any(part.is_decoded for part in parts):
            self._changed_default = "Pass decode=False, which gives the values as they are stored"
        largest = max(self._arrays.values(), key=lambda array: array.row_bytes)
        self._length, self.chunk_rows = len(largest), largest.chunk_rows if largest.chunk_rows > 1 else None
        self._traits = ReaderTraits(chunk_rows=self.chunk_rows)
        self._fields = fields_in({key: array.dtype for key, array in self._arrays.items()})

    def __len__(self) -> int:
        return self._length

    def identity(self) -> Identity:
        names = sorted(self._fields)
        forms = [f"{rows.dtype.kind}{rows.dtype.itemsize}{rows.shape}" for rows in map(self._no_rows, names)]
        return Identity(len(self), digest(*names), digest(*forms))

    def fields(self) -> Mapping[str, Kind]:
        return {name: field_kind(self._no_rows(name)) for name in self._fields}

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        shape = self._no_rows(field).shape
        return np.full(len(indices), shape[1], np.int64) if len(shape) > 1 else None

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        fields = {name: self._fields[name] for name in (self._fields if wanted is None else wanted)}
        keys = dict.fromkeys(key for key, _ in fields.values())
        unread = {key: self._lazy and self._arrays[key].lazy_rows(indices) for key in keys}
        taken = {key: self._arrays[key].take(indices) for key in keys if not unread[key]}
        return {name: unread[key] or as_column(_within(taken[key], path)) for name, (key, path) in fields.items()}

    def _blocks(self) -> Indices | None:
        if self.chunk_rows is None:
            return None
        starts = [np.arange(start, stop, self.chunk_rows) for start, stop in itertools.pairwise(self._bounds)]
        return np.append(np.concatenate(starts), len(self))

    def _first_records(self, count: int) -> Reader | None:
        (reader := copy.copy(self))._length = count
        reader._bounds = np.append(self._bounds[self._bounds < count], count)
        reader._arrays = {key: array.first_rows(count) for key, array in self._arrays.items()}
        return reader

    def _with_lazy_rows(self) -> Reader:
        (reader := copy.copy(self))._lazy = True
        return reader

    def _depends_on(self) -> tuple[Any, ...]:
        """A store may have hundreds of arrays, of which a program reads two, so states sample only a few."""
        names = sorted(self._arrays)
        arrays, step = [self._arrays[name] for name in names], -(-len(names) // _SAMPLED_ARRAYS)
        times = [LazyArray("time", [it], self.location) for it in self._times or ()]
        return names, *arrays[::step], Unsampled(*arrays, *times)

    def _sequence_starts(self) -> Indices:
        """Times say whether one file goes on where another ends. Without them, it does not."""
        return self._bounds[:-1] if self._times is None else stretch_starts(self._labels)

    def _record_names(self, indices: Indices) -> Sequence[str] | None:
        return [shown_label(label) for label in self._labels[indices]] if self._labels_are_names else None

    @functools.cached_property
    def _labels(self) -> Any:
        """An array with each row's label, if they have any."""
        return self._times and np.concatenate([it.read(slice(0, it.shape[0]), ()) for it in self._times])

    @functools.cached_property
    def _labels_are_names(self) -> bool:
        """Numbers may merely count the rows, and change when one is deleted."""
        if (labels := self._labels) is None or not len(labels) or not (are_dates(labels) or isinstance(labels[0], str)):
            return False
        return len(set(labels.tolist())) == len(labels)

    def _no_rows(self, name: str) -> np.ndarray:
        key, path = self._fields[name]
        return _within(np.empty((0, *self._arrays[key].shape[1:]), self._arrays[key].dtype), path)


def fields_in(dtypes: Mapping[str, np.dtype[Any]]) -> dict[str, tuple[str, tuple[str, ...]]]:
    """Each field's array, and its path in that array's compound type."""
    return {
        name: (key, path)
        for key, dtype in dtypes.items()
        for name, path in _members(dtype, "" if key == LONE and dtype.names else key, ())
    }


def keyed(shapes: Mapping[str, Any], keys: Sequence[str] | None, where: str) -> list[str]:
    """The arrays to read, given the shape of each. A key stands for an array, or for every array in a group."""
    names = list(shapes) if keys is None else []
    for key in [keys] if isinstance(keys, str) else keys or ():
        if not (under := [name for name in shapes if f"{name}/".startswith(f"{key}/")]):
            raise ValueError(f"keys= names {key!r}, but {where} has {_listing(shapes)}")
        names += under
    return names


def chosen(shapes: Mapping[str, Any], keys: Sequence[str] | None, where: str) -> list[str]:
    """As `keyed`, for arrays that must have equally many rows."""
    names = keyed(shapes, keys, where)
    counts = {shapes[name][0] if shapes[name] else None for name in names}
    if len(counts) != 1 or counts == {None}:
        raise LoaderError(
            f"{where} has {_listing(shapes)}. Records need arrays with equally many rows: choose them with group= or "
            "keys=. If each group or file is one record, say so with records="
        )
    return names


def _listing(shapes: Mapping[str, Any]) -> str:
    listing = ", ".join(f"{name} {shape}" for name, shape in list(shapes.items())[:20]) or "no arrays"
    return listing + f" and {len(shapes) - 20:,} more" * (len(shapes) > 20)


def no_group(group: str, where: str, members: Sequence[str]) -> ValueError:
    return ValueError(f"{where} has no group {group!r}. It holds {', '.join(sorted(members)[:20]) or 'no groups'}")


def field_kind(rows: np.ndarray) -> Kind:
    # h5py says in the dtype what its objects are: `str`, `bytes`, or arrays of some dtype.
    held = str if rows.dtype.kind == "T" else dict(rows.dtype.metadata or {}).get("vlen")
    if held is None or rows.ndim > 1:
        return _kind(rows)
    return kind_of(held() if isinstance(held, type) else np.empty(0, held))


def as_column(rows: np.ndarray) -> Column:
    return rows.tolist() if rows.dtype.kind in "OT" else _column(rows)
