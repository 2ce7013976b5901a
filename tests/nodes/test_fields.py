import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_loader as jl
from tests.support import first_batch, numbers, run


def test_what_fields_become():
    batch = first_batch(jl.from_sequence([{"a": 1, "b": 0.5, "c": True, "d": [1, 2], "e": np.array(3, ">u2")}] * 2))
    assert {name: (str(array.dtype), array.shape) for name, array in batch.items()} == {
        "a": ("int32", (2,)),
        "b": ("float32", (2,)),
        "c": ("bool", (2,)),
        "d": ("int32", (2, 2)),
        "e": ("uint16", (2,)),
    }


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["a", "b"], "text.*tokenize"),
        ([b"a", b"b"], "encoded bytes.*transform"),
        ([[1], [1, 2]], r"different shapes.*\.pad"),
        ([1, 2**31], "2147483648.*wrap"),
        ([1, 2**70], "wrap"),
        ([{1}, {2}], "set values"),
    ],
)
def test_a_field_that_cannot_become_an_array_is_named_with_its_fix(values, message):
    with pytest.raises(jl.LoaderError, match=f"'field'.*{message}"):
        first_batch(jl.from_sequence([{"field": value} for value in values]))


def test_a_field_that_collides_with_ours_is_refused():
    with pytest.raises(ValueError, match="'valid'"):
        first_batch(numbers(3).rename({"x": "valid"}), last_batch="pad")
    with pytest.raises(ValueError, match="'positions'"):
        numbers(3).rename({"x": "positions"}).pack(4)


def test_a_map_may_change_its_record_in_place():
    def doubled(record):
        record["x"] *= 2
        return record

    loader = jl.from_sequence([{"x": np.ones(2)}]).map(doubled).compiled(1)
    assert run(loader, loader.init(), 3)[0]["x"].tolist() == [[2, 2]] * 3


def test_random_map_draws_by_seed_and_place():
    source = numbers(4).random_map(lambda record, rng: {"x": rng.integers(2**31)})
    draws = [
        run(loader, loader.init(seed), 8 // loader.batch_size)[0]["x"].tolist()
        for loader, seed in [(source.compiled(8), 0), (source.compiled(2, threads=3), 0), (source.compiled(8), 1)]
    ]
    assert draws[0] == draws[1]
    assert len({*draws[0], *draws[2]}) == 16


@pytest.mark.parametrize("transform", [None, lambda s: {"x": s["x"] * 1}])
def test_64_bit_mode_reaches_the_loaders_threads(transform):
    with jax.enable_x64(True):
        assert first_batch(numbers(2, 2**40), transform)["x"].tolist() == [2**40, 2**40 + 1]


def test_map_has_the_same_jax_settings_on_every_thread():
    meeting = threading.Barrier(2, timeout=60)

    def doubled(record):
        meeting.wait()
        return {"x": np.asarray(jnp.add(record["x"], record["x"]))}

    loader = jl.from_arrays({"x": np.arange(2) + 2**40}).map(doubled)
    loader = loader.compiled(2, threads=2, prefetch=0, deterministic=False)
    jax.config.update("jax_transfer_guard_host_to_device", "disallow")
    try:
        with jax.enable_x64(True):
            assert loader.step(loader.init())[0]["x"].tolist() == [2**41, 2**41 + 2]
    finally:
        jax.config.update("jax_transfer_guard_host_to_device", None)


@pytest.mark.parametrize("transform", [None, lambda s: {"time": s["time"] + 0}, lambda s: dict(s)])
@pytest.mark.parametrize(
    "make", [jl.from_arrays, lambda a: jl.from_sequence([{"time": t} for t in a["time"].tolist()])]
)
def test_a_cast_that_loses_whole_units_is_refused(make, transform):
    source = make({"time": (times := 1.7e9 + np.arange(4))})
    with pytest.raises(jl.LoaderError, match=r"'time' holds 1700000001.0, .* to 1700000000.0.*round_floats=True"):
        first_batch(source, transform)
    assert first_batch(source, transform, round_floats=True)["time"].tolist() == [1.7e9] * 4
    assert transform or first_batch(source, host="time")["time"].tolist() == times.tolist()


def test_a_cast_that_loses_only_fractions_is_silent():
    loader = jl.from_arrays({"x": np.array([0.1, 2.0**40, np.nan, -np.inf, 16777215.5])}).compiled(5)
    assert loader.step(loader.init())[0]["x"].dtype == np.float32
