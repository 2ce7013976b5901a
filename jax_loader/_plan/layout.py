"""Which rows of a global batch this host holds, and on which devices."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from jax_loader._base.columns import Indices
from jax_loader._base.nesting import flatten, setting_for

_BATCH_AXES = ("replica", "data", "batch", "dp", "fsdp")
_MODEL_AXES = ("model", "tensor", "mp", "tp", "expert", "stage", "sequence", "seq", "context")


class Lane(NamedTuple):
    """The rows that one pipeline makes. Each of the host's rows is in exactly one lane."""

    gpu: Any  # A JAX device, or `None` for the CPU.
    rows: Indices


class Placement:
    """The sharding of each field."""

    def __init__(self, sharding: Sharding | Mapping[str, Sharding] | None) -> None:
        self.by_field = flatten(sharding) if isinstance(sharding, Mapping) else {}
        # Without a sharding, arrays stay uncommitted, so that `jit` may move them to wherever the model is.
        self.committed = sharding is not None or jax.default_device.value is not None
        if sharding is None:
            if jax.process_count() > 1:
                raise ValueError(
                    f"This job has {jax.process_count()} processes, so the loader must know how a batch is spread. "
                    'Make mesh = jax.make_mesh((jax.device_count(),), ("data",)) and pass '
                    'sharding=NamedSharding(mesh, PartitionSpec("data")), or compile the loader under jax.set_mesh'
                )
            device = jax.default_device.value
            device = device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]
            sharding = make_single_device_sharding(device)
        # Fields that a dict leaves out have their rows spread as widely as any that it names.
        widest = max(self.by_field.values(), key=_row_shards, default=None)
        self.default: Any = sharding if widest is None else _for_rank(widest, 1)
        self.shardings: list[Any] = [self.default, *self.by_field.values()]
        self.devices = sorted({d for own in self.shardings for d in own.addressable_devices}, key=lambda d: d.id)
        self.gpus = [device for device in self.devices if _is_nvidia(device)]
        self._lanes: dict[int, tuple[Indices, list[Lane]]] = {}

    def sharding(self, field: str, rank: int) -> Any:
        return _for_rank(setting_for(self.by_field, field, self.default), rank)

    def everywhere(self, array: Any) -> jax.Array:
        """A copy on each device that holds rows, made without communication between hosts."""
        if not self.committed:
            return jax.numpy.asarray(array)
        if isinstance(array, jax.Array) and array.sharding.device_set == self.default.device_set:
            return array
        return jax.make_array_from_callback(array.shape, _for_rank(self.default, 0), lambda _: array)

    def share(self, size: int) -> tuple[Indices, list[Lane]]:
        """This host's rows of a batch of `size`, in order and read-only, and the lanes that make them."""
        if size not in self._lanes:
            check_divides(self.shardings, size, "A batch")
            held = [(device, rows) for own in self.shardings for device, rows in _rows_by_device(own, size).items()]
            self._lanes[size] = _divide(held, self.gpus)
        return self._lanes[size]


def _divide(held: list[tuple[Any, range]], gpus: list[Any]) -> tuple[Indices, list[Lane]]:
    edges = sorted({edge for _, rows in held for edge in (rows.start, rows.stop)})
    runs: dict[Any, list[Indices]] = {gpu: [] for gpu in gpus or [None]}
    for start, stop in itertools.pairwise(edges):
        if holders := [(device, len(rows)) for device, rows in held if start in rows]:
            # Replicas take turns, so that no GPU's decoder or share of the threads stands idle.
            takers = sorted(_closest(holders, gpus), key=lambda gpu: sum(map(len, runs[gpu])))
            for gpu, run in zip(takers, np.array_split(np.arange(start, stop), len(takers)), strict=True):
                runs[gpu].append(run)
    lanes = [Lane(gpu, np.concatenate(own)) for gpu, own in runs.items() if any(map(len, own))]
    if not lanes:
        raise ValueError(f"The sharding has no device of process {jax.process_index()}. Use a mesh of jax.devices()")
    rows = lanes[0].rows if len(lanes) == 1 else np.sort(np.concatenate([lane.rows for lane in lanes]))
    rows.flags.writeable = False
    return rows, lanes


def _closest(holders: list[tuple[Any, int]], gpus: list[Any]) -> list[Any]:
    """The GPUs that need some rows most particularly: those that hold them in the smallest shard."""
    fewest = min((size for device, size in holders if device in gpus), default=None)
    return [gpu for gpu in gpus if fewest is None or (gpu, fewest) in holders] or [None]


def _is_nvidia(device: Any) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


def checked_sharding(sharding: Any) -> Any:
    """The `sharding` argument, or else one that follows the active mesh, or else `None`."""
    if sharding is None:
        return None if jax.sharding.get_abstract_mesh().empty else _over_active_mesh()
    sharding = flatten(sharding) if isinstance(sharding, Mapping) else sharding
    given = list(sharding.values()) if isinstance(sharding, Mapping) else [sharding]
    if not given or not all(isinstance(own, Sharding) for own in given):
        raise TypeError(
            f"sharding must be a jax.sharding.Sharding, or a dict of them by field, not {sharding!r:.100}. "
            'For example: NamedSharding(mesh, PartitionSpec("data"))'
        )
    return sharding


def _over_active_mesh() -> NamedSharding:
    try:
        mesh = jax.sharding.get_mesh()
    except ValueError:
        raise ValueError(
            "JAX hides the active mesh's devices under jit. Call loader.init() once outside it, or pass sharding="
        ) from None
    named = [name for name in mesh.axis_names if name in _BATCH_AXES]
    axes = named or [name for name in mesh.axis_names if name not in _MODEL_AXES][:1]
    return NamedSharding(mesh, PartitionSpec(tuple(axes)) if len(axes) > 1 else PartitionSpec(*axes))


def check_divides(sharding: Any, size: int, what: str, fix: str = "") -> None:
    listed = sharding if isinstance(sharding, list) else [sharding]
    given = sharding.values() if isinstance(sharding, Mapping) else listed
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
