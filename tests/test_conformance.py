"""Every kind of source goes through `check_source`. Each format's own tests do the same for its reader."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jax_loader as jl
from jax_loader._nodes.leaves.arrays import ArrayReader
from tests.support import Counting, assert_same, numbers, write_photos


def noise(key):
    key, own = jax.random.split(key)
    return {"noise": jax.random.normal(own, (2,))}, key


def documents():
    return jl.from_sequence([{"tokens": np.arange(length) + 100 * length} for length in (5, 0, 3, 8, 1, 7, 2, 6, 4)])


SOURCES = {
    "arrays that divide": lambda: numbers(12).shuffle(),
    "arrays that do not": lambda: numbers(13).shuffle(),
    "fewer than a batch": lambda: numbers(3).shuffle(),
    "jax arrays": lambda: jl.from_arrays({"x": jnp.arange(26.0).reshape(13, 2)}).shuffle(),
    "blocks": lambda: numbers(300).shuffle(block=8),
    "stripes": lambda: numbers(301).shuffle(block=8, stripes=4, batch_size=8),
    "text": lambda: jl.from_sequence([f"line {at}" for at in range(9)]).shuffle(),
    "split": lambda: numbers(20).split({"a": 0.7, "b": 0.3})["a"].shuffle().rename({"x": "y"}),
    "maps": lambda: numbers(15).filter(lambda r: r["x"] % 3).shuffle().random_map(lambda r, rng: {"x": rng.random()}),
    "from_step": lambda: jl.from_step(lambda key: key, noise, length=10),
    "jitted from_step": lambda: jl.from_step(lambda key: key, noise, chunk=2, length=9, jit=True),
    "from_iterable": lambda: jl.from_iterable(lambda seed: np.random.default_rng(seed).random(6 + seed % 5)),
    "zip and concat": lambda: jl.zip({"a": jl.concat([numbers(4), numbers(7, 50)]).shuffle(), "b": numbers(11)}),
    "mix": lambda: jl.mix({"a": numbers(5).shuffle(), "b": numbers(3, 50)}, {"a": 0.7, "b": 0.3}),
    "filtered mix": lambda: (
        jl.mix({"a": numbers(5).shuffle(), "b": numbers(3, 50)}).filter(lambda r: r["x"] % 2).take(9)
    ),
    "indices": lambda: numbers(9)[[3, 3, -1, 0, 5]].shuffle(),
    "sample": lambda: numbers(5).random_map(lambda r, rng: {"x": r["x"] + rng.random()}).sample([1, 0, 3, 2, 1]),
    "explode": lambda: documents().explode("tokens").shuffle(),
    "window": lambda: documents().explode("tokens").window({"tokens": [-1, 1]}, by="parent", edge="repeat").shuffle(),
    "goals": lambda: (
        documents()
        .explode("tokens")
        .window({"tokens": [[-1, 0], [0, 1]], "goal": jl.future("tokens")}, edge="repeat")
        .shuffle()
    ),
    "map_batches": lambda: numbers(13).map_batches(lambda batch: {"y": -batch["x"]}, 3).shuffle(),
    "mix with zeros": lambda: jl.mix({"a": numbers(5).shuffle(), "b": numbers(3).rename({"x": "y"})}, missing="zeros"),
    "group": lambda: numbers(15).map(lambda r: {"a": {"x": r["x"], "k": r["x"] % 3}}).shuffle().group("a/k", 2),
    "patches": lambda: jl.from_arrays({"x": np.arange(9 * 30).reshape(9, 6, 5)}).shuffle().patches((2, 3)),
    "grid of patches": lambda: documents()[2:].patches(1, stride=3).shuffle(),
    "repeat_each": lambda: numbers(5).shuffle().repeat_each(3).random_map(lambda r, rng: {"x": rng.random()}),
    "repeated stream": lambda: jl.mix({"a": numbers(5).shuffle(), "b": numbers(3, 50)}).take(5).repeat_each(3),
    "bucket": lambda: numbers(23).shuffle().bucket("x", [4, 30]).random_map(lambda r, rng: {"x": rng.random()}),
    "bucket after mix": lambda: (
        jl.mix({"a": documents().shuffle(), "b": documents()}).bucket(lambda r: len(r["tokens"]), [4, 8]).pad(8)
    ),
    "pad": lambda: documents().shuffle().pad(8),
    "groups": lambda: documents().shuffle().pad(8, group=4),
    "long groups": lambda: numbers(1000).map(lambda r: {"x": [1] * (r["x"] % 5)}).shuffle().pad(4, group=8),
    "buckets": lambda: documents().shuffle().pad(8, buckets=[4, 6]),
    "groups and buckets": lambda: documents().shuffle().pad(8, buckets=[4, 6], group=6),
    "shuffled groups": lambda: documents().pad(8, group=3).shuffle(),
    "tokenize": lambda: jl.from_sequence([{"text": "a" * n} for n in range(9)]).tokenize(str.encode).pad(8),
    "slice and select": lambda: numbers(30)[::2].select("x").take(11),
    "in memory": lambda: numbers(13).cache(memory=1000).shuffle(),
    "concat pack": lambda: documents().shuffle().pack(4, window=4),
    "best_fit pack": lambda: documents().shuffle().pack(8, strategy="best_fit", window=4),
    "budgets": lambda: (
        documents().map(lambda r: {**r, "b": [1], "n": 2}).shuffle().pack({"tokens": 8, "b": 2}, max_segments=2)
    ),
    "shuffled rows with bos": lambda: documents().pack(4, bos=1, window=4).shuffle(),
    "pack after mix": lambda: jl.mix({"a": documents().shuffle(), "b": documents()}).pack(8, window=5),
}


@pytest.mark.parametrize("name", SOURCES)
def test_source_conforms(name):
    jl.testing.check_source(SOURCES[name]())


def test_photos_conform(tmp_path):
    jl.testing.check_source(jl.read_images(write_photos(tmp_path, 10)).shuffle(), transform=jl.vision.train(16))


@pytest.mark.parametrize(
    "impure",
    [
        lambda: numbers(9).map(lambda record: {"x": np.random.random()}),
        lambda: jl.from_iterable(lambda seed: np.random.random(9)),
        lambda: jl.from_step(lambda key: 0, lambda at, calls=iter(range(10**6)): ({"x": next(calls)}, at)),  # noqa: B008
    ],
)
def test_an_impure_source_fails(impure):
    with pytest.raises(AssertionError, match=r"G1 pure.*field '(x|value)'"):
        jl.testing.check_source(impure())


@pytest.mark.parametrize(
    ("policy", "count"),
    [case for case in itertools.product(["fill", "pad", "drop", "partial"], [3, 8, 10]) if case != ("drop", 3)],
)
def test_a_chain_of_restarts_equals_one_run(policy, count, tmp_path):
    """Each step is taken by a new loader, from a save that followed a restore."""

    def compiled():
        return numbers(count).shuffle().compiled(4, last_batch=policy)

    with compiled() as loader, ocp.CheckpointManager(tmp_path) as manager:
        state = loader.init(5)
        for step, (expected, after) in enumerate(loader.iterate(state, 4)):
            manager.save(step, args=ocp.args.Composite(data=ocp.args.StandardSave(state)))
            manager.wait_until_finished()
            with compiled() as fresh:
                restored = manager.restore(step, args=ocp.args.Composite(data=ocp.args.StandardRestore(fresh.init())))
                batch, state = fresh.step(restored.data)
            assert_same(batch, expected)
            assert state == after


class Ignoring:
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return {"x": 1}


class Sloppy(ArrayReader):
    def __init__(self, misread):
        super().__init__({"x": np.arange(40)})
        self.misread = misread

    def read(self, indices, wanted):
        return super().read(self.misread(indices), wanted)


@pytest.mark.parametrize(
    "source",
    [
        jl.from_sequence(Ignoring()),
        jl.from_reader(Sloppy(np.zeros_like)),
        jl.from_reader(Sloppy(np.sort)),
        jl.from_reader(Sloppy(lambda indices: (indices[0] + np.arange(len(indices))) % 40)),
    ],
)
def test_a_source_that_ignores_its_indices_fails(source):
    with pytest.raises(AssertionError, match="ignores the indices"):
        jl.testing.check_source(source)


def test_a_node_that_reads_while_it_plans_fails(monkeypatch):
    from jax_loader._nodes import pad as padding

    monkeypatch.setattr("jax_loader._plan.indexed._ROWS_AHEAD", 128)
    monkeypatch.setattr(padding.Grouped, "locate", lambda *place: padding._GroupedRows(*place)._sorted()[0])
    with pytest.raises(AssertionError, match=r"G4 instant.*read \d+ records for 4 rows"):
        jl.testing.check_source(SOURCES["long groups"]())


@pytest.mark.parametrize(
    ("build", "most"),
    [
        (lambda s: s.shuffle(), 4),
        (lambda s: s.shuffle(block=8).map(dict).random_map(lambda r, _: r).take(500), 4),
        (lambda s: jl.mix({"a": s.shuffle(), "b": s}), 4),
        (lambda s: jl.concat([s, s]).shuffle(), 4),
        (lambda s: jl.zip({"a": s.shuffle(), "b": s}), 8),
        (lambda s: jl.mix({"a": s}).filter(lambda r: r["x"] % 2), 3 * 8),
        (lambda s: s.map(lambda r: {"x": [1] * (r["x"] % 5)}).pad(4, buckets=[2]), 4),
        (lambda s: s.map(lambda r: {"x": [1] * (r["x"] % 5)}).pad(4, buckets=[2], group=16), 16),
        (lambda s: s.map(lambda r: {"x": [1] * (r["x"] % 5)}).pack(4, window=16), 2 * 16),
        (lambda s: s.map(lambda r: {"x": [1] * (r["x"] % 5)}).pack(4, strategy="best_fit", window=16), 2 * 16),
    ],
)
def test_no_step_reads_much_more_than_its_rows(build, most):
    source = build(jl.from_sequence(items := Counting(20_000)))
    with source.compiled(4, prefetch=0) as first, source.compiled(4, prefetch=0) as resumed:
        state, counts = first.seek(first.init(), step=50), []
        for _ in range(8):
            items.reads.clear()
            _, state = resumed.step(state)
            counts.append(len(items.reads))
    assert 0 < max(counts) <= most
