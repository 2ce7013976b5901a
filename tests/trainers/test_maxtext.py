"""What MaxText 0.2.7 calls on its input. `benchmarks/trainers.py` runs its real training loop."""

import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from grain.experimental import ElasticIterator

import jax_loader as jl
from jax_loader.trainers import maxtext_iterators

ROWS = jl.from_arrays({"tokens": np.arange(1, 11).repeat(6).reshape(-1, 6)}).shuffle()
DOCUMENTS = jl.from_sequence(
    [{"tokens": [1, 2, 0], "loss_mask": [False, False, True]}, {"tokens": [4, 5], "loss_mask": [True, True]}]
)


def iterators(train, evaluation=None, *, devices=2, rows=4, loaded=4, allow_changed=(), **changes):
    config = {
        "dataset_type": "grain",
        "enable_checkpointing": True,
        "packing": True,
        "max_target_length": 6,
        "data_shuffle_seed": 5,
        "num_epoch": 1,
        "eval_interval": -1 if evaluation is None else 10,
        "eval_steps": -1,
        **dict.fromkeys(["global_batch_size_to_train_on", "global_batch_size_to_eval_on"], rows),
        **dict.fromkeys(["global_batch_size_to_load", "global_batch_size_to_load_eval"], loaded),
    }
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices]).reshape(-1, 2), ("data", "tensor"))
    return maxtext_iterators(SimpleNamespace(**config | changes), mesh, train, evaluation, allow_changed=allow_changed)


def scored(batches, rows=None):
    """The number of each row that carries loss."""
    pairs = ((np.asarray(it["inputs"])[:rows, 0], np.asarray(it["targets_segmentation"])[:rows, 0]) for it in batches)
    return [number for numbers, counted in pairs for number in numbers[counted > 0].tolist()]


def rest(iterator):
    return iter(lambda: next(iterator, None), None)  # `iter(iterator)` would start it again.


def test_the_six_fields_score_only_marked_tokens_within_each_document():
    batch = next(iterators(DOCUMENTS.pack(6, strategy="best_fit"))[0])
    assert {(field.shape, field.dtype.name, len(field.devices())) for field in batch.values()} == {((4, 6), "int32", 2)}
    assert {name: field[0].tolist() for name, field in batch.items()} == {
        "inputs": [1, 2, 0, 4, 5, 0],
        "inputs_position": [0, 1, 2, 0, 1, 0],
        "inputs_segmentation": [1, 1, 1, 2, 2, 0],
        "targets": [2, 0, 4, 5, 0, 0],
        "targets_position": [0, 1, 2, 0, 1, 0],
        "targets_segmentation": [0, 1, 0, 2, 0, 0],
    }
    assert not np.asarray(batch["targets_segmentation"])[1:].any()


def test_rows_with_targets_score_the_token_that_the_next_row_starts_with():
    batch = next(iterators(jl.from_sequence([{"tokens": list(range(1, 10))}]).pack(6, targets=True))[0])
    assert batch["targets"][0].tolist() == [2, 3, 4, 5, 6, 7]
    assert np.count_nonzero(batch["targets_segmentation"]) == 8


def test_training_takes_every_record_once_an_epoch_and_an_endless_mixture_goes_on():
    assert sorted(scored(rest(iterators(ROWS, num_epoch=2)[0]))) == sorted([*range(1, 11)] * 2)
    endless = iterators(jl.mix({"a": ROWS, "b": ROWS}))[0]
    assert len(scored(next(endless) for _ in range(9))) == 36


def test_no_record_falls_in_the_rows_that_maxtext_discards():
    batches = list(rest(iterators(ROWS, devices=4, rows=2, loaded=4)[0]))
    assert {batch["inputs"].shape for batch in batches} == {(4, 6)}
    assert sorted(scored(batches, rows=2)) == list(range(1, 11))


def test_every_evaluation_is_the_same_whole_epoch():
    evaluation = iterators(ROWS, ROWS, num_epoch=3)[1]
    first = scored(evaluation)
    evaluation.reset()
    assert scored([next(evaluation)]) == first[:4]  # As when `eval_steps` ends the loop.
    assert scored(evaluation) == first
    assert sorted(first) == list(range(1, 11))


def test_the_state_is_one_json_for_any_number_of_devices():
    first = iterators(ROWS, num_epoch=2)[0]
    next(first)
    assert isinstance(first.local_iterator, ElasticIterator)  # Or MaxText would fix the number of hosts.
    saved = json.loads(json.dumps(first.local_iterator.get_state()))
    (second := iterators(ROWS, devices=4, num_epoch=2)[0]).local_iterator.set_state(saved)
    assert (found := scored(rest(second))) == scored(rest(first))
    assert len(found) == 16

    other = jl.from_arrays({"tokens": np.ones((7, 6), int)})
    with pytest.raises(jl.StateMismatchError):
        iterators(other)[0].local_iterator.set_state(saved)
    (changed := iterators(other, allow_changed=True, num_epoch=2)[0]).local_iterator.set_state(saved)
    assert scored(rest(changed)) == [1] * 7


@pytest.mark.parametrize(
    ("cause", "sources", "changes"),
    [
        ("dataset_type=grain", [ROWS], {"dataset_type": "tfds"}),
        ("max_target_length is 8", [ROWS], {"max_target_length": 8}),
        ("packing=true", [DOCUMENTS.pack(6)], {"packing": False}),
        ("needs an evaluation source", [ROWS], {"eval_interval": 5}),
        ("endless", [ROWS, jl.mix({"a": ROWS, "b": ROWS})], {}),
        ("enable_emergency_checkpoint", [ROWS], {"enable_emergency_checkpoint": True}),
        ("made from 'tokens'", [ROWS.rename({"tokens": "ids"})], {}),
        ("padded on the right", [DOCUMENTS.pad(6, side="left")], {}),
        ("ignore the images", [jl.from_arrays({"tokens": [[1] * 6], "patches": [[0]]})], {}),
        ("must be a Source", [ROWS.compiled(4)], {}),
    ],
)
def test_what_would_train_wrongly_is_refused(cause, sources, changes):
    with pytest.raises((ValueError, TypeError), match=cause):
        next(iterators(*sources, **changes)[0])
