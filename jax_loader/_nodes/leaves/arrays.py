"""`from_arrays`: rows of arrays in memory, mapped from disk, in chunked storage, or on a device."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_loader._base.columns import Columns, Indices, Kind, Wanted, empty_aligned, kind_of
from jax_loader._base.errors import FieldError
from jax_loader._base.jax_settings import jax_settings
from jax_loader._base.nesting import flatten
from jax_loader._fingerprint.data import Data, InMemory
from jax_loader._nodes.leaves.lazy_arrays import LazyArray
from jax_loader._nodes.leaves.leaf import Leaf
from jax_loader._nodes.leaves.reader import Reader, ReaderTraits
from jax_loader._nodes.leaves.stored_arrays import as_stored
from jax_loader._plan.facts import Facts, FieldFacts
from jax_loader._plan.scope import Scope, TraceScope
from jax_loader._state.cursor import Identity, digest


class ArrayReader(Reader):
    kind = "from_arrays"
    _lazy = False

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        if not isinstance(arrays, Mapping) or not all(isinstance(name, str) for name in arrays):
            raise TypeError(
                f'from_arrays takes a dict of arrays by name, such as {{"x": x}}, not {type(arrays).__name__}'
            )
        if not flatten(arrays):
            raise ValueError("from_arrays needs at least one array")
        self.arrays = {name: _as_array(name, value) for name, value in flatten(arrays).items()}
        lengths = {name: len(array) for name, array in self.arrays.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"from_arrays needs the same number of rows in every array, not {lengths}")
        self._length = next(iter(lengths.values()))
        self.is_lazy = any(isinstance(array, LazyArray) for array in self.arrays.values())
        largest = max(self.arrays.values(), key=lambda array: math.prod(array.shape[1:]) * array.dtype.itemsize)
        chunk_rows = largest.chunk_rows if isinstance(largest, LazyArray) and largest.chunk_rows > 1 else None
        self._traits = ReaderTraits(chunk_rows=chunk_rows, cheap_rereads=True)
        self._kinds = {name: _kind(array) for name, array in self.arrays.items()}

    def __len__(self) -> int:
        return self._length

    def identity(self) -> Identity:
        names = sorted(self.arrays)
        # Leaving out the width lets NumPy's int64 match the int32 that JAX made of it.
        forms = [f"{self.arrays[name].dtype.kind}{self.arrays[name].shape[1:]}" for name in names]
        return Identity(self._length, digest(*names), digest(*forms))

    def _depends_on(self) -> tuple[Any, ...]:
        return tuple(it if isinstance(it, Data) else InMemory(it) for _, it in sorted(self.arrays.items()))

    def _first_records(self, count: int) -> Reader | None:
        (reader := copy.copy(self))._length = count
        reader.arrays = {
            name: it.first_rows(count) if isinstance(it, LazyArray) else it[:count] for name, it in self.arrays.items()
        }
        return reader

    def fields(self) -> Mapping[str, Kind]:
        return self._kinds

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        take = _without_reading if self._lazy else _take
        return {name: take(self.arrays[name], indices) for name in wanted or self.arrays}

    def _with_lazy_rows(self) -> Reader:
        (reader := copy.copy(self))._lazy = True
        return reader


class ArrayLeaf(Leaf):
    reader: ArrayReader

    def __init__(self, reader: ArrayReader) -> None:
        super().__init__(reader, traceable=True)

    def facts(self) -> Facts:
        dtypes = {name: FieldFacts(dtype=array.dtype) for name, array in self.reader.arrays.items()}
        return super().facts().but(fields=dtypes)

    def fetch(self, scope: Scope, indices: Indices, wanted: Wanted) -> Columns:
        """Only chunked storage has bad records and passing faults."""
        return super().fetch(scope, indices, wanted) if self.reader.is_lazy else self.reader.read(indices, wanted)

    def trace(self, scope: TraceScope, offsets: jax.Array, wanted: Wanted) -> Columns:
        used = {name: array for name, array in self.reader.arrays.items() if wanted is None or name in wanted}
        loaded = {name: it.take(np.arange(len(it))) for name, it in used.items() if isinstance(it, LazyArray)}
        return scope.gather(scope.path, used | loaded, offsets)


def _as_array(name: str, value: Any) -> Any:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(f"from_arrays: {name!r} has masked values. Choose what they become with .filled(value)")
    if isinstance(value, list | tuple) and value and isinstance(value[0], bytes):
        return np.fromiter(value, object)  # NumPy's own bytes type drops trailing zeros.
    if stored := as_stored(value):
        return LazyArray(name, [stored], f"the array {name!r}", sampled_whole=4 << 20)  # As if it were loaded.
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError:
        raise ValueError(
            f"from_arrays: the rows of {name!r} differ in shape. Use from_sequence and .pad(length)"
        ) from None
    if not array.ndim:
        raise ValueError(f"from_arrays: {name!r} is a single {type(value).__name__}, not an array of rows")
    return array


def _kind(array: Any) -> Kind:
    if isinstance(array, LazyArray):
        array = array.take(np.arange(min(len(array), array.dtype == object)))
    return kind_of(array.flat[0] if array.dtype == object and array.size else array)


@jax.jit
def _take_on_device(array: jax.Array, indices: jax.Array) -> jax.Array:
    sharding = jax.typeof(array).sharding
    # On explicit axes, JAX must be told where rows from a sharded array go.
    whole = sharding.update(spec=jax.sharding.PartitionSpec()) if any(sharding.spec) else None
    return array.at[indices].get(mode="promise_in_bounds", out_sharding=whole)


def _without_reading(array: Any, indices: Indices) -> Any:
    """Views and unread rows, where there are any to give."""
    if isinstance(array, np.ndarray) and array.ndim > 2:
        return [array[index] for index in indices.tolist()]
    return (isinstance(array, LazyArray) and array.lazy_rows(indices)) or _take(array, indices)


def _take(array: Any, indices: Indices) -> Any:
    if isinstance(array, LazyArray):
        rows = array.take(indices)
        return rows.tolist() if rows.dtype.kind in "OUT" and rows.ndim == 1 else rows
    if not isinstance(array, np.ndarray):
        if not (array.is_fully_addressable or array.is_fully_replicated):
            raise FieldError(
                "from_arrays was given a JAX array that is split over hosts, and a host cannot read the others' rows. "
                "Give each host the whole array, in NumPy or replicated"
            )
        own = array if array.is_fully_addressable else array.addressable_data(0)
        with jax_settings(off_mesh=True):
            return _take_on_device(own, indices.astype(np.int32))
    if array.dtype.kind in "OUT" and array.ndim == 1:
        return array[indices].tolist()
    if array.ndim == 1 or not array.flags.c_contiguous or not array.flags.aligned or not array.dtype.isnative:
        return array[indices]  # `take` would first copy the whole of an irregular array.
    return array.take(indices, 0, empty_aligned((len(indices), *array.shape[1:]), array.dtype), "clip")
