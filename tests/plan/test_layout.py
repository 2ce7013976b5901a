"""Which rows a host holds, and which GPU makes them. None of this needs DALI."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

from jax_loader._plan import layout as _layout
from jax_loader._plan.layout import Placement
from tests.deliver.shardings import INTERLEAVED, KINDS, cpus, mesh, treat_as_gpus
from tests.support import numbers


def lanes_of(sharding, size):
    return {lane.gpu and lane.gpu.id: lane.rows.tolist() for lane in Placement(sharding).share(size)[1]}


@pytest.mark.parametrize("name", KINDS)
def test_the_cpu_has_one_lane(name):
    assert lanes_of(KINDS[name](AxisType.Auto), 16) == {None: list(range(16))}


@pytest.mark.parametrize("name", KINDS)
def test_every_gpu_makes_an_equal_share_of_rows_that_it_holds(name, monkeypatch):
    treat_as_gpus(monkeypatch, cpus())
    placement = Placement(KINDS[name](AxisType.Auto))
    rows, lanes = placement.share(16)
    assert rows.tolist() == sorted(np.concatenate([lane.rows for lane in lanes])) == list(range(16))
    assert [lane.gpu for lane in lanes] == placement.gpus == sorted(placement.default.device_set, key=lambda d: d.id)
    held = placement.sharding("image", 1).devices_indices_map((16,))
    for gpu, own in lanes:
        assert len(own) == 16 // len(lanes)
        assert set(own) <= set(range(16)[held[gpu][0]])


def test_lanes_follow_the_order_of_the_mesh(monkeypatch):
    treat_as_gpus(monkeypatch, cpus())
    sharding = NamedSharding(mesh(INTERLEAVED, data=8), P("data"))
    assert lanes_of(sharding, 8) == {device: [row] for row, device in enumerate(INTERLEAVED)}


def test_replicas_take_turns(monkeypatch):
    treat_as_gpus(monkeypatch, cpus())
    sharding = NamedSharding(mesh(range(4), data=2, model=2), P("data"))
    assert lanes_of(sharding, 6) == {0: [0, 1], 1: [2], 2: [3, 4], 3: [5]}
    assert lanes_of(sharding, 2) == {0: [0], 2: [1]}


def test_a_field_kept_on_the_cpu_gets_no_lane_beside_gpus(monkeypatch):
    treat_as_gpus(monkeypatch, cpus()[:2])
    by_field = {
        "image": make_single_device_sharding(cpus()[1]),
        "label": NamedSharding(mesh((6, 7), data=2), P("data")),
    }
    assert lanes_of(by_field, 4) == {1: [0, 1, 2, 3]}


@pytest.mark.parametrize(
    ("platform", "version", "expected"),
    [("gpu", "PJRT C API\ncuda 12090", True), ("gpu", "PJRT C API\nrocm 60342", False), ("tpu", "TFRT TPU", False)],
)
def test_only_nvidia_gpus_run_dali(platform, version, expected):
    device = SimpleNamespace(platform=platform, client=SimpleNamespace(platform_version=version))
    assert _layout._is_nvidia(device) is expected


def test_the_default_device_is_taken_at_first_use():
    with numbers(4).compiled(4) as loader:
        with jax.default_device(cpus()[3]):
            state = loader.init()
        assert loader.step(state)[0]["x"].devices() == {cpus()[3]}


@pytest.mark.parametrize(
    ("name", "size", "working"),
    [("data", 20, (16, 24)), ("data", 3, (8,)), ("two batch axes", 6, (4, 8)), ("by field", 9, (8, 12))],
)
def test_an_uneven_batch_is_refused_when_compiled_with_sizes_that_work(name, size, working):
    sharding = KINDS[name](AxisType.Auto)
    with pytest.raises(ValueError, match=rf"{size} rows cannot be split.*such as {' or '.join(map(str, working))}$"):
        numbers(100).compiled(size, sharding=sharding)
    for size in working:
        assert Placement(sharding).share(size)[0].tolist() == list(range(size))


def test_an_uneven_partial_batch_is_refused_when_compiled():
    with pytest.raises(ValueError, match=r'last batch of 4 rows.*last_batch="pad"'):
        numbers(20).compiled(16, sharding=KINDS["data"](AxisType.Auto), last_batch="partial")


@pytest.mark.parametrize("wrong", [P("data"), "data", {}, {"x": None}])
def test_what_is_not_a_sharding_is_refused_with_an_example(wrong):
    with pytest.raises(TypeError, match=r"NamedSharding\(mesh"):
        numbers(8).compiled(8, sharding=wrong)


@pytest.mark.gpu
def test_each_real_gpu_has_a_lane_and_a_cuda_ordinal():
    gpus = jax.local_devices()
    lanes = Placement(NamedSharding(Mesh(np.array(gpus), ("data",)), P("data"))).share(2 * len(gpus))[1]
    assert [(lane.gpu, len(lane.rows)) for lane in lanes] == [(gpu, 2) for gpu in gpus]
    assert sorted(gpu.local_hardware_id for gpu in gpus) == list(range(len(gpus)))
    assert Placement(None).gpus == gpus[:1]
