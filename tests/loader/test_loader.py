import multiprocessing
import pickle
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jax_loader as jl
from tests.support import Counting, assert_same, numbers, run, write_photos


@pytest.mark.parametrize(
    ("policy", "batches", "offset"),
    [
        ("fill", [[1, 2, 3], [4, 5, 6], [7, 1, 2]], 2),
        ("pad", [[1, 2, 3], [4, 5, 6], [7, 0, 0]], 0),
        ("drop", [[1, 2, 3], [4, 5, 6]], 0),
        ("partial", [[1, 2, 3], [4, 5, 6], [7]], 0),
    ],
)
def test_an_epoch_under_each_policy(policy, batches, offset):
    loader = numbers(7, 1).compiled(3, last_batch=policy)
    steps = list(loader.epoch(loader.init()))
    state = steps[-1][1]
    assert [batch["x"].tolist() for batch, _ in steps] == batches
    assert all(("valid" in batch) == (policy == "pad") for batch, _ in steps)
    assert (state.step, state.epoch, state.offset) == (loader.steps_per_epoch, 1, offset)
    assert loader.reset(state) == state
    assert loader.reset(loader.init()) == loader.init()
    early = loader.reset(steps[0][1])
    assert (early.step, early.epoch, early.offset) == (1, 1, 0)


@pytest.mark.parametrize("policy", ["pad", "drop", "partial"])
def test_seeking_an_epoch_lands_where_stepping_does(policy):
    loader = numbers(10).shuffle().compiled(3, last_batch=policy)
    states = [loader.init(), *(state for _, state in loader.iterate(loader.init(), 13))]
    for state in states:
        for epoch in range(3):
            assert loader.seek(state, epoch=epoch) == states[epoch * loader.steps_per_epoch]


@pytest.mark.parametrize("policy", ["fill", "pad", "drop", "partial"])
@pytest.mark.parametrize("saved_at", [1, 5, 9])
def test_a_state_from_another_batch_size_seeks_as_it_steps(policy, saved_at):
    single = numbers(10).compiled(1)
    loader = numbers(10).compiled(3, last_batch=policy)
    start = loader.restore(single.seek(single.init(), step=saved_at))
    for _, state in loader.iterate(start, 9):
        assert loader.seek(start, step=state.step) == state
    assert len(list(loader.epoch(start))) >= 1


def test_seek_and_origins_read_nothing():
    items = Counting(1000)
    loader = jl.from_sequence(items).shuffle().map(dict).compiled(8, last_batch="pad", prefetch=0)
    state = loader.seek(loader.init(), step=10**9)
    origins = loader.origins(state)
    assert not items.reads
    assert (state.step, state.epoch, state.offset) == (10**9, 8_000_000, 0)
    assert [origin.index for origin in origins] == loader.step(state)[0]["x"].tolist()


def test_origins_name_files_and_mark_padding(tmp_path):
    loader = jl.read_images(write_photos(tmp_path, 3)).select("label").compiled(4, last_batch="pad")
    *real, padding = loader.origins(loader.init())
    assert real == [
        jl.Origin(str(tmp_path), at, key) for at, key in enumerate(["cat/0000.jpg", "dog/0001.jpg", "emu/0002.jpg"])
    ]
    assert padding is None


def test_spec_describes_the_batch():
    sharding = NamedSharding(jax.make_mesh((4,), ("data",)), PartitionSpec("data"))
    source = jl.from_arrays({"x": np.ones((9, 3)), "y": np.arange(9)})
    loader = source.compiled(
        4, sharding=sharding, last_batch="pad", jax_transform=lambda b, key: {**b, "z": b["x"][:, 0]}
    )
    batch, _ = loader.step(loader.init())
    assert {name: (field.shape, field.dtype) for name, field in loader.spec.items()} == {
        "x": ((4, 3), np.float32),
        "y": ((4,), np.int32),
        "z": ((4,), np.float32),
        "valid": ((4,), np.bool_),
    }
    assert all(batch[name].sharding.is_equivalent_to(field.sharding, field.ndim) for name, field in loader.spec.items())
    assert jl.from_iterable(lambda seed: range(3)).compiled(2).steps_per_epoch is None


def test_batches_are_owned_and_may_be_donated():
    data = np.arange(64 * 512, dtype=np.float32).reshape(64, 512)
    loader = jl.from_arrays({"x": data}).compiled(8)
    spoil = jax.jit(lambda batch: jax.tree.map(jnp.negative, batch), donate_argnums=0)
    held = [batch for batch, _ in loader.iterate(loader.init(), 8)]
    for batch, _ in loader.iterate(loader.init(), 16):
        spoil(batch)
    assert (np.concatenate([batch["x"] for batch in held]).ravel() == np.arange(64 * 512)).all()
    assert (data.ravel() == np.arange(64 * 512)).all()


def test_jax_transform_is_keyed_by_seed_and_place():
    loader = numbers(4).compiled(4, jax_transform=lambda batch, key: {"u": jax.random.uniform(key, (4,))})
    draws = [run(loader, loader.init(seed), 3)[0]["u"] for seed in (0, 0, 1)]
    assert (draws[0] == draws[1]).all()
    assert len({*draws[0].tolist(), *draws[2].tolist()}) == 24


def test_stats_find_the_slow_node():
    def slow(record):
        time.sleep(0.02)
        return record

    source = jl.mix({"quick": numbers(9).map(dict), "slow": numbers(9).map(slow)}, {"quick": 3, "slow": 1})
    loader = source.compiled(8, prefetch=0, threads=1)
    run(loader, loader.init(), 10)
    stats = loader.stats()
    assert (stats.steps, stats.bottleneck) == (10, "slow/map")
    assert [stats[node].records for node in ("quick/from_arrays", "quick/map", "slow/map")] == [60, 60, 20]
    assert stats["slow/map"].seconds >= 0.4
    assert sum(node.waiting for node in stats.values()) == pytest.approx(stats.waiting)
    assert "slow/map" in next(line for line in repr(stats).splitlines() if "bottleneck" in line)


def test_repr_draws_the_graph_as_it_runs():
    part = numbers(9).shuffle().filter(bool)
    assert repr(jl.mix({"b": part, "a": numbers(1000)}, {"a": 3, "b": 1}).map(dict).map(dict)).splitlines() == [
        "  from_arrays(1,000 records)  # a/from_arrays",
        "  from_arrays(9 records)      # b/from_arrays",
        "  -> filter(bool)             # b/filter",
        "  -> shuffle()                # b/shuffle",
        "-> mix(a=0.75, b=0.25)        # mix",
        "-> map(dict)                  # map",
        "-> map(dict)                  # map2",
    ]


def test_progress_bars(capsys):
    loader = numbers(9).compiled(2)
    list(loader.epoch(loader.init(), progress=True))
    list(loader.iterate(loader.init(), 7, progress=True))
    printed = capsys.readouterr().err
    assert "5/5" in printed and "7/7" in printed


def test_a_loader_works_in_a_spawned_process(tmp_path):
    scale = 3
    photos = (
        jl.read_images(write_photos(tmp_path))
        .shuffle()
        .map(lambda record: {**record, "label": record["label"] * scale})
    )
    sharding = NamedSharding(jax.make_mesh((2,), ("data",)), PartitionSpec("data"))
    loader = jl.mix({"a": photos, "b": photos}).compiled(4, transform=jl.vision.train(16), sharding=sharding)
    state = loader.step(loader.init(3))[1]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        rows, after = pool.submit(run, loader, state, 2).result()
    expected, expected_after = run(loader, state, 2)
    assert_same(rows, expected)
    assert after == expected_after
    assert pickle.loads(pickle.dumps(photos))[1] == photos[1]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: numbers(5).compiled(0), ValueError, "batch_size must be at least 1"),
        (lambda: numbers(5).compiled(2.0), TypeError, "batch_size must be an integer"),
        (lambda: numbers(0).compiled(2), ValueError, "empty"),
        (lambda: numbers(5).compiled(8, last_batch="drop"), ValueError, "no batch of 8 from an epoch of 5"),
        (lambda: numbers(5).compiled(2, last_batch="wrap"), ValueError, "last_batch must be one of"),
        (lambda: numbers(5).compiled(2, on_error="skip"), ValueError, "on_error must be one of"),
        (lambda: numbers(5).compiled(2, transform="resize"), TypeError, "transform must be a function"),
        (lambda: numbers(5).compiled(2, threads=0), ValueError, "threads"),
        (lambda: numbers(5).compiled(2).step({"header": 1}), TypeError, "loader.restore"),
        (lambda: (loader := numbers(5).compiled(2)).seek(loader.init()), TypeError, "exactly one"),
        (lambda: (loader := numbers(5).compiled(2)).seek(loader.init(), step=-1), ValueError, "at least 0"),
        (
            lambda: numbers(5).compiled(4).seek((one := numbers(5).compiled(1)).step(one.init())[1], step=0),
            ValueError,
            "cannot seek back past step 1",
        ),
        (lambda: numbers(5).rename({"x": "valid"}).compiled(2, last_batch="pad").init(), jl.LoaderError, "'valid'"),
        (lambda: jl.from_sequence([{"valid": 1}]).compiled(2, last_batch="pad").spec, jl.LoaderError, "'valid'"),
    ],
)
def test_refusals(build, error, message):
    with pytest.raises(error, match=message):
        build()
