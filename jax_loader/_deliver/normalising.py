"""Normalises on the device the pixels that a host preset has left as uint8, so that a quarter of the bytes cross."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._plan.layout import Placement
from jax_loader._transform.graph import Normalisation


def feeds_accelerator(placement: Placement) -> bool:
    """Whether batches go to the memory of a GPU or a TPU."""
    in_memory = all(it.memory_kind in (None, "device") for it in (placement.default, *placement.by_field.values()))
    return in_memory and bool(placement.gpus or any(device.platform != "cpu" for device in placement.devices))


def normalised(pixels: jax.Array, how: Normalisation, real: Indices | None) -> jax.Array:
    """Rows that are not among the `real` ones, if those are given, stay zero.

    It takes one shard at a time. That involves no other host, so it is safe on a background thread.
    """
    shards = []
    for shard in pixels.addressable_shards:
        rows, *_, channels = shard.index
        own = Normalisation(how.mean[channels], how.scale[channels], how.dtype)
        with jax.default_device(shard.device):
            kept = None if real is None else jax.device_put(np.isin(np.arange(len(pixels))[rows], real))
            shards.append(_normalised(shard.data, own, kept))
    if not pixels.committed:
        return shards[0]
    return jax.make_array_from_single_device_arrays(pixels.shape, pixels.sharding, shards)


@functools.partial(jax.jit, static_argnums=1)
def _normalised(pixels: jax.Array, how: Normalisation, kept: jax.Array | None) -> jax.Array:
    # The barrier keeps XLA from folding the constants together, which would round unlike the host.
    mean, scale = jax.lax.optimization_barrier(tuple(jnp.array(it, jnp.float32) for it in (how.mean, how.scale)))
    values = (pixels.astype(jnp.float32) - mean.reshape(_along_last(pixels))) * scale.reshape(_along_last(pixels))
    if kept is not None:
        values = jnp.where(kept.reshape(_along_last(pixels)[::-1]), values, 0)
    return values.astype(how.dtype)


def _along_last(array: jax.Array) -> tuple[int, ...]:
    return *[1] * (array.ndim - 1), -1
