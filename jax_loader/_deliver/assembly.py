"""Puts the pieces that a host has made on its devices, as one global array for each field."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import make_single_device_sharding

from jax_loader._base.columns import Indices, empty_aligned
from jax_loader._base.conversion import ragged
from jax_loader._base.errors import FieldError
from jax_loader._deliver.transfer import put
from jax_loader._plan.layout import Placement


class Piece(NamedTuple):
    """Some rows of the global batch, in rising order. Rows that no piece holds are delivered as zeros."""

    rows: Indices
    arrays: dict[str, Any]  # Of NumPy, or of JAX on some device.


class _Cut(NamedTuple):
    rest: tuple[slice, ...]  # The axes after the rows, or nothing if they are whole.
    targets: dict[Any, Any]  # By the device that holds it.


def deliver(pieces: Sequence[Piece], size: int, placement: Placement) -> dict[str, jax.Array]:
    """Involves no other host, so it is safe on a background thread."""
    first = pieces[0]
    if len(pieces) == 1 and len(first.rows) == size and not placement.committed:
        return {name: put(array, placement.default, committed=False) for name, array in first.arrays.items()}
    for piece in pieces:
        if piece.arrays.keys() != first.arrays.keys():
            uneven = sorted(piece.arrays.keys() ^ first.arrays.keys())
            raise FieldError(
                f"Only some records have the fields {uneven}. Use .select to keep those that all have, "
                'or mix(missing="zeros")'
            )
    return {
        name: _field(name, [(piece.rows, piece.arrays[name]) for piece in pieces], size, placement)
        for name in first.arrays
    }


def on_host(pieces: Sequence[Piece], name: str, held: Indices) -> np.ndarray:
    """One field of the rows that this host holds, in NumPy. Padding is zero, or `None` among objects."""
    parts = [(held.searchsorted(rows), np.asarray(arrays[name])) for rows, arrays in pieces if name in arrays]
    forms = {(array.dtype, array.shape[1:]) for _, array in parts}
    dtype, shape = forms.pop() if len(forms) == 1 else (np.dtype(object), ())
    joined = (np.empty if dtype.hasobject else np.zeros)((len(held), *shape), dtype)
    for rows, array in parts:
        joined[rows] = np.fromiter(array, object, len(array)) if forms else array
    return joined


def _field(name: str, parts: list[tuple[Indices, Any]], size: int, placement: Placement) -> jax.Array:
    shape = (size, *parts[0][1].shape[1:])
    for _, array in parts:
        if array.shape[1:] != shape[1:]:
            raise ragged(name, shape[1:], array.shape[1:])
    if not placement.committed:
        return put(_block(parts, range(size), None), placement.default, committed=False)
    sharding = placement.sharding(name, len(shape))
    holders = {device for _, array in parts if isinstance(array, jax.Array) for device in array.devices()}
    shards, whole = [], {_as_range(own): array for own, array in parts}
    for rows, cuts in _shards(name, sharding, shape).items():
        # Rows are joined once, on a device that has made some, and replicas copy from device to device.
        if (block := whole.get(rows)) is None:
            block = _block(parts, rows, _nearest([device for _, targets in cuts for device in targets], holders))
        for rest, targets in cuts:
            home = _nearest(list(targets), holders)
            shard = put(block[(slice(None), *rest)] if rest else block, targets[home], committed=True)
            shards += [shard, *(jax.device_put(shard, to) for device, to in targets.items() if device != home)]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def _as_range(rows: Indices) -> range | None:
    span = range(rows.item(0), rows.item(-1) + 1) if len(rows) else None
    return span if span and len(span) == len(rows) else None


def _nearest(devices: list[Any], holders: set[Any]) -> Any:
    return next(filter(holders.__contains__, devices), devices[0])


@functools.lru_cache(maxsize=256)
def _shards(name: str, sharding: Any, shape: tuple[int, ...]) -> dict[range, list[_Cut]]:
    """The distinct shards on this host, by their rows."""
    try:
        indices = sharding.addressable_devices_indices_map(shape)
        sharding.shard_shape(shape)
    except ValueError as error:
        raise FieldError(
            f"The field {name!r} has the shape {shape}, which {getattr(sharding, 'spec', sharding)} cannot divide. "
            "Change its size, or give it a sharding of its own in a dict by field"
        ) from error
    groups: dict[tuple[range, ...], list[Any]] = {}
    for device, index in indices.items():
        groups.setdefault(tuple(range(size)[part] for size, part in zip(shape, index, strict=True)), []).append(device)
    shards: dict[range, list[_Cut]] = {}
    for (rows, *rest), devices in groups.items():
        slices = () if tuple(map(len, rest)) == shape[1:] else tuple(slice(axis.start, axis.stop) for axis in rest)
        targets = {device: make_single_device_sharding(device, memory_kind=sharding.memory_kind) for device in devices}
        shards.setdefault(rows, []).append(_Cut(slices, targets))
    return shards


def _block(parts: list[tuple[Indices, Any]], rows: range, device: Any) -> Any:
    """Consecutive rows. No copy is made where one piece holds them all."""
    found = []
    for own, array in parts:
        start, stop = own.searchsorted((rows.start, rows.stop)).tolist()
        if start < stop:
            part = array if stop - start == len(own) else _cut(array, start, stop)
            found.append((own[start:stop] - rows.start, part))
    if len(found) == 1 and len(found[0][0]) == len(rows):
        return found[0][1]
    shape, dtype = (len(rows), *parts[0][1].shape[1:]), np.result_type(*(array.dtype for _, array in parts))
    if any(isinstance(array, jax.Array) for _, array in found):
        return _joined_on(device, sorted(found, key=lambda part: part[0][0]), len(rows))
    block = empty_aligned(shape, jax.dtypes.canonicalize_dtype(dtype))
    if sum(len(own) for own, _ in found) < len(rows):
        block[...] = 0
    for own, array in found:
        block[own] = array
    return block


def _joined_on(device: Any, parts: list[tuple[Indices, Any]], count: int) -> jax.Array:
    joined = jnp.concatenate(jax.device_put([array for _, array in parts], device))
    rows = np.concatenate([own for own, _ in parts])
    if np.array_equal(rows, np.arange(count)):
        return joined
    # A gather compiles once for each set of sizes, wherever the gaps are.
    source = np.full(count, len(rows), np.int32)
    source[rows] = np.arange(len(rows))
    return joined.at[source].get(mode="fill", fill_value=0)


def _cut(array: Any, start: int, stop: int) -> Any:
    return array[start:stop] if isinstance(array, np.ndarray) else jax.lax.slice_in_dim(array, start, stop)
