import os
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest

import jax_loader as jl
from jax_loader._nodes.statistics import scan, summary
from tests.support import Counting, assert_same, numbers

SHARES = [0, 0.001, 0.01, 0.25, 0.5, 0.99, 1]


def assert_as_numpy(found, values, shares=SHARES):
    table = values.reshape(-1, *values.shape[1:][-1:])
    assert found["count"] == len(table)
    for name in "mean", "std":
        np.testing.assert_allclose(found[name], getattr(np, name)(table.astype(float), 0), 1e-9, 1e-12, strict=True)
    np.testing.assert_array_equal([found["min"], found["max"]], [table.min(0), table.max(0)])
    assert found["quantiles"].shape == (len(shares), *table.shape[1:])
    if len(table) < 2**14:
        np.testing.assert_array_equal(found["quantiles"], np.quantile(table.astype(float), shares, axis=0))
    for share, value in zip(shares, found["quantiles"], strict=True) if len(table) >= 2**14 else ():
        assert ((table < value).mean(0) <= share + 0.001).all() and ((table <= value).mean(0) >= share - 0.001).all()


@pytest.mark.parametrize("shape", [(1,), (50,), (50, 3), (7, 5, 3), (2**14, 2), (300_001, 2), (40, 40, 40, 3)])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8, bool, jnp.bfloat16])
def test_they_equal_numpys(shape, dtype):
    values = np.random.default_rng(0).exponential(1.5, shape).round(2).astype(dtype)
    found = jl.from_arrays({"x": values}).statistics("x", quantiles=SHARES)["x"]
    assert_as_numpy(found, values.astype(np.float32) if dtype is jnp.bfloat16 else values)


def test_ranks_hold_for_any_order_and_a_large_mean():
    rising = np.arange(1_000_003.0)
    values = np.stack([rising, -rising, 1e9 + np.sin(rising), rising % 3, (rising % 2 - 0.5) * rising], 1)
    found = jl.from_arrays({"x": values}).statistics(quantiles=SHARES)["x"]
    np.testing.assert_allclose(found["std"], [column.std() for column in values.T.copy()], 1e-8)
    for column, quantiles in zip(np.sort(values.T), found["quantiles"].T, strict=True):
        low, high = (column.searchsorted(quantiles, side) / len(column) for side in ("left", "right"))
        assert (low - 1e-3 <= SHARES).all() and (high + 1e-3 >= SHARES).all()


@pytest.mark.parametrize("count", [100, 300_000])
def test_nan_and_infinity_spread_as_in_numpy(count):
    values = np.ones((count, 3), np.float32)
    values[5, :2] = np.nan, np.inf
    found = jl.from_arrays({"x": values}).statistics(quantiles=[0.5])["x"]
    np.testing.assert_array_equal(found["mean"], [np.nan, np.inf, 1])
    np.testing.assert_array_equal(found["std"], [np.nan, np.nan, 0])
    np.testing.assert_array_equal(found["quantiles"], [[np.nan, 1, 1]])


def test_memory_does_not_follow_the_rows():
    values = np.broadcast_to(np.random.default_rng(0).random(16, np.float32), (3_000_000, 16))  # 192 MB.
    tracemalloc.start()
    try:
        jl.from_arrays({"x": values}).statistics(quantiles=[0.5])
        assert tracemalloc.get_traced_memory()[1] < 12e6 + 12e6 * scan.usable_cores()
    finally:
        tracemalloc.stop()


def test_no_bit_depends_on_cores_chunks_or_a_shuffle(monkeypatch):
    monkeypatch.setattr(summary, "_VALUES_IN_A_BLOCK", 1000)
    source = jl.from_arrays({"x": np.random.default_rng(0).normal(size=(70_000, 2))})
    first = source.statistics(quantiles=SHARES)["x"]
    monkeypatch.setattr(scan, "usable_cores", lambda: 5)
    monkeypatch.setattr(scan, "_LARGEST_CHUNK", 333)
    assert_same(source.shuffle().select("x").statistics(quantiles=SHARES)["x"], first)


def test_the_pass_is_stored_until_the_data_changes(tmp_path, monkeypatch):
    def measured(share):
        return jl.read_numpy(tmp_path / "a.npz").statistics(quantiles=[share])["x"]

    np.savez(tmp_path / "a.npz", x=np.arange(10.0))
    found = measured(0.5)
    with monkeypatch.context() as patch:
        patch.delattr(scan._Scan, "_scan")
        assert_same(measured(0.5), found)
    assert measured(1)["quantiles"] == [9]
    np.savez(tmp_path / "a.npz", x=np.arange(10.0) + 1)
    assert measured(0.5)["mean"] == 5.5


def test_an_edited_map_is_measured_again_and_a_version_is_rechecked(monkeypatch):
    assert numbers(100).map(lambda r: {"x": r["x"] * 2}).statistics()["x"]["max"] == 198
    assert numbers(100).map(lambda r: {"x": r["x"] * 3}).statistics()["x"]["max"] == 297
    items = Counting(500)
    for reads in range(500, 600), range(20):
        items.reads.clear()
        assert jl.from_sequence(items).statistics("x", version=1)["x"]["mean"] == 249.5
        assert len(items.reads) in reads
    scaled = numbers(100).map(lambda r: {"x": r["x"] * int(os.environ["SCALE"])})
    monkeypatch.setenv("SCALE", "1")
    assert scaled.statistics(version=1)["x"]["max"] == 99
    monkeypatch.setenv("SCALE", "2")
    with pytest.warns(UserWarning, match="no longer agrees"):
        assert scaled.statistics(version=1)["x"]["max"] == 198


def test_they_follow_other_steps():
    actions = [np.arange(2.0 * length).reshape(length, 2) for length in (3, 0, 5, 2)]
    episodes = jl.from_sequence([{"steps": {"action": it, "say": ["a"] * len(it)}, "name": "b"} for it in actions])
    steps = episodes.explode("steps")
    for source in episodes, steps, steps.shuffle().bucket("parent"), jl.from_iterable(lambda _: iter(steps)):
        found = source.statistics("steps/action", quantiles=SHARES)
        assert_as_numpy(found["steps/action"], np.concatenate(actions))
    assert list(steps.statistics()) == ["steps/action", "parent"]
    assert list(steps.statistics("steps")) == ["steps/action"]
    train = numbers(50).split({"a": 0.5, "b": 0.5})["a"]
    assert train.statistics()["x"]["mean"] == pytest.approx(np.mean([it["x"] for it in train]))
    assert jl.mix({"a": numbers(2), "b": numbers(2, 10)}).take(8).statistics()["x"]["mean"] == 5.5
    assert numbers(5).map_batches(lambda batch: {"y": 2 * batch["x"]}, 2).statistics()["y"]["mean"] == 4


def test_a_bad_record_is_named_or_skipped():
    source = jl.from_sequence([{"x": None}, {"x": 1.0}, {"y": 0}, {"x": 3.0}])
    with pytest.raises(jl.RecordError, match=r"record 0.*'x' is null"):
        source.statistics("x")
    with pytest.warns(UserWarning, match="Left a bad record out") as caught:
        found = source.statistics("x", on_error="skip")["x"]
    assert (found["count"], found["mean"], len(caught)) == (2, 2, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: numbers(3).statistics("y"), "no field 'y'"),
        (lambda: numbers(3).map(dict).statistics("y"), "no field 'y'"),
        (lambda: numbers(3).statistics(quantiles=[1, 99]), "from 0 to 1"),
        (lambda: numbers(3)[:0].statistics(), "empty"),
        (lambda: jl.mix({"a": numbers(3)}).statistics(), "endless"),
        (lambda: jl.from_sequence([{"x": "a"}]).statistics("x"), "holds text"),
        (lambda: jl.from_sequence([{"x": [1j]}]).statistics("x"), "complex"),
        (lambda: jl.from_sequence([{"x": []}]).statistics("x"), "no values"),
        (lambda: jl.from_sequence([{"x": [1]}, {"x": [1, 2]}]).statistics("x"), r"\(1,\).*\(2,\).*explode"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, jl.LoaderError), match=message):
        call()
