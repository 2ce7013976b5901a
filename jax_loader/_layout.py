"""The layout layer: which rows of a global batch this host holds, and on which devices."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from jax_loader._base.columns import Indices

_BATCH_AXES = ("replica", "data", "batch", "dp", "fsdp")


class Lane(NamedTuple):
    """The rows that one pipeline makes. Each of the host's rows is in exactly one lane."""

    gpu: Any  # A JAX device, or `None` for the CPU.
    rows: Indices


class Placement:
    """The sharding of each field."""

    def __init__(self, sharding: Sharding | Mapping[str, Sharding] | None) -> None:
        self.by_field = dict(sharding) if isinstance(sharding, Mapping) else {}
        # Without a sharding, arrays stay uncommitted, so that `jit` may move them to wherever the model is.
        self.committed = sharding is not None or jax.config.jax_default_device is not None
        if sharding is None:
            if jax.process_count() > 1:
                raise ValueError(
                    f"This job has {jax.process_count()} processes, so the loader must know how a batch is spread over them. "
                    'Pass sharding=NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), PartitionSpec("data"))'
                )
            device = jax.config.jax_default_device
            sharding = SingleDeviceSharding(
                device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]
            )
        # Fields that a dict leaves out have their rows spread as widely as any that it names.
        widest = max(self.by_field.values(), key=_row_shards, default=None)
        self.default: Any = sharding if widest is None else _for_rank(widest, 1)
        self.shardings: list[Any] = [self.default, *self.by_field.values()]
        self.devices = sorted({d for own in self.shardings for d in own.addressable_devices}, key=lambda d: d.id)
        self.gpus = [device for device in self.devices if _is_nvidia(device)]
        self._lanes: dict[int, tuple[Indices, list[Lane]]] = {}

    def sharding(self, field: str, rank: int) -> Any:
        return _for_rank(self.by_field.get(field, self.default), rank)

    def share(self, size: int) -> tuple[Indices, list[Lane]]:
        """This host's rows of a batch of `size`, in order and read-only, and the lanes that make them."""
        if size not in self._lanes:
            check_divides(self.shardings, size, "A batch")
            held = [(device, rows) for own in self.shardings for device, rows in _rows_by_device(own, size).items()]
            self._lanes[size] = _divide(held, self.gpus)
        return self._lanes[size]


def _divide(held: list[tuple[Any, range]], gpus: list[Any]) -> tuple[Indices, list[Lane]]:
    edges = sorted({edge for _, rows in held for edge in (rows.start, rows.stop)})
    by_gpu: dict[Any, list[Indices]] = {}
    for start, stop in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        holders = [(len(rows), device) for device, rows in held if start in rows]
        if holders:
            # Decode on the GPU that needs these rows most particularly. Replicas take turns.
            closest = [device for size, device in holders if size == min(size for size, _ in holders)]
            gpu = min(closest, key=lambda device: sum(map(len, by_gpu.get(device, ())))) if gpus else None
            by_gpu.setdefault(gpu, []).append(np.arange(start, stop))
    lanes = [Lane(gpu, np.concatenate(runs)) for gpu, runs in by_gpu.items()]
    if not lanes:
        raise ValueError(f"The sharding has no device of process {jax.process_index()}. Use a mesh of jax.devices()")
    rows = lanes[0].rows if len(lanes) == 1 else np.sort(np.concatenate([lane.rows for lane in lanes]))
    rows.flags.writeable = False
    return rows, lanes


def _is_nvidia(device: Any) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


def checked_sharding(sharding: Any) -> Any:
    """The `sharding` argument, or else one that follows the active mesh, or else `None`."""
    if sharding is None:
        mesh = None if jax.sharding.get_abstract_mesh().empty else jax.sharding.get_mesh()
        if mesh is None:
            return None
        axes = tuple(name for name in mesh.axis_names if name in _BATCH_AXES) or mesh.axis_names[:1]
        return NamedSharding(mesh, PartitionSpec(axes if len(axes) > 1 else axes[0]))
    given = list(sharding.values()) if isinstance(sharding, Mapping) else [sharding]
    if not given or not all(isinstance(own, Sharding) for own in given):
        raise TypeError(
            f"sharding must be a jax.sharding.Sharding, or a dict of them by field, not {sharding!r:.100}. "
            'For example: NamedSharding(mesh, PartitionSpec("data"))'
        )
    return sharding


def check_divides(sharding: Any, size: int, what: str, fix: str = "") -> None:
    given = (
        sharding.values() if isinstance(sharding, Mapping) else sharding if isinstance(sharding, list) else [sharding]
    )
    shards = math.lcm(*(_row_shards(own) for own in given))
    if size % shards:
        nearest = [str(rows) for rows in (size - size % shards, size + -size % shards) if rows]
        fix = fix or f"Use a multiple of {shards}, such as {' or '.join(nearest)}"
        raise ValueError(f"{what} of {size} rows cannot be split evenly over the sharding's {shards} shards. {fix}")


@functools.lru_cache(maxsize=256)
def _for_rank(sharding: Any, rank: int) -> Any:
    """One sharding serves `(batch, sequence)` tokens and `(batch,)` labels alike."""
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > rank:
        return sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:rank]))
    return sharding


def _row_shards(sharding: Any) -> int:
    devices = len(sharding.device_set)
    return devices // _for_rank(sharding, 1).shard_shape((devices,))[0]


def _rows_by_device(sharding: Any, size: int) -> dict[Any, range]:
    indices = _for_rank(sharding, 1).addressable_devices_indices_map((size,))
    return {device: range(size)[index[0]] for device, index in indices.items()}
