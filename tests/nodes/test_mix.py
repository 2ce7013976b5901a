import numpy as np
import orbax.checkpoint as ocp
import pytest

import jax_loader as jl
from tests import model
from tests.support import numbers, run

MILLION = 10**6


def counters(names):
    """Child `i` gives `i * MILLION + n` as its `n`th row."""
    return {name: numbers(MILLION, "abcdefghijklmnopqrstuvwxyz".index(name) * MILLION) for name in names}


def assert_each_child_counts_up(rows):
    for child in set((rows // MILLION).tolist()):
        own = rows[rows // MILLION == child] % MILLION
        assert own.tolist() == list(range(len(own)))


@pytest.mark.parametrize(("children", "bound"), [(2, 0.5), (3, 1), (4, 1), (8, 1.5), (20, 2.5)])
def test_every_child_stays_near_its_quota_at_every_row(children, bound):
    sources = counters("abcdefghijklmnopqrstuvwxyz"[:children])
    for trial in range(10):
        weights = np.random.default_rng(trial).dirichlet(np.full(children, 0.5))
        loader = jl.mix(sources, dict(zip(sources, weights, strict=True))).compiled(701)
        rows = run(loader, loader.init(), 5)[0]["x"]
        given = np.cumsum(rows[:, None] // MILLION == np.arange(children), axis=0)
        assert np.abs(given - np.arange(1, len(rows) + 1)[:, None] * weights).max() <= bound + 1e-9
        assert_each_child_counts_up(rows)


def test_new_weights_and_batch_size_repeat_and_skip_nothing(tmp_path):
    before = jl.mix(counters("ab"), {"a": 0.7, "b": 0.3}).compiled(50)
    first, state = run(before, before.init(), 20)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        after = jl.mix(counters("ba"), {"a": 0.3, "b": 0.7}).compiled(8)
        state = checkpointer.restore(tmp_path / "state", after.init())
    second, later = run(after, state, 125)
    assert_each_child_counts_up(np.concatenate([first["x"], second["x"]]))
    assert (first["x"] < MILLION).sum() == 700
    assert np.abs(np.cumsum(second["x"] < MILLION) - 0.3 * np.arange(1, 1001)).max() <= 0.5 + 1e-9
    assert after.seek(later, step=20) == after.restore(state)
    with pytest.raises(ValueError, match="back past step 20"):
        after.seek(later, step=19)


def test_children_can_be_added_removed_and_replaced():
    before = jl.mix(counters("abc"), {"a": 2, "b": 1, "c": 1}).compiled(10)
    first, state = run(before, before.init(), 7)
    after = jl.mix(counters("ad") | {"c": numbers(50, 4 * MILLION)}).compiled(9)
    with pytest.raises(jl.StateMismatchError, match=r"'c'.*1,000,000 records.*has 50.*allow_changed=\['c'\]"):
        after.restore(state)
    with pytest.raises(jl.StateMismatchError, match=r"'d'.*the state does not"):
        after.restore(state, allow_changed=["c"])
    with pytest.raises(jl.StateMismatchError, match=r"'b'.*this loader does not"):
        after.restore(state, allow_changed=["c", "d"])
    with pytest.raises(ValueError, match="typo"):
        after.restore(state, allow_changed=["b", "c", "d", "typo"])
    second, _ = run(after, after.restore(state, allow_changed=["a", "b", "c", "d"]), 5)
    assert_each_child_counts_up(np.concatenate([first["x"], second["x"]]))
    assert np.bincount(second["x"] // MILLION).tolist() == [15, 0, 0, 15, 15]


def test_a_nested_child_is_named_by_its_path():
    def loader(inner):
        return jl.mix({"a": counters("a")["a"], "web": jl.mix(counters(inner)).map(dict)}).take(1000).compiled(12)

    first, state = run(loader("bc"), loader("bc").init(), 3)
    with pytest.raises(jl.StateMismatchError, match="'web/d'"):
        loader("bcd").restore(state)
    second, after = run(loader("bcd"), loader("bcd").restore(state, allow_changed=["web/d"]), 3)
    assert_each_child_counts_up(np.concatenate([first["x"], second["x"]]))
    assert after.offset == 72


def test_a_schedule_and_zero_weights():
    loader = jl.mix(counters("ab"), {0: {"a": 1, "b": 0}, 25: {"a": 1, "b": 1}, 45: {"a": 0, "b": 3}}).compiled(10)
    rows = run(loader, loader.init(), 6)[0]["x"]
    assert (rows // MILLION).tolist() == [0] * 25 + [0, 1] * 10 + [1] * 15
    assert_each_child_counts_up(rows)


def test_seeking_far_is_arithmetic():
    loader = jl.mix(counters("ab"), {"a": 0.7, "b": 0.3}).compiled(1000)
    state = loader.seek(loader.init(), step=10**9 + 1)
    assert (state.epoch, state.offset) == (0, 10**12 + 1000)
    rows = np.asarray(loader.step(state)[0]["x"])
    assert (rows.min(), rows[rows >= MILLION].min()) == (700, MILLION + 300)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jl.mix({}), "at least one source"),
        (lambda: jl.mix({"a": numbers(3), "b": numbers(0)}), "'b' is empty"),
        (lambda: jl.mix({"a": numbers(3)}, {"a": 0}), "all zero"),
        (lambda: jl.mix({"a": numbers(3)}, {"a": -1}), "zero or more"),
        (lambda: jl.mix({"a": numbers(3)}, {"a": float("nan")}), "finite"),
        (lambda: jl.mix({"a": numbers(3)}, {"b": 1}), "exactly the sources"),
        (lambda: jl.mix({"a": numbers(3)}, {5: {"a": 1}}), "begin at row 0"),
        (lambda: jl.mix({"a/b": numbers(3)}), "without '/'"),
        (lambda: jl.mix({"a": numbers(3)}).compiled(2, last_batch="pad"), "endless"),
        (lambda: (loader := jl.mix({"a": numbers(3)}).compiled(2)).epoch(loader.init()), "iterate"),
        (lambda: (loader := jl.mix({"a": numbers(3)}).compiled(2)).seek(loader.init(), epoch=1), "stays in epoch 0"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_many_children_of_all_sizes_keep_their_own_orders():
    sizes = {f"{at:02d}": size for at, size in enumerate([1, 2, 255, 256, 257, 1000, 1025, 70_000, 3, 513] * 3)}
    children = {name: numbers(size, 10**5 * int(name)).shuffle() for name, size in sizes.items()}
    loader = jl.mix(children).compiled(300)
    found = run(loader, loader.init(9), 2)[0]["x"]
    for name, size in sizes.items():
        own = found[found // 10**5 == int(name)] % 10**5
        places = [divmod(at, size) for at in range(len(own))]
        assert own.tolist() == [
            model.permuted(at, size, model.key_for(9, f"{name}/shuffle", epoch)) for epoch, at in places
        ]
