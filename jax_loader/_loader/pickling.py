"""Sources and loaders hold users' lambdas, which only cloudpickle can send to another process."""

import io
from collections.abc import Callable
from typing import Any

import cloudpickle
import jax
import numpy as np
from jax.sharding import Mesh


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, jax.Device):
            return _device, (value.platform, value.id)
        if isinstance(value, Mesh):
            return _mesh, (list(value.devices.flat), value.devices.shape, value.axis_names, value.axis_types)
        return super().reducer_override(value)


def _device(platform: str, number: int) -> Any:
    for device in jax.devices(platform):
        if device.id == number:
            return device
    raise ValueError(
        f"The loader's sharding uses {platform} device {number}, which this process lacks. Compile the source here"
    )


def _mesh(devices: list[Any], shape: tuple[int, ...], names: Any, types: Any) -> Mesh:
    return Mesh(np.array(devices).reshape(shape), names, types)


def reduced(build: Callable[..., Any], *contents: Any) -> tuple[Any, ...]:
    """For `__reduce__`: the object is `build(*contents)`."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(contents)
    return _rebuilt, (build, buffer.getvalue())


def _rebuilt(build: Callable[..., Any], data: bytes) -> Any:
    return build(*cloudpickle.loads(data))
