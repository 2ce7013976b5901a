import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

import jax_loader as jl
from jax_loader._deliver import transfer

GRID = np.arange(24).reshape(4, 6)
ARRAYS = {
    **{dtype: GRID.astype(jnp.dtype(dtype)) for dtype in ("bool", "uint8", "int32", "bfloat16", "complex64")},
    "64 bits": GRID,
    "strided": GRID.astype(np.int32)[::-1, ::2],
    "Fortran": np.asfortranarray(GRID, np.float32),
    "empty": np.zeros((3, 0), np.int32),
}


@pytest.fixture
def probing_afresh():
    transfer._direct_route.cache_clear()
    yield
    transfer._direct_route.cache_clear()


@pytest.mark.parametrize("committed", [False, True])
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_it_gives_what_device_put_gives(array, x64, committed):
    sharding = make_single_device_sharding(jax.devices()[-1 if committed else 0])
    with jax.enable_x64(x64):
        ours = transfer.put(array, sharding, committed=committed)
        theirs = jax.device_put(array, sharding if committed else None)
    assert (ours.aval, ours.sharding, ours.committed) == (theirs.aval, theirs.sharding, theirs.committed)
    np.testing.assert_array_equal(ours, theirs)


def test_this_jax_has_the_direct_route(probing_afresh):
    assert transfer._direct_route() is not None


def test_a_jax_without_it_still_delivers(probing_afresh, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr("jax._src.interpreters.pxla.batched_device_put")
        assert transfer._direct_route() is None
    loader = jl.from_arrays({"x": GRID}).compiled(4)
    np.testing.assert_array_equal(loader.step(loader.init())[0]["x"], GRID)


def _noise(key):
    return {"x": jax.random.normal(key)}, jax.random.fold_in(key, 1)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("kind", ["host", "device", "step", "jitted step", "jax_transform"])
def test_a_guard_against_stray_transfers_lets_the_loaders_own_through(kind, sharded):
    if "step" in kind:
        source = jl.from_step(lambda key: key, _noise, length=7, jit="jitted" in kind)
    else:
        source = jl.from_arrays({"x": jnp.arange(7) if kind == "device" else np.arange(7)}).shuffle()
    options = {
        "sharding": NamedSharding(Mesh(jax.devices("cpu")[:2], "data"), PartitionSpec("data")) if sharded else None,
        "jax_transform": (lambda batch, key: batch) if kind == "jax_transform" else None,
    }

    def batches():
        with source.compiled(4, last_batch="pad", **options) as loader:
            assert loader.spec["x"].shape == (4,)
            state = loader.seek(loader.reset(loader.init()), step=1)
            return [batch for batch, _ in loader.iterate(state, 4)]

    jax.config.update("jax_transfer_guard", "disallow")  # Unlike a `with`, it reaches every thread.
    try:
        guarded = batches()
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed"):
            jnp.sin(np.ones(2))
    finally:
        for direction in "", "_host_to_device", "_device_to_device", "_device_to_host":
            jax.config.update(f"jax_transfer_guard{direction}", None)
    np.testing.assert_equal(jax.device_get(guarded), jax.device_get(batches()))
