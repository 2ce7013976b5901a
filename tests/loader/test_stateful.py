import itertools
import json
import pickle
from pathlib import Path

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

import jax_loader as jl
from tests.support import numbers

X = np.random.default_rng(0).normal(size=(22, 3)).astype(np.float32)
RECORDS = [{"x": x, "y": x.sum()} for x in X]


def rows(batches):
    return [batch["x"].tolist() for batch in batches]


@jax.jit
def update(weights, batch):
    return weights - 0.1 * jax.grad(lambda w: ((batch["x"] @ w - batch["y"]) ** 2).mean())(weights)


def train(make_iterator, folder, steps):
    """Written for Grain."""
    iterator, weights, done = make_iterator(), np.zeros(3, np.float32), 0
    with ocp.CheckpointManager(folder) as manager:
        if manager.latest_step() is not None:
            done = manager.latest_step()
            wanted = ocp.args.Composite(
                model=ocp.args.StandardRestore({"w": weights}), data=grain.checkpoint.CheckpointRestore(iterator)
            )
            restored = manager.restore(done, args=wanted)
            weights, iterator = restored.model["w"], restored.data
        for step, batch in enumerate(iterator, done + 1):
            weights = update(weights, batch)
            if step == 7:
                model, data = ocp.args.StandardSave({"w": weights}), grain.checkpoint.CheckpointSave(iterator)
                manager.save(step, args=ocp.args.Composite(model=model, data=data))
            if step == steps:
                break
    return step, np.asarray(weights).tolist()


def from_grain():
    batches = grain.MapDataset.source(RECORDS).shuffle(1).repeat(4).batch(4)
    return iter(batches.to_iter_dataset(grain.ReadOptions(0, 0)))


def from_a_loader():
    return (loader := jl.from_sequence(RECORDS).shuffle().compiled(4)).iterator(loader.init(1), epochs=4)


@pytest.mark.parametrize("make_iterator", [from_grain, from_a_loader])
def test_a_loop_written_for_grain_resumes_exactly(make_iterator, tmp_path):
    whole = train(make_iterator, tmp_path / "whole", None)
    assert train(make_iterator, tmp_path / "parts", 10) != whole
    assert train(make_iterator, tmp_path / "parts", None) == whole
    assert whole[0] == 22


def test_orbax_v1_saves_it_as_it_was_at_the_call_and_restores_it_in_place(tmp_path):
    loader = numbers(10).shuffle().compiled(4)
    iterator, fresh = loader.iterator(loader.init(3)), loader.iterator(loader.init())
    next(iterator)
    saving = v1.save_checkpointables_async(tmp_path / "saved", {"data": iterator})
    expected = rows(itertools.islice(iterator, 3))
    saving.result()
    assert v1.load_checkpointables(tmp_path / "saved", {"data": fresh})["data"] is fresh
    assert rows(itertools.islice(fresh, 3)) == expected


def test_it_gives_the_loaders_batches_and_states_in_every_form():
    loader = numbers(10).shuffle().compiled(4)
    iterator, other = loader.iterator(loader.init(5)), loader.iterator(loader.init())
    for batch, state in loader.iterate(loader.init(5), 6):
        assert (rows([next(iterator)]), iterator.state) == (rows([batch]), state)
        saved = iterator.get_state()
        for form in saved, saved.decode(), json.loads(saved), iterator.state_dict():
            other.state = loader.init()
            other.set_state(form)
            assert other.state == state
        assert loader.restore(iterator.state_dict()) == pickle.loads(pickle.dumps(iterator)).state == state
    iterator.close()
    assert rows([next(iterator)]) == rows([next(other)])


def test_what_get_state_first_wrote_still_loads():
    loader = numbers(10).shuffle().compiled(4)
    iterator = loader.iterator(loader.init())
    iterator.set_state((Path(__file__).parents[1] / "frozen/iterator_1.json").read_bytes())
    assert iterator.state == loader.seek(loader.init(7), step=3)


def epochs_from(checkpoint, policy):
    """Written for torchdata. It saves after every batch, and after every epoch."""
    loader = numbers(10).shuffle().compiled(4 if policy != "fill" else 5, last_batch=policy)
    data, seen, saved = loader.iterator(loader.init(), by_epoch=True), [], []
    if checkpoint:
        data.load_state_dict(checkpoint["data"])
    for epoch in range(checkpoint["epoch"] if checkpoint else 0, 3):
        for batch in data:
            seen.append((epoch, batch["x"].tolist()))
            saved.append({"epoch": epoch, "data": data.state_dict(), "seen": len(seen)})
        saved.append({"epoch": epoch + 1, "data": data.state_dict(), "seen": len(seen)})
    assert checkpoint or len(seen) == 3 * len(data)
    return seen, saved


@pytest.mark.parametrize("policy", ["fill", "drop", "pad", "partial"])
def test_a_loop_that_counts_its_own_epochs_resumes_from_everywhere(policy):
    seen, saved = epochs_from(None, policy)
    for checkpoint in saved:
        assert epochs_from(json.loads(json.dumps(checkpoint)), policy)[0] == seen[checkpoint["seen"] :]


@pytest.mark.parametrize("taken", [1, 3])
def test_by_epoch_every_loop_gets_a_whole_epoch(taken):
    loader = numbers(10).compiled(4, last_batch="partial")
    data = loader.iterator(loader.init(), epochs=2, by_epoch=True)
    assert len(list(itertools.islice(data, taken))) == taken
    assert rows(data) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert (rows(data), data.state.epoch) == ([], 2)


def test_a_failed_step_is_tried_again():
    failing = [True]
    loader = numbers(4).map(lambda r: {"x": r["x"] if r["x"] != 2 or not failing else {}["x"]}).compiled(2, prefetch=0)
    batches = iter(loader.iterator(loader.init(), by_epoch=True))
    next(batches)
    with pytest.raises(jl.RecordError):
        next(batches)
    failing.clear()
    assert rows(batches) == [[2, 3]]


def test_a_stream_of_unknown_length_ends_its_loops_but_has_no_len():
    loader = jl.from_iterable(lambda seed: ({"x": x} for x in range(5))).compiled(2, last_batch="partial")
    data = loader.iterator(loader.init(), by_epoch=True)
    assert data
    assert rows(data) == rows(data) == [[0, 1], [2, 3], [4]]
    with pytest.raises(TypeError, match="unknown length"):
        len(data)


def test_mistakes():
    loader, other = numbers(10).compiled(4), numbers(11).compiled(4)
    iterator = loader.iterator(loader.init())
    foreign, grains = other.iterator(other.init()).get_state(), from_grain().get_state()
    for state, message in (foreign, "11"), (grains, "not a loader state"), (foreign[:30], "not JSON"), (b"[]", "list"):
        with pytest.raises(jl.StateMismatchError, match=message):
            iterator.set_state(state)
    assert iterator.state == loader.init()
    with pytest.raises(TypeError, match="epochs must be an integer"):
        loader.iterator(loader.init(), epochs=1.5)
    endless = numbers(4).sample([1, 1, 1, 1]).compiled(2)
    with pytest.raises(ValueError, match="endless"):
        endless.iterator(endless.init(), by_epoch=True)
