from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jax_loader as jl
from jax_loader.trainers import train_tunix
from tests.trainers.stand_ins import AgenticLearner, Killed, Learner, PreferenceTrainer, Trainer


def numbered(count, read=None, size=2, **options):
    """Rows whose two tokens are their number. `read` collects the numbers that are read."""
    source = jl.from_arrays({"tokens": np.arange(count).repeat(2).reshape(-1, 2)}).shuffle()
    read = [] if read is None else read
    source = source.map(lambda record: read.append(int(record["tokens"][0])) or record)
    return source.compiled(size, prefetch=0, deterministic=False, **options)


def numbers(batches):
    return [number for batch in batches for number in batch["input_tokens"][:, 0].tolist()]


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_killed_trainer_goes_on_from_its_checkpoint_and_reads_nothing_before_it(tmp_path, accumulate):
    whole, read = Trainer(tmp_path / "whole", 6, accumulate=accumulate), []
    train_tunix(whole, loader := numbered(50), state=loader.init(3))
    with pytest.raises(Killed):
        killed = Trainer(tmp_path / "parts", 6, accumulate=accumulate, every=4, kill_at=5)
        train_tunix(killed, loader, state=loader.init(3))
    train_tunix(resumed := Trainer(tmp_path / "parts", 6, accumulate=accumulate), numbered(50, read))
    assert numbers(resumed.seen) == numbers(whole.seen)[8 * accumulate :]
    assert sorted(read) == sorted(numbers(resumed.seen))  # Threads read a batch's rows in any order.
    assert len(read) == 4 * accumulate


def test_the_closing_checkpoint_leaves_batches_that_no_update_used(tmp_path):
    train_tunix(first := Trainer(tmp_path, accumulate=2), numbered(10), epochs=1)
    train_tunix(second := Trainer(tmp_path, accumulate=2), numbered(10), epochs=2)
    assert sorted(numbers(first.seen)) == list(range(10))
    assert numbers(second.seen)[:2] == numbers(first.seen)[8:]
    assert len(second.seen) == 6


def test_a_trainer_trains_on_when_its_limit_is_raised(tmp_path):
    train_tunix(trainer := Trainer(tmp_path, 2), numbered(10))
    trainer.config.max_steps = 5
    train_tunix(trainer, numbered(10))
    assert sorted(numbers(trainer.seen)) == list(range(10))


def test_every_evaluation_is_the_same_whole_epoch(tmp_path):
    train_tunix(trainer := Trainer(tmp_path, 3), numbered(10), numbered(6))
    first, *later = map(numbers, trainer.evaluations)
    assert sorted(first) == list(range(6))
    assert later == [first, first]


def test_other_data_and_foreign_checkpoints_are_refused_until_the_way_out_is_taken(tmp_path):
    train_tunix(Trainer(tmp_path / "ours", 2), numbered(10))
    with pytest.raises(jl.StateMismatchError):
        train_tunix(Trainer(tmp_path / "ours", 3), numbered(12))
    train_tunix(trainer := Trainer(tmp_path / "ours", 3), numbered(12), allow_changed=True)
    assert len(trainer.seen) == 1

    Trainer(tmp_path / "theirs").checkpoint_manager.save(2, None, force=True)
    with pytest.raises(jl.StateMismatchError, match=r"holds no loader state.*state="):
        train_tunix(Trainer(tmp_path / "theirs", 3), loader := numbered(10))
    train_tunix(trainer := Trainer(tmp_path / "theirs", 3), loader, state=(state := loader.seek(loader.init(), step=2)))
    assert numbers(trainer.seen) == loader.step(state)[0]["tokens"][:, 0].tolist()


DOCUMENTS = jl.from_sequence(
    [{"tokens": [1, 2, 3], "loss_mask": [False, False, True]}, {"tokens": [4, 5], "loss_mask": [True, True]}]
)


def inputs_of(source, folder, trainer=None, size=1, **options):
    train_tunix(trainer := trainer or Trainer(folder), source.compiled(size, **options), epochs=1)
    return {name: np.asarray(field).astype(int).tolist() for name, field in trainer.seen[0].items()}


LABELLED = jl.from_sequence([{"tokens": [1, 2, 3], "labels": [-100, -100, 3]}, {"tokens": [4, 5], "labels": [4, 5]}])


@pytest.mark.parametrize(("documents", "targets"), [(DOCUMENTS, False), (DOCUMENTS, True), (LABELLED, False)])
def test_packed_documents_neither_see_nor_predict_each_other(tmp_path, documents, targets):
    found = inputs_of(documents.pack(6, strategy="best_fit", targets=targets), tmp_path)
    attention = np.zeros((6, 6), int)
    attention[:3, :3], attention[3:5, 3:5] = np.tri(3), np.tri(2)
    assert found == {
        "input_tokens": [[1, 2, 3, 4, 5, 0]],
        "input_mask": [[0, 0, 1, 0, 1, 0]],
        "positions": [[0, 1, 2, 0, 1, 0]],
        "attention_mask": [attention.tolist()],
    }


def test_padding_carries_no_loss(tmp_path):
    found = inputs_of(DOCUMENTS.select("tokens").pad(4, value=9), tmp_path, size=3, last_batch="pad")
    assert found["input_mask"] == [[0, 1, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]]
    with pytest.raises(ValueError, match="'tokens' padded on the right"):
        inputs_of(DOCUMENTS.pad(4, side="left"), tmp_path / "left", size=2)


def test_a_trainers_own_loss_and_input_function_get_the_batch_as_it_is(tmp_path):
    own_loss, own_inputs = Trainer(tmp_path / "loss"), Trainer(tmp_path / "inputs")
    own_loss.loss_fn = lambda model, tokens, tokens_length: None
    own_inputs.gen_model_input_fn = lambda batch: {"input_tokens": batch["tokens"] + 1}
    rows = DOCUMENTS.select("tokens").pad(3)
    assert inputs_of(rows, None, own_loss) == {"tokens": [[1, 2, 3]], "tokens_length": [3]}
    assert inputs_of(rows, None, own_inputs) == {"input_tokens": [[2, 3, 4]]}


def test_flash_attention_needs_a_loss_that_takes_the_segments(tmp_path):
    plain, own, rows = Trainer(tmp_path), Trainer(tmp_path), DOCUMENTS.pack(5)
    plain.model = own.model = SimpleNamespace(config=SimpleNamespace(use_flash_attention=True))
    with pytest.raises(ValueError, match="attend to each other"):
        inputs_of(rows, None, plain)
    own.loss_fn = lambda model, input_tokens, segment_ids: None
    assert inputs_of(rows, None, own)["segment_ids"] == [[1, 1, 1, 2, 2]]


PAIRS = jl.from_sequence(
    [{"prompt": [1, 2, 3], "chosen": [4], "rejected": [5, 0]}, {"prompt": [6], "chosen": [7, 8], "rejected": [9]}]
)


def test_pairs_get_their_masks_and_lose_their_empty_rows(tmp_path):
    rows = PAIRS.pad(3, fields=["prompt"], side="left").pad(2, fields=["chosen", "rejected"])
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:4], "data"), jax.P("data"))
    found = inputs_of(rows, None, PreferenceTrainer(tmp_path), size=4, last_batch="pad", sharding=sharding)
    assert (found["prompt_ids"], found["prompt_mask"]) == ([[1, 2, 3], [0, 0, 6]], [[1, 1, 1], [0, 0, 1]])
    assert (found["chosen_ids"], found["chosen_mask"]) == ([[4, 0], [7, 8]], [[1, 0], [1, 1]])
    assert (found["rejected_ids"], found["rejected_mask"]) == ([[5, 0], [9, 0]], [[1, 1], [1, 0]])


def test_a_prompt_padded_on_the_right_is_refused_though_the_first_has_no_padding(tmp_path):
    with pytest.raises(ValueError, match="'prompt' padded on the left"):
        inputs_of(PAIRS.pad(3), None, PreferenceTrainer(tmp_path))
    with pytest.raises(ValueError, match="needs padded preference pairs"):
        inputs_of(DOCUMENTS.pad(3), None, PreferenceTrainer(tmp_path))


def prompts(count=40, read=None, size=4, **options):
    source = jl.from_sequence([{"prompts": f"q{at}", "answer": at, "pair": [at, -at]} for at in range(count)]).shuffle()
    read = [] if read is None else read
    source = source.map(lambda record: read.append(record["prompts"]) or record)
    return source.compiled(size, host=["prompts"], prefetch=0, deterministic=False, **options)


def asked(learner):
    rows = [row for batch in learner.actor.seen for row in batch]
    assert all(row["prompts"] == f"q{row['answer']}" == f"q{-row['pair'][1]}" for row in rows)
    return [row["prompts"] for row in rows]


@pytest.mark.parametrize(
    ("kind", "settings", "saved", "rows_saved"),
    [
        (Learner, {}, 3, 12),
        (Learner, {"mini": 2}, 1, 2),
        (Learner, {"mini": 2, "micro": 1}, 3, 6),
        (Learner, {"iterations": 2}, 4, 8),
        (Learner, {"mini": 2, "micro": 1, "iterations": 2}, 2, 2),
        (AgenticLearner, {}, 3, 12),
    ],
)
def test_a_killed_learner_trains_on_the_prompts_of_an_unbroken_one(tmp_path, kind, settings, saved, rows_saved):
    train_tunix(whole := kind(tmp_path / "whole", 8, **settings), prompts())
    with pytest.raises(Killed):
        train_tunix(kind(tmp_path / "parts", 8, every=saved, kill_at=saved, **settings), prompts())
    train_tunix(resumed := kind(tmp_path / "parts", 8, **settings), prompts(read=(read := [])))
    assert asked(resumed) == asked(whole)[rows_saved * settings.get("iterations", 1) :]
    assert len(read) == len(set(read))
    assert not set(read) & set(list(dict.fromkeys(asked(whole)))[: rows_saved // 4 * 4])


def test_a_finished_learner_trains_no_further(tmp_path):
    train_tunix(Learner(tmp_path, 2), prompts())
    train_tunix(finished := Learner(tmp_path, 2), prompts())
    assert not asked(finished)


def test_a_learner_resumes_with_another_batch_size_and_keeps_its_own_metadata(tmp_path):
    with pytest.raises(Killed):
        train_tunix(first := Learner(tmp_path, mini=2, every=3, kill_at=3), prompts(20), epochs=1)
    train_tunix(second := Learner(tmp_path, mini=1), prompts(20, size=2), epochs=1)
    assert sorted(asked(first) + asked(second)) == sorted(f"q{at}" for at in range(20))
    assert second.actor.checkpoint_manager.metadata(17)["global_step"] == 14  # The closing save, which has none.


def test_a_learner_gets_whole_batches_of_real_rows(tmp_path):
    train_tunix(learner := Learner(tmp_path), prompts(6, last_batch="pad"), prompts(5, last_batch="pad"), epochs=2)
    assert sorted(asked(learner)) == sorted([f"q{at}" for at in range(6)] * 2)
    assert [[len(batch["prompts"]) for batch in own] for own in learner.actor.evaluations] == [[4, 1]] * 3


def test_a_learner_that_trains_on_what_it_should_discard_is_stopped(tmp_path):
    train_tunix(Learner(tmp_path, 3), prompts())
    (changed := Learner(tmp_path, 9)).discards = lambda: 0
    with pytest.raises(jl.LoaderError, match="more updates than its prompts allow"):
        train_tunix(changed, prompts())


def test_tokens_become_text_only_if_the_text_gives_them_back(tmp_path):
    loader = jl.from_sequence([{"tokens": list(b"hi")}, {"tokens": list(b"Yes")}]).compiled(2, host=["tokens"])
    train_tunix(learner := Learner(tmp_path / "same"), loader, epochs=1)
    assert learner.actor.seen == [[{"prompts": "hi"}, {"prompts": "Yes"}]]
    (lossy := Learner(tmp_path / "lossy")).rl_engine.tokenizer.decode = lambda ids: bytes(ids).decode().lower()
    with pytest.raises(ValueError, match="does not turn 'yes' back"):
        train_tunix(lossy, loader, epochs=1)


def test_mistakes_are_named(tmp_path):
    (hooked := Trainer(tmp_path, 1)).with_data_hooks(object())
    images = {"tokens": [[1, 2]], "patches": [[0]]}
    for error, cause, trainer, loader in [
        (TypeError, "must be a Loader", Trainer(tmp_path, 1), DOCUMENTS),
        (TypeError, "Expected a PeftTrainer", object(), numbered(4)),
        (ValueError, "Pass epochs=", Trainer(tmp_path), numbered(4)),
        (ValueError, "has data hooks", hooked, numbered(4)),
        (ValueError, "needs the field 'tokens'", Trainer(tmp_path, 1), jl.from_arrays({"x": [1]}).compiled(1)),
        (ValueError, "needs text in the field 'prompts'", Learner(tmp_path, 1), DOCUMENTS.pad(3).compiled(2)),
        (ValueError, "ignore the images", Trainer(tmp_path, 1), jl.from_arrays(images).compiled(1)),
        (ValueError, "must divide", Learner(tmp_path, 1, mini=3), prompts()),
    ]:
        with pytest.raises(error, match=cause):
            train_tunix(trainer, loader)
