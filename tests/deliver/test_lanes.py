"""A loader with one DALI pipeline for each GPU: on CPU devices that stand in for GPUs, and on real ones."""

import types

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_loader as jl
from jax_loader._transform import tensors as outputs
from jax_loader._transform.runner import Runner
from jax_loader._transform.tensors import dense_output
from tests.deliver.shardings import KINDS, assert_placed, cpus, treat_as_gpus
from tests.support import numbers, write_photos

SOURCE = jl.from_arrays({"image": np.zeros((21, 8, 2), np.float32), "label": np.arange(21)}).shuffle()


def noisy(s):
    from nvidia.dali import fn

    return {"image": fn.noise.gaussian(s["image"]), "label": s["label"]}


def batches(source, size, steps, **options):
    with source.compiled(size, last_batch="pad", **options) as loader:
        return [batch for batch, _ in loader.iterate(loader.init(), steps)]


def stand_in(monkeypatch):
    """Runs each GPU's pipeline on the CPU and leaves its outputs on that device. Gives (ordinal, threads) for each."""
    made, by_ordinal = [], {device.local_hardware_id: device for device in cpus()}

    class OnCpu(Runner):
        def __init__(self, graph, capacity, threads, gpu):
            super().__init__(graph, capacity, threads, None)
            self.device = by_ordinal[gpu]
            made.append((gpu, threads))

        def run(self, *arguments):
            return [jax.device_put(dense_output("", output), self.device) for output in super().run(*arguments)]

    treat_as_gpus(monkeypatch, cpus())
    monkeypatch.setattr("jax_loader._transform.graph_executor.Runner", OnCpu)
    monkeypatch.setattr("jax_loader._transform.graph_executor.dense_output", lambda name, output: output)
    return made


@pytest.mark.parametrize("name", ["data", "model x data", "spatial", "interleaved", "some devices", "by field"])
def test_many_lanes_give_the_batches_of_one(name, monkeypatch):
    expected = batches(SOURCE, 16, 3, transform=noisy, sharding=KINDS["one device"](AxisType.Auto))
    made, sharding = stand_in(monkeypatch), KINDS[name](AxisType.Auto)
    for batch, plain in zip(
        batches(SOURCE, 16, 3, transform=noisy, sharding=sharding, threads=16), expected, strict=True
    ):
        assert_placed(batch, plain, sharding)
    assert made == ([(3, 8), (6, 8)] if name == "some devices" else [(ordinal, 2) for ordinal in range(8)])


@pytest.mark.parametrize("transform", [None, noisy])
def test_one_read_serves_every_gpu(transform, monkeypatch):
    (expected,) = batches(SOURCE, 16, 1, transform=transform)
    stand_in(monkeypatch)
    reader, sharding, sizes = type(SOURCE._node.upstream.reader), KINDS["interleaved"](AxisType.Auto), []
    read = reader.read
    monkeypatch.setattr(reader, "read", lambda self, rows, wanted: sizes.append(len(rows)) or read(self, rows, wanted))
    (batch,) = batches(SOURCE, 16, 1, transform=transform, sharding=sharding, prefetch=0)
    assert sizes == [16]
    assert_placed(batch, expected, sharding)


@pytest.mark.filterwarnings("ignore:Masked a bad record")
@pytest.mark.parametrize("fault", ["in the read", "in the transform"])
def test_many_lanes_name_and_mask_a_bad_record(fault, monkeypatch):
    def damaged(record):
        bad = record["label"] == 5
        return {**record, "image": None if bad else record["image"], "share": 1 // (not bad or "transform" in fault)}

    source, sharding = SOURCE.map(damaged), KINDS["interleaved"](AxisType.Auto)
    expected = batches(source, 16, 2, transform=noisy, on_error="mask", host=["origin"])
    stand_in(monkeypatch)
    found = batches(source, 16, 2, transform=noisy, on_error="mask", host=["origin"], sharding=sharding)
    assert sum(batch["valid"].sum() for batch in found) == 20
    for batch, plain in zip(found, expected, strict=True):
        assert batch.pop("origin").tolist() == plain.pop("origin").tolist()
        assert_placed(batch, plain, sharding)
    with pytest.raises(jl.RecordError) as caught:
        batches(source, 16, 2, transform=noisy, sharding=sharding)
    assert caught.value.origin.index == 5


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [P("data"), P()], ids=["rows", "replicated"])
def test_all_real_gpus_give_the_pixels_of_one(spec, tmp_path):
    gpus, source = jax.local_devices(), jl.read_images(write_photos(tmp_path, 21)).shuffle()
    sharding, options = NamedSharding(Mesh(np.array(gpus), ("data",)), spec), {"transform": jl.vision.train(16)}
    expected = batches(source, 4 * len(gpus), 8, **options)
    for batch, plain in zip(batches(source, 4 * len(gpus), 8, sharding=sharding, **options), expected, strict=True):
        assert_placed(batch, plain, sharding)


@pytest.mark.parametrize(("threads", "each"), [(4, 1), (400, 16)])
def test_a_gpus_pipeline_has_its_own_rows_and_bounded_threads(threads, each, monkeypatch):
    stand_in(monkeypatch)
    sharding = jax.NamedSharding(jax.sharding.Mesh(cpus(), "data"), jax.P("data"))
    loader = numbers(64).compiled(24, transform=lambda s: {"x": s["x"] + 1}, sharding=sharding, threads=threads)
    assert loader.step(loader.init())[0]["x"].tolist() == list(range(1, 25))
    runners = loader._compiled.opened().delivery.work.executor._transforms[None]._pipelines._runners.values()
    assert [(runner._capacity, runner._threads) for runner in runners] == [(3, each)] * 8


def test_with_no_sharding_what_a_gpu_made_is_placed_like_the_rest(monkeypatch):
    stand_in(monkeypatch)
    loader = numbers(8).compiled(4, transform=lambda s: {"made": s["x"] + 1, "passed": s["x"]})
    batch, _ = loader.step(loader.init())
    assert [array.committed for array in batch.values()] == [False, False]
    assert batch["made"].tolist() == [1, 2, 3, 4]


def test_a_gpu_output_is_copied_and_never_exported_by_dlpack(monkeypatch):
    """Dropping a capsule would synchronise the device. Only a GPU can run the import itself."""
    tensor = types.SimpleNamespace(dtype="UINT8", __cuda_array_interface__={"data": (1, False)}, __dlpack__=pytest.fail)
    seen, result = [], jax.numpy.zeros(1)
    monkeypatch.setattr(jax.numpy, "array", lambda view, copy: seen.append((vars(view), copy)) or result)
    assert outputs._from_gpu("x", tensor) is result
    assert seen == [({"__cuda_array_interface__": {"data": (1, False)}}, True)]
