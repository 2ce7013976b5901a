"""Every kind of source goes through `check_source`. Each format's own tests do the same for its reader."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jax_loader as jl
from tests.support import assert_same, numbers, write_photos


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
    "pad": lambda: documents().shuffle().pad(8),
    "concat pack": lambda: documents().shuffle().pack(4, window=4),
    "best_fit pack": lambda: documents().shuffle().pack(8, strategy="best_fit", window=4),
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
