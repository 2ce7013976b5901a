import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from nvidia.dali import fn

import jax_loader as jl
from tests.support import first_batch, numbers, run


def counter(**options):
    return jl.from_step(lambda key: 0, lambda at: ({"x": at}, at + 1), **options)


def test_the_users_state_comes_back_from_orbax_as_it_went_in(tmp_path):
    seen = []

    def init(key):
        return {
            "key": key,
            "big": 2**70,
            "low": -3,
            "real": 0.1,
            "flag": True,
            "wide": np.array([2**40]),
            "jax": jnp.ones(2),
        }

    def step(state):
        seen.append(state)
        return {"x": 0}, state | {"big": state["big"] + 1}

    loader = jl.from_step(init, step, length=9).compiled(2, prefetch=0)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", loader.step(loader.init())[1])
        checkpointer.wait_until_finished()
        tree = checkpointer.restore(tmp_path / "state")
    first = seen[0]
    seen.clear()
    fresh = jl.from_step(init, step, length=9).compiled(1, prefetch=0)
    fresh.step(fresh.restore(tree))
    (state,) = seen
    assert {name: type(leaf) for name, leaf in state.items()} == {name: type(leaf) for name, leaf in first.items()}
    assert [state[name] for name in ("big", "low", "real", "flag", "wide")] == [2**70 + 2, -3, 0.1, True, 2**40]
    assert state["key"] == first["key"]


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s | {"extra": 1}, r"structure changed at state\['extra'\]"),
        (lambda s: {"a": jnp.zeros(3)}, r"state\['a'\] changed from float32\[2\] to float32\[3\]"),
        (lambda s: {"a": jnp.zeros(2, int)}, r"state\['a'\] changed from float32\[2\] to int32\[2\]"),
    ],
)
def test_a_state_that_changes_form_names_the_leaf(change, message, jit):
    loader = jl.from_step(lambda key: {"a": jnp.zeros(2)}, lambda s: ({"x": 1}, change(s)), jit=jit).compiled(2)
    with pytest.raises(ValueError, match=message):
        loader.step(loader.init())


def test_stop_iteration_ends_an_epoch_and_the_next_has_a_new_key():
    def step(state):
        if state[1] == 5:
            raise StopIteration
        return (state[0], state[1]), (state[0], state[1] + 1)

    loader = jl.from_step(lambda key: (int(jax.random.bits(key)) >> 1, 0), step).compiled(5, last_batch="pad")
    rows, state = run(loader, loader.init(), 2)
    assert (rows["1"].tolist(), len(set(rows["0"])), state.epoch, state.offset) == ([0, 1, 2, 3, 4] * 2, 2, 2, 0)


@pytest.mark.parametrize("size", [1, 2, 7])
def test_chunks_are_cut_to_any_batch_size_and_feed_dali(size):
    source = jl.from_step(lambda key: 0, lambda at: ({"x": at + np.arange(3)}, at + 3), chunk=3, length=10)
    loader = source.compiled(size, transform=lambda s: {"x": fn.copy(s["x"]) * 2})
    assert run(loader, loader.init(), 14 // size)[0]["x"].tolist() == [2 * (at % 10) for at in range(14)]


def test_take_gives_an_endless_stream_epochs_that_carry_on():
    loader = counter().take(5).compiled(5)
    rows, state = run(loader, loader.init(), 2)
    assert (rows["x"].tolist(), state.epoch, loader.steps_per_epoch) == (list(range(10)), 2, 1)


def test_an_iterable_is_fast_forwarded_and_two_states_both_get_right_answers():
    made = []
    source = jl.from_iterable(lambda seed: made.append(seed) or range(100))
    loader = source.compiled(4, prefetch=0)
    early = loader.step(loader.init())[1]
    _, late = run(loader, early, 5)
    assert len(made) == 1
    with pytest.warns(UserWarning, match="rebuilt and replayed"):
        assert [int(loader.step(state)[0]["value"][0]) for state in (early, late, early)] == [4, 24, 4]
    assert int(source.compiled(4).step(late)[0]["value"][0]) == 24
    assert len(set(made)) == 1


def test_an_iterator_that_refills_one_buffer_is_copied():
    def refilling(seed):
        buffer = np.zeros(1)
        for at in range(4):
            buffer[0] = at
            yield buffer

    assert first_batch(jl.from_iterable(refilling).take(4))["value"].ravel().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: jl.from_iterable(x for x in range(3)), TypeError, r"lambda seed"),
        (lambda: counter().shuffle(), TypeError, r"\.cache"),
        (lambda: counter().split({"a": 1.0}), TypeError, r"\.cache"),
        (lambda: counter()[:3], TypeError, r"\.cache"),
        (lambda: first_batch(counter(chunk=2, length=4)), ValueError, "chunk=2"),
        (lambda: first_batch(jl.from_step(lambda key: "a", print, length=2)), ValueError, "state is a str"),
        (lambda: first_batch(jl.from_iterable(lambda seed: []).take(2)), jl.LoaderError, "gave no item"),
        (lambda: first_batch(numbers(3).map(lambda record: 1)), ValueError, "must return a dict"),
    ],
)
def test_refusals(action, error, message):
    with pytest.raises(error, match=message):
        action()
