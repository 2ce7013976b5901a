"""Every kind of sharding that a loader must serve, on 8 devices."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

INTERLEAVED = (5, 0, 7, 2, 1, 4, 3, 6)


def cpus():
    devices = jax.devices("cpu")
    if len(devices) < 8:
        pytest.skip("needs JAX_NUM_CPU_DEVICES=8")
    return devices[:8]


def mesh(order=range(8), kind=AxisType.Auto, **axes):
    devices = np.array([cpus()[at] for at in order]).reshape(tuple(axes.values()))
    return Mesh(devices, tuple(axes), axis_types=(kind,) * len(axes))


def _by_field(kind):
    grid = mesh(kind=kind, data=4, model=2)
    return {"image": NamedSharding(grid, P("data", "model")), "label": NamedSharding(grid, P())}


KINDS = {
    "data": lambda kind: NamedSharding(mesh(kind=kind, data=8), P("data")),
    "data x model": lambda kind: NamedSharding(mesh(kind=kind, data=4, model=2), P("data")),
    "model x data": lambda kind: NamedSharding(mesh(kind=kind, model=4, data=2), P("data")),
    "two batch axes": lambda kind: NamedSharding(mesh(kind=kind, a=2, b=2, model=2), P(("b", "a"))),
    "replicated": lambda kind: NamedSharding(mesh(kind=kind, data=8), P()),
    "sequence": lambda kind: NamedSharding(mesh(kind=kind, data=2, seq=4), P("data", "seq")),
    "sequence only": lambda kind: NamedSharding(mesh(kind=kind, seq=8), P(None, "seq")),
    "spatial": lambda kind: NamedSharding(mesh(kind=kind, data=2, h=2, w=2), P("data", "h", "w")),
    "interleaved": lambda kind: NamedSharding(mesh(INTERLEAVED, kind, model=2, data=4), P("data")),
    "some devices": lambda kind: NamedSharding(mesh((6, 3), kind, data=2), P("data")),
    "one device": lambda kind: make_single_device_sharding(cpus()[5]),
    "by field": _by_field,
}


def expected_sharding(sharding, name, rank):
    if isinstance(sharding, dict):
        sharding = sharding.get(name) or sharding["image"].update(spec=P("data"))
    return sharding.update(spec=P(*tuple(sharding.spec)[:rank])) if isinstance(sharding, NamedSharding) else sharding


def assert_placed(batch, expected, sharding):
    """Looks at each device's own buffer, since `np.asarray` reads only one replica."""
    assert batch.keys() == expected.keys()
    for name, array in batch.items():
        wanted = expected_sharding(sharding, name, array.ndim)
        assert array.sharding.is_equivalent_to(wanted, array.ndim), name
        indices = wanted.devices_indices_map(array.shape)
        assert {shard.device for shard in array.addressable_shards} == set(indices)
        for shard in array.addressable_shards:
            part = np.asarray(expected[name])[indices[shard.device]]
            np.testing.assert_array_equal(shard.data, part, err_msg=f"{name} on {shard.device}", strict=True)


def treat_as_gpus(monkeypatch, devices):
    monkeypatch.setattr("jax_loader._plan.layout._is_nvidia", lambda device: device in devices)
