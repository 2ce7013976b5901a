"""One array onto one device. All use of JAX's private API is in this file."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import make_single_device_sharding


def put(array: Any, sharding: Any, *, committed: bool) -> jax.Array:
    """`jax.device_put` to a single-device sharding, without the dispatch that costs more than a small batch does."""
    if type(array) is np.ndarray and (direct := _direct_route()):
        aval, devices = _arguments(array.shape, array.dtype, sharding, jax.enable_x64.value)
        if aval.dtype == array.dtype:
            return direct(aval, sharding, [array], devices, committed)
    if not committed and isinstance(array, jax.Array) and array.committed and array.devices() == sharding.device_set:
        # Left so, a decoded image would pin a jitted step to its device, where the label beside it would not.
        if direct := _direct_route():
            aval, devices = _arguments(array.shape, array.dtype, sharding, jax.enable_x64.value)
            return direct(aval, sharding, [array], devices, False)
        array = np.asarray(array)
    return jax.device_put(array, sharding if committed else None)


@functools.lru_cache(maxsize=1024)
def _arguments(shape: tuple[int, ...], dtype: np.dtype[Any], sharding: Any, x64: bool) -> tuple[Any, list[Any]]:
    return jax.core.ShapedArray(shape, jax.dtypes.canonicalize_dtype(dtype)), list(sharding.device_set)


@functools.cache
def _direct_route() -> Callable[..., jax.Array] | None:
    """The function in which `device_put` ends, if this JAX has it and it gives the same array."""
    try:
        from jax._src.interpreters.pxla import batched_device_put

        probe, device = np.arange(6, dtype=np.int32).reshape(2, 3), jax.local_devices()[0]
        sharding = make_single_device_sharding(device)
        aval, devices = _arguments(probe.shape, probe.dtype, sharding, False)
        ours = batched_device_put(aval, sharding, [probe], devices, True)
        with jax.ensure_compile_time_eval():
            theirs = jax.device_put(probe, sharding)
        alike = (ours.aval, ours.sharding, ours.committed) == (theirs.aval, theirs.sharding, True)
        return batched_device_put if alike and np.array_equal(jax.device_get(ours), probe) else None
    except Exception:
        return None
