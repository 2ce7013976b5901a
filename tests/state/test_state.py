import copy
import dataclasses
import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

import jax_loader as jl
from tests.support import Counting, assert_same, numbers, write_photos


def test_a_state_is_a_frozen_value():
    loader = numbers(10).compiled(4)
    state = loader.seek(loader.init(7), step=3)
    assert repr(state) == "LoaderState(step=3, epoch=1, offset=2, seed=7)"
    copies = [pickle.loads(pickle.dumps(state)), copy.deepcopy(state), jax.device_put(state)]
    assert len({state, *copies}) == 1
    assert state != loader.init(7) != loader.init(8)
    assert {type(number) for other in copies for number in (other.step, other.epoch, other.offset)} == {int}
    with pytest.raises(dataclasses.FrozenInstanceError):
        state.step = 4
    with pytest.raises(ValueError, match="read-only"):
        jax.tree.leaves(state)[0][0] = 1
    assert "ShapeDtypeStruct" in repr(jax.eval_shape(lambda state: state, state))


def test_the_structure_is_the_same_for_every_graph_and_small_for_an_indexed_one():
    indexed = jl.concat([numbers(9), numbers(9)]).split({"a": 0.5, "b": 0.5})["a"].shuffle().map(dict).select("x")
    stepped = jl.from_step(lambda key: {"key": key, "n": 0}, lambda s: ({"x": 0}, s))
    states = [source.compiled(2).init() for source in (indexed, stepped, jl.mix({"a": indexed, "b": stepped}))]
    assert len({jax.tree.structure(state) for state in states}) == 1
    assert {leaf.dtype for leaf in jax.tree.leaves(states)} == {np.dtype(np.uint32)}
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(states[0])) < 256


def test_seeds_keep_all_their_bits():
    loader = numbers(1000).shuffle().compiled(8)
    assert (
        loader.init(5)
        == loader.init(jax.random.key(5))
        == loader.init(jax.random.PRNGKey(5))
        == loader.init(np.int64(5))
    )
    seeds = [1, 2**32 + 1, 2**64 - 1, *jax.random.split(jax.random.key(1)), jax.random.key(1, impl="rbg")]
    assert len({tuple(loader.step(loader.init(seed))[0]["x"].tolist()) for seed in seeds}) == len(seeds)
    for seed, error in ((-1, ValueError), (2**64, ValueError), (1.5, TypeError), (None, TypeError)):
        with pytest.raises(error, match="seed"):
            loader.init(seed)


def standard(folder, state, target):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder, target)


def pytree(folder, state, target):
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folder, {"data": state})
        return checkpointer.restore(folder, target and {"data": target})["data"]


def version_one(folder, state, target):
    v1.save(folder, {"data": state})
    return v1.load(folder, target and {"data": target})["data"]


def msgpack(folder, state, target):
    data = flax.serialization.to_bytes({"data": state})
    return (
        flax.serialization.from_bytes({"data": target}, data) if target else flax.serialization.msgpack_restore(data)
    )["data"]


@pytest.mark.parametrize("trip", [standard, pytree, version_one, msgpack])
@pytest.mark.parametrize("with_target", [True, False])
@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_positions_past_32_bits_survive_checkpoints_and_jit(trip, with_target, tmp_path):
    items = Counting(2**40 + 3)
    loader = jl.from_sequence(items).shuffle().compiled(2000, prefetch=0)
    state = loader.seek(loader.init(2**40 + 5), step=2**32 + 10**9)
    assert not items.reads
    assert (state.epoch, state.offset) == divmod(2000 * (2**32 + 10**9), 2**40 + 3)
    assert state.offset > 2**32
    jitted = jax.jit(lambda state: state)(state)
    restored = loader.restore(trip(tmp_path / "state", jitted, loader.init() if with_target else None))
    assert restored == state
    assert_same(loader.step(restored)[0], loader.step(state)[0])


def test_an_abstract_target_and_a_donated_state(tmp_path):
    loader = numbers(10).compiled(4)
    state = loader.seek(loader.init(), step=2)
    assert (
        standard(tmp_path / "state", state, jax.eval_shape(lambda: jax.tree.map(jnp.asarray, loader.init()))) == state
    )
    assert loader.step(jax.jit(lambda state: state, donate_argnums=0)(state))[1].step == 3
    assert state.offset == 8


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: numbers(11).shuffle(), "is for 10 records, and the source has 11"),
        (lambda: numbers(10), r"the state's had shuffle\(\) after from_arrays"),
        (lambda: numbers(10).shuffle().map(dict), "the state's had no map"),
        (lambda: numbers(10).shuffle(seed=1), r"shuffle\(seed=1\)"),
        (lambda: numbers(10)[:9].shuffle(), "had no slice"),
        (lambda: jl.from_arrays({"y": np.arange(10)}).shuffle(), "field names differ"),
        (lambda: jl.from_arrays({"x": np.zeros((10, 2), int)}).shuffle(), "shapes or dtypes differ"),
        (lambda: jl.mix({"a": numbers(10).shuffle()}), "graph is now mix"),
    ],
)
def test_other_data_or_another_graph_is_refused_through_orbax(other, message, tmp_path):
    loader = other().compiled(2)
    state = standard(tmp_path / "state", numbers(10).shuffle().compiled(2).init(), loader.init())
    for call in (loader.step, loader.restore, loader.reset, loader.origins):
        with pytest.raises(jl.StateMismatchError, match=message):
            call(state)


def test_files_are_checked_by_name_and_size_but_not_by_path(tmp_path):
    def loader(name):
        return jl.read_images(tmp_path / name).select("label").compiled(2)

    for name in ("here", "moved", "renamed", "rewritten"):
        write_photos(tmp_path / name, 6)
    (tmp_path / "renamed/cat/0000.jpg").rename(tmp_path / "renamed/cat/zero.jpg")
    (tmp_path / "rewritten/cat/0000.jpg").write_bytes(b"shorter")
    state = loader("here").init()
    assert loader("moved").restore(state) == state
    for name, message in (("renamed", "names differ"), ("rewritten", "file sizes")):
        with pytest.raises(jl.StateMismatchError, match=message):
            loader(name).step(state)
