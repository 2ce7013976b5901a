import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_loader as jl
from tests.support import Counting, assert_same, numbers, run


def walk(state):
    key, own = jax.random.split(state["key"])
    rows = {"n": state["n"] + jnp.arange(3), "u": jax.random.uniform(own, (3,)) * state["scale"]}
    return rows, {"key": key, "n": state["n"] - 3, "scale": state["scale"] * 0.5, "flags": ~state["flags"]}


def walker(**options):
    return jl.from_step(
        lambda key: {"key": key, "n": 1, "scale": 1.0, "flags": jnp.array([True, False, True])},
        walk,
        jit=True,
        **options,
    )


SOURCES = {
    "shuffled": lambda: (
        jl.from_arrays({"x": np.arange(11), "y": np.ones((11, 2)), "name": ["a"] * 11}).select("x", "y").shuffle()
    ),
    "large": lambda: (
        numbers(1000).filter(lambda r: r["x"] % 7).split({"a": 0.5, "b": 0.5})["a"][::-1].shuffle().take(13)
    ),
    "combined": lambda: jl.zip(
        {"a": jl.concat([numbers(4).shuffle(), numbers(5, 9)]), "b": numbers(9).shuffle(seed=2)}
    ),
    "chunks": lambda: walker(chunk=3, length=10).rename({"n": "m"}),
}


def assert_traced_equals_eager(loader, state, steps):
    def body(loader, state):
        return jax.lax.scan(lambda state, _: ((pair := loader.step(state))[1], pair), state, length=steps)[1]

    traced = jax.device_get(jax.jit(body)(loader, state))
    for at, (batch, after) in enumerate(loader.iterate(state, steps)):
        own_batch, own_state = jax.tree.map(lambda stacked, at=at: stacked[at], traced)
        assert_same(own_batch, batch)
        assert own_state == after


@pytest.mark.parametrize("policy", ["fill", "pad", "drop"])
@pytest.mark.parametrize("name", SOURCES)
def test_a_traced_step_equals_an_eager_one(name, policy):
    source = SOURCES[name]()
    single = source.compiled(1)
    assert_traced_equals_eager(source.compiled(4, last_batch=policy), single.seek(single.init(2**40 + 1), step=7), 7)


def test_tiny_endless_and_far_away():
    tiny = numbers(3).shuffle().compiled(8, jax_transform=lambda batch, key: {**batch, "u": jax.random.bits(key, (8,))})
    assert_traced_equals_eager(tiny, tiny.seek(tiny.init(), epoch=2**32 - 4), 3)
    assert_traced_equals_eager(tiny, tiny.seek(tiny.init(), step=2**32 - 2), 3)
    for endless in (walker().compiled(2), walker(chunk=3).compiled(2)):
        assert_traced_equals_eager(endless, endless.init(), 4)


@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit])
def test_a_traced_batch_is_sharded(axes):
    sharding = NamedSharding(jax.make_mesh((4,), ("data",), (axes,)), PartitionSpec("data"))
    loader = numbers(20).shuffle().compiled(8, sharding=sharding)
    batch, state = jax.jit(lambda loader, state: loader.step(state))(loader, loader.init())
    assert batch["x"].sharding.is_equivalent_to(sharding, 1)
    assert_same(batch, loader.step(loader.init())[0])
    assert state.offset == 8


def test_a_training_step_is_traced_once_and_takes_the_data_as_an_argument(tmp_path):
    traces = []

    @jax.jit
    def train(total, loader, state):
        traces.append(1)
        batch, state = loader.step(state)
        return total + batch["x"].sum(), state

    def compiled():
        return jl.from_arrays({"x": np.arange(6000).reshape(6, 1000) % 7}).shuffle().compiled(3)

    loader, total = compiled(), jnp.int32(0)
    state = loader.init()
    for _ in range(5):
        total, state = train(total, loader, state)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        loader = compiled()
        state = loader.restore(checkpointer.restore(tmp_path / "state"))
    total, state = train(total, loader, state)
    assert (len(traces), state.epoch, int(total)) == (1, 3, 3 * (np.arange(6000) % 7).sum())
    program = jax.make_jaxpr(lambda loader, state: loader.step(state))(loader, state)
    assert (6, 1000) in [value.shape for value in program.in_avals]
    assert all(np.size(constant) < 1000 for constant in program.consts)
    assert "callback" not in str(program)


def test_loaders_of_other_data_share_a_trace_but_not_batches():
    step = jax.jit(lambda loader, state: loader.step(state)[0]["x"])
    loaders = [numbers(4).compiled(2), numbers(4, 10).compiled(2), numbers(4)[1:].compiled(2)]
    assert [step(loader, loader.init()).tolist() for loader in loaders] == [[0, 1], [10, 11], [1, 2]]


@pytest.mark.parametrize(
    ("loader", "reason"),
    [
        (lambda: numbers(5).map(dict).compiled(2), r"map\(dict\)"),
        (lambda: jl.mix({"a": numbers(5)}).compiled(2), "mix"),
        (lambda: numbers(5).compiled(2, transform=lambda s: {"x": s["x"] + 1}), "DALI"),
        (lambda: numbers(5).compiled(2, last_batch="partial"), "partial"),
    ],
)
def test_other_loaders_point_to_scan(loader, reason):
    loader = loader()
    with pytest.raises(jl.LoaderError, match=reason + r".*loader\.scan"):
        jax.jit(loader.step)(loader.init())
    with pytest.raises(jl.LoaderError, match=r"loader\.scan"):
        jax.jit(lambda loader, state: loader.step(state))(loader, loader.init())
    state = loader.init()
    with pytest.raises(jl.LoaderError, match=r"loader\.scan"):  # Or the one batch would be compiled in.
        jax.jit(lambda: loader.step(state)[0])()


def accumulate(total, batch):
    return total + batch["x"].sum(), batch["x"].max()


@pytest.mark.parametrize("policy", ["fill", "partial"])
def test_scan_works_for_any_loader(policy):
    loader = numbers(70).shuffle().map(dict).compiled(2 + (policy == "partial"), last_batch=policy)
    total, state, largest = loader.scan(accumulate, 0, loader.init(), 40)
    rows, after = run(loader, loader.init(), 40)
    assert (int(total), state) == (rows["x"].sum(), after)
    assert largest.tolist() == [int(batch["x"].max()) for batch, _ in loader.iterate(loader.init(), 40)]
    total, state, largest = loader.scan(accumulate, 5, after, 0)
    assert (int(total), state, largest.shape) == (5, after, (0,))


def test_scan_holds_a_bounded_number_of_batches():
    items, read_when_traced = Counting(1000), []

    def note(carry, batch):
        read_when_traced.append(len(items.reads))
        return carry, None

    loader = jl.from_sequence(items).compiled(1, prefetch=0)
    loader.scan(note, 0, loader.init(), 320)
    assert read_when_traced == [32]


def test_scan_under_jit():
    loader = numbers(10).shuffle().compiled(4)
    inside = jax.jit(lambda loader, state: loader.scan(accumulate, 0, state, 5))(loader, loader.init())
    outside = loader.scan(accumulate, 0, loader.init(), 5)
    assert (int(inside[0]), inside[1], inside[2].tolist()) == (90, outside[1], outside[2].tolist())
