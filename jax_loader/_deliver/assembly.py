"""Puts the pieces that a host has made on its devices, as one global array for each field."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_loader._base.columns import Indices, empty_aligned
from jax_loader._base.errors import FieldError
from jax_loader._layout import Placement
from jax_loader._read.conversion import ragged


class Piece(NamedTuple):
    """Some rows of the global batch, in rising order. Rows that no piece holds are delivered as zeros."""

    rows: Indices
    arrays: Mapping[str, Any]  # Of NumPy, or of JAX on some device.


def deliver(pieces: Sequence[Piece], size: int, placement: Placement) -> dict[str, jax.Array]:
    """Involves no other host, so it is safe on a background thread."""
    first = pieces[0]
    if len(pieces) == 1 and len(first.rows) == size and not placement.committed:
        return {name: jax.device_put(array) for name, array in first.arrays.items()}
    for piece in pieces:
        if piece.arrays.keys() != first.arrays.keys():
            uneven = sorted(piece.arrays.keys() ^ first.arrays.keys())
            raise FieldError(f"Only some records have the fields {uneven}. Use .select to keep those that all have")
    return {
        name: _field(name, [(piece.rows, piece.arrays[name]) for piece in pieces], size, placement)
        for name in first.arrays
    }


def _field(name: str, parts: list[tuple[Indices, Any]], size: int, placement: Placement) -> jax.Array:
    shape = (size, *parts[0][1].shape[1:])
    for _, array in parts:
        if array.shape[1:] != shape[1:]:
            raise ragged(name, shape[1:], array.shape[1:])
    if not placement.committed:
        return jax.device_put(_block(parts, range(size), None))
    sharding = placement.sharding(name, len(shape))
    shards = []
    for rows, rest, devices in _shards(name, sharding, shape):
        # A replica that already holds the rows goes first, and the others copy from it.
        holders = {device for _, array in parts if isinstance(array, jax.Array) for device in array.devices()}
        home, *replicas = sorted(devices, key=lambda device: device not in holders)
        block = _block(parts, rows, home)
        shard = jax.device_put(block[(slice(None), *rest)] if rest else block, home)
        shards += [shard, *(jax.device_put(shard, device) for device in replicas)]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


@functools.lru_cache(maxsize=256)
def _shards(name: str, sharding: Any, shape: tuple[int, ...]) -> list[tuple[range, tuple[slice, ...], list[Any]]]:
    """Each distinct shard on this host: its rows, its other axes if they are split, and the devices that hold it."""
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
    return [
        (rows, () if tuple(map(len, rest)) == shape[1:] else tuple(slice(r.start, r.stop) for r in rest), devices)
        for (rows, *rest), devices in groups.items()
    ]


def _block(parts: list[tuple[Indices, Any]], rows: range, device: Any) -> Any:
    """Consecutive rows. No copy is made where one piece holds them all."""
    found = []
    for own, array in parts:
        start, stop = own.searchsorted((rows.start, rows.stop)).tolist()
        if start < stop:
            found.append(
                (own[start:stop] - rows.start, array if stop - start == len(own) else _cut(array, start, stop))
            )
    if len(found) == 1 and len(found[0][0]) == len(rows):
        return found[0][1]
    shape, dtype = (len(rows), *parts[0][1].shape[1:]), np.result_type(*(array.dtype for _, array in parts))
    if any(isinstance(array, jax.Array) for _, array in found):
        # Gathering from a concatenation compiles once for each set of sizes, wherever the gaps are.
        arrays = [np.zeros((1, *shape[1:]), dtype), *(array for _, array in found)]
        source = np.zeros(len(rows), np.int32)
        source[np.concatenate([own for own, _ in found])] = 1 + np.arange(sum(len(own) for own, _ in found))
        with jax.set_mesh(None):
            return jnp.concatenate(jax.device_put(arrays, device))[source]
    block = empty_aligned(shape, jax.dtypes.canonicalize_dtype(dtype))
    if sum(len(own) for own, _ in found) < len(rows):
        block[...] = 0
    for own, array in found:
        block[own] = array
    return block


def _cut(array: Any, start: int, stop: int) -> Any:
    if isinstance(array, np.ndarray):
        return array[start:stop]
    with jax.set_mesh(None):
        return jax.lax.slice_in_dim(array, start, stop)
