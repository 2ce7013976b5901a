"""`train_tunix`, and its feed for Tunix's supervised and preference trainers."""

import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax.numpy as jnp

from jax_loader._base.checks import whole_number
from jax_loader._loader.jax_transform import Batch
from jax_loader._loader.loader import Loader
from jax_loader._state.state import LoaderState
from jax_loader.trainers._token_rows import PaddingCheck, real_tokens, token_rows
from jax_loader.trainers._tunix_checkpoints import Position, StateSaver, saved_position
from jax_loader.trainers._tunix_learners import PromptFeed, prompt_rows
from jax_loader.trainers._valid_rows import valid_rows

_PAIR_SIDES = {"prompt": "left", "chosen": "right", "rejected": "right"}


def train_tunix(
    trainer: Any,
    loader: Loader,
    evaluation: Loader | None = None,
    *,
    state: LoaderState | None = None,
    epochs: int | None = None,
    allow_changed: Collection[str] | bool = (),
    **options: Any,
) -> None:
    """Runs a Tunix trainer on a loader, in place of `trainer.train(train_ds, eval_ds)`.

    The loader's state goes into each of the trainer's checkpoints. A trainer that has restored one carries on from
    that state, and no earlier batch is made again.

    Args:
        trainer: A `PeftTrainer`, a `DPOTrainer`, or an RL learner such as `GRPOLearner`.
        loader: The training data. Its fields are converted to those that the trainer takes.
        evaluation: Every evaluation runs the same whole epoch of this loader.
        state: Where to start if no checkpoint holds a state. By default `loader.init()`.
        epochs: Training ends after this many, or at the trainer's `max_steps` if that comes first.
        allow_changed: As for `Loader.restore`.
        options: For `trainer.train`, such as `skip_jit`.
    """
    for name, given in ("loader", loader), ("evaluation", evaluation or loader):
        if not isinstance(given, Loader):
            raise TypeError(f"{name} must be a Loader, not a {type(given).__name__}. Pass source.compiled(batch_size)")
    is_learner = hasattr(trainer, "rl_engine")
    updater = trainer.rl_engine.actor_trainer if is_learner else trainer
    if not hasattr(updater, "checkpoint_manager"):
        raise TypeError(f"Expected a PeftTrainer, a DPOTrainer or an RL learner, not a {type(trainer).__name__}")
    if epochs is None and updater.config.max_steps is None:
        raise ValueError("A loader repeats without end, so this run would too. Pass epochs=, or set Tunix's max_steps")
    if is_learner and isinstance(updater.checkpoint_manager, StateSaver):
        raise ValueError("This learner has trained, and Tunix has closed its engine. Make a new engine and learner")
    if is_learner and any(map(_is_split_over_hosts, (loader, evaluation or loader))):
        raise ValueError(
            "Tunix's learners need every prompt in every process, and host= fields hold only this host's rows. "
            "Pass sharding=NamedSharding(mesh, PartitionSpec())"
        )
    saved = saved_position(updater, required=state is None)
    first = loader.restore(saved.state, allow_changed=allow_changed) if saved else state or loader.init()
    batches = loader.iterator(first, epochs=None if epochs is None else whole_number("epochs", epochs, 1))

    if is_learner:
        prompts = PromptFeed(trainer, batches, loader.batch_size, saved.rows if saved else 0)
        StateSaver.install(updater, prompts.position)
        held_out = _Epoch(evaluation, lambda batch: prompt_rows(trainer, batch)) if evaluation else None
        if (train_ds := prompts.dataset()) is None:
            trainer.rl_engine.close()
        else:
            trainer.train(train_ds, held_out, **options)
        return
    if not isinstance(trainer.data_hooks, _DataHooks | None):
        raise ValueError("This trainer has data hooks, which Tunix reads in place of a loader. Remove with_data_hooks")
    if trainer.data_hooks is None:
        trainer.with_gen_model_input_fn(_with_loss_inputs(trainer, trainer.gen_model_input_fn))
    StateSaver.install(trainer, lambda _: Position(batches.state_dict()))
    held_out = _Epoch(evaluation, _converter(trainer)) if evaluation else None
    trainer.with_data_hooks(_DataHooks(filter(None, map(_converter(trainer), batches)), held_out))
    trainer.train((), held_out, **options)


def _is_split_over_hosts(loader: Loader) -> bool:
    loader._compiled.prepare()
    return len(loader._compiled.placement.share(loader.batch_size)[0]) < loader.batch_size


class _Epoch:
    """A dataset whose every use is the loader's first epoch."""

    def __init__(self, loader: Loader, convert: Callable[[Batch], Batch | None]) -> None:
        self._loader, self._convert, self._state = loader, convert, loader.init()
        loader.epoch(self._state)  # An endless source is refused now, and not at the first evaluation.

    def __iter__(self) -> Iterator[Batch]:
        return filter(None, (self._convert(batch) for batch, _ in self._loader.epoch(self._state)))


class _DataHooks:
    """Tunix's `DataHooks`. A trainer that has them skips no batches when it resumes."""

    def __init__(self, batches: Iterator[Batch], evaluation: _Epoch | None) -> None:
        self._batches, self._evaluation = batches, evaluation
        self._evaluating: Iterator[Batch] | None = None

    def load_next_train_batch(self, trainer: Any) -> Batch | None:
        last = trainer.config.max_steps
        return None if last is not None and trainer.train_steps >= last else next(self._batches, None)

    def load_next_eval_batch(self, trainer: Any) -> Batch | None:
        self._evaluating = self._evaluating or iter(self._evaluation or ())
        if (batch := next(self._evaluating, None)) is None:
            self._evaluating = None
        return batch


def _converter(trainer: Any) -> Callable[[Batch], Batch | None]:
    """What is done to each batch outside the jitted step. It gives `None` for a batch with no row left."""
    if not hasattr(trainer, "dpo_config"):
        check = PaddingCheck({"tokens": "right"})

        def checked(batch: Batch) -> Batch:
            if "input_tokens" in inspect.signature(trainer.loss_fn).parameters:
                check(batch)
            return batch

        return checked
    check = PaddingCheck(_PAIR_SIDES)

    def pairs(batch: Batch) -> Batch | None:
        if (kept := valid_rows(batch)) is None:  # An empty pair would still count in the mean loss.
            return None
        if "prompt_ids" in kept or "prompts" in kept:  # Tunix's own names.
            return kept
        if missing := [name for side in _PAIR_SIDES for name in (side, f"{side}_length") if name not in kept]:
            raise ValueError(
                f"DPOTrainer needs padded preference pairs, and this batch has no {missing[0]!r}, only {list(kept)}. "
                'Use .preferences(model).pad(n, fields=["prompt"], side="left").pad(m, fields=["chosen", "rejected"])'
            )
        check(kept)
        for name, side in _PAIR_SIDES.items():
            kept[f"{name}_ids"] = kept[name].astype(jnp.int32)
            kept[f"{name}_mask"] = real_tokens(kept[name], kept[f"{name}_length"], left=side == "left")
        return kept

    return pairs


def _with_loss_inputs(trainer: Any, own: Callable[[Any], Batch]) -> Callable[[Any], Batch]:
    """The trainer's `gen_model_input_fn`, and then `tokens` to the arguments of Tunix's loss if those are missing."""

    def inputs(batch: Any) -> Batch:
        found, wanted = own(batch), inspect.signature(trainer.loss_fn).parameters
        if "input_tokens" not in wanted or "input_tokens" in found:
            return found
        if "tokens" not in found:
            raise ValueError(f"Tunix's loss needs the field 'tokens', and the batch has {list(found)}. Use .rename")
        if "patches" in found and "patches" not in wanted:
            raise ValueError("Tunix's loss would ignore the images in 'patches'. Give it a loss that takes them")
        flash = getattr(getattr(trainer.model, "config", None), "use_flash_attention", False)
        if flash and "segment_ids" in found and "segment_ids" not in wanted:
            raise ValueError(
                "With use_flash_attention, Tunix's models would let packed documents attend to each other. Use .pad, "
                "or give the trainer a loss function that takes segment_ids and passes them to the model"
            )
        rows = token_rows(found)
        same_document = rows.segment_ids[:, :, None] == rows.segment_ids[:, None, :]
        made = {
            "input_tokens": rows.tokens.astype(jnp.int32),
            "input_mask": jnp.pad(rows.scored[:, :-1], ((0, 0), (1, 0))),  # Tunix marks the tokens to be predicted.
            "positions": rows.positions,
            "attention_mask": jnp.tril(same_document) & (rows.segment_ids > 0)[:, None, :],
            "segment_ids": rows.segment_ids,
        }
        return {name: value for name, value in (found | made).items() if name in wanted}

    return inputs
