import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import make_single_device_sharding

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


def test_delivery_passes_a_guard_against_implicit_transfers():
    loader = jl.from_arrays({"x": GRID}).compiled(4, prefetch=0)
    state = loader.init()
    with jax.transfer_guard("disallow"):
        batch, _ = loader.step(state)
    np.testing.assert_array_equal(batch["x"], GRID)
