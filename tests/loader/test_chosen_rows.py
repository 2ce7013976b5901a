"""`step(state, indices=)`, `prepare` and `restore(allow_changed=True)`."""

import time

import jax
import numpy as np
import pytest

import jax_loader as jl
from tests.support import Counting, assert_same, numbers, run, write_photos


def test_choosing_the_planned_records_gives_the_planned_batch(tmp_path):
    source = jl.read_images(write_photos(tmp_path, 10)).shuffle().random_map(lambda r, rng: {**r, "u": rng.random()})
    loader = source.compiled(4, transform=jl.vision.train(8))
    state = loader.init(3)
    for _ in range(4):
        chosen, also_after = loader.step(state, indices=[origin.index for origin in loader.origins(state)])
        planned, state = loader.step(state)
        assert_same(chosen, planned)
        assert also_after == state


@pytest.mark.parametrize("cut", [slice(None), slice(1, None)])
def test_a_record_that_is_chosen_again_gets_new_randomness(cut):
    source = numbers(9).random_map(lambda r, rng: {"x": r["x"], "u": rng.random()})
    loader = (source[cut] if cut.start else source).compiled(4)
    first, state = loader.step(loader.init(), indices=np.full(4, 2))
    second, _ = loader.step(state, indices=np.full(4, 2))
    assert second["x"].tolist() == [2 + (cut.start or 0)] * 4
    assert len({*first["u"].tolist(), *second["u"].tolist()}) == 8


def test_a_prepared_batch_is_read_once_and_nothing_is_guessed():
    loader = jl.from_sequence(items := Counting(100)).shuffle().compiled(2)
    state = loader.init()
    loader.prepare(state, [7, 9])
    loader.prepare(loader.seek(state, step=1), [1, 1])
    deadline = time.monotonic() + 60
    while len(items.reads) < 4 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert sorted(items.reads) == [1, 1, 7, 9]
    first, state = loader.step(state, indices=[7, 9])
    assert (first["x"].tolist(), loader.step(state, indices=[1, 1])[0]["x"].tolist()) == ([7, 9], [1, 1])
    assert loader.step(state, indices=[5, 6])[0]["x"].tolist() == [5, 6]
    assert sorted(items.reads) == [1, 1, 5, 6, 7, 9]


def test_under_jit_and_with_padding():
    loader = numbers(5, 10).shuffle().compiled(3, last_batch="pad")
    state = loader.step(loader.init())[1]
    (traced, after), (plain, also) = (step(state, np.array([4, 0, 4])) for step in (jax.jit(loader.step), loader.step))
    assert_same(traced, plain)
    assert (plain["x"].tolist(), after, after.offset) == ([14, 10, 14], also, 1)
    assert loader.step(state, indices=[1])[0]["valid"].tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("source", "indices", "error", "message"),
    [
        (numbers(5), [0, 5], IndexError, r"indices\[1\] is 5"),
        (numbers(5), [-1, 0], IndexError, r"indices\[0\] is -1"),
        (numbers(5), [0], ValueError, "1 entries, and a global batch has 2"),
        (numbers(5), [0.0, 1.0], TypeError, "integers"),
        (jl.mix({"a": numbers(5)}), [0, 1], TypeError, "needs an index"),
        (jl.concat([numbers(5).shuffle()]), [0, 1], ValueError, "keep their numbers"),
    ],
)
def test_bad_indices(source, indices, error, message):
    loader = source.compiled(2)
    with pytest.raises(error, match=message):
        loader.step(loader.init(), indices=indices)


@pytest.mark.parametrize(
    "build",
    [
        lambda s: s.shuffle(),
        lambda s: jl.concat([s, numbers(0)]).shuffle(),
        lambda s: s.map(lambda r: {"x": [r["x"]]}).pack(1).select("x"),
    ],
)
def test_a_changed_source_begins_a_fresh_epoch(build):
    before, after = build(numbers(8)).compiled(4), build(numbers(12, 50)).compiled(4)
    _, state = run(before, before.init(5), 3)
    with pytest.raises(jl.StateMismatchError, match=r"allow_changed=.*begin a fresh epoch"):
        after.restore(state)
    assert before.restore(state, allow_changed=True) == state
    state = after.restore(state, allow_changed=True)
    assert (state.step, state.epoch, state.offset, state.seed) == (3, 2, 0, 5)
    assert sorted(run(after, state, 3)[0]["x"].ravel()) == list(range(50, 62))


def test_unchanged_children_carry_on():
    before = jl.mix({"a": numbers(9), "b": numbers(9, 100), "gone": numbers(2)}).compiled(6)
    after = jl.mix({"a": numbers(9), "b": numbers(7, 100), "new": numbers(2, 200)}).compiled(6)
    state = after.restore(before.step(before.init())[1], allow_changed=True)
    assert sorted(after.step(state)[0]["x"].tolist()) == [2, 3, 100, 101, 200, 201]
