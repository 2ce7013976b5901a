"""Loaders under `jax.set_mesh`. It is per thread, so batches made by the caller and by prefetch must agree."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

import jax_loader as jl
from tests.deliver.shardings import assert_placed, cpus, mesh
from tests.support import numbers

pytestmark = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])


@pytest.mark.parametrize(
    ("axes", "spec"),
    [
        ({"data": 8}, P("data")),
        ({"model": 2, "data": 4}, P("data")),
        ({"replica": 2, "fsdp": 2, "tensor": 2}, P(("replica", "fsdp"))),
        ({"model": 2, "x": 4}, P("x")),
        ({"x": 4, "y": 2}, P("x")),
        ({"model": 8}, P()),
    ],
)
def test_the_batch_goes_on_the_axes_named_for_it(kind, axes, spec):
    grid = mesh(kind=kind, **axes)
    with jax.set_mesh(grid), numbers(8).compiled(8) as loader:
        batch, _ = loader.step(loader.init())
    assert_placed(batch, {"x": np.arange(8, dtype=np.int32)}, NamedSharding(grid, spec))


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("home", [None, 3], ids=["numpy", "jax"])
def test_padded_and_split_rows(kind, prefetch, home):
    grid, rows = mesh(kind=kind, data=4, seq=2), np.arange(20, dtype=np.int32).reshape(5, 4)
    source = jl.from_arrays({"x": rows if home is None else jax.device_put(rows, cpus()[home])})
    sharding = NamedSharding(grid, P("data", "seq"))
    expected = {"x": np.pad(rows, ((0, 3), (0, 0))), "valid": np.arange(8) < 5}
    with jax.set_mesh(grid), source.compiled(8, sharding=sharding, last_batch="pad", prefetch=prefetch) as loader:
        for batch, _ in loader.iterate(loader.init(), 8):
            assert_placed(batch, expected, sharding)


def test_a_mesh_that_is_set_between_compiling_and_first_use_is_followed(kind):
    grid = mesh(kind=kind, data=8)
    with numbers(8).compiled(8) as loader, numbers(8).compiled(6) as uneven, jax.set_mesh(grid):
        assert loader.step(loader.init())[0]["x"].sharding == NamedSharding(grid, P("data"))
        with pytest.raises(ValueError, match="multiple of 8"):
            uneven.init()


def test_a_loader_keeps_its_placement_when_a_mesh_is_set_later(kind):
    with numbers(8).compiled(8, prefetch=0) as loader:
        before, state = loader.step(loader.init())
        with jax.set_mesh(mesh(kind=kind, data=8)):
            assert loader.step(state)[0]["x"].sharding == before["x"].sharding


def test_a_sharding_overrides_the_mesh(kind):
    sharding = make_single_device_sharding(cpus()[4])
    with jax.set_mesh(mesh(kind=kind, data=8)), numbers(6).compiled(6, sharding=sharding, prefetch=0) as loader:
        assert_placed(loader.step(loader.init())[0], {"x": np.arange(6, dtype=np.int32)}, sharding)


def test_a_step_function_and_a_jax_transform_run_under_the_mesh(kind):
    def step(key):
        key, draw = jax.random.split(key)
        return {"x": jax.random.uniform(draw, (2,))}, key

    def batches(jit):
        source = jl.from_step(lambda key: key, step, jit=jit)
        with source.compiled(8, jax_transform=lambda batch, key: {"x": batch["x"][::-1]}, prefetch=0) as loader:
            return [batch for batch, _ in loader.iterate(loader.init(), 2)]

    grid = mesh(kind=kind, data=8)
    for jit in (False, True):
        expected = batches(jit)
        with jax.set_mesh(grid):
            found = batches(jit)
        for batch, plain in zip(found, expected, strict=True):
            assert_placed(batch, plain, NamedSharding(grid, P("data")))


def test_a_traced_step_follows_the_mesh_once_the_loader_has_seen_it(kind):
    grid = mesh(kind=kind, data=8)
    with numbers(16).compiled(8) as loader, jax.set_mesh(grid):
        first_batch = jax.jit(lambda: loader.step(jax.tree.map(jax.numpy.asarray, loader.init()))[0])
        with pytest.raises(ValueError, match=r"Call loader.init\(\) once outside"):
            first_batch()
        loader.init()
        batch = first_batch()
    assert_placed(batch, {"x": np.arange(8, dtype=np.int32)}, NamedSharding(grid, P("data")))
