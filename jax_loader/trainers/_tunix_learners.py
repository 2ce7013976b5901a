"""The feed for Tunix's RL learners, which take prompts as text and have no data hooks."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jax_loader._base.errors import LoaderError
from jax_loader._loader.jax_transform import Batch
from jax_loader._loader.stateful import LoaderIterator
from jax_loader.trainers._tunix_checkpoints import Position
from jax_loader.trainers._valid_rows import valid_rows


class PromptFeed:
    """Gives a learner its batches, and works out from its count of updates how many rows it has trained on.

    A learner that resumes always discards some rows from the start of its dataset. It gets copies of one row for that.
    """

    def __init__(self, learner: Any, batches: LoaderIterator, size: int, rows_used: int) -> None:
        self._learner, self._batches, self._size, self._rows_used = learner, batches, size, rows_used
        self._starts = deque([(-rows_used, batches.state_dict())])  # Each batch's first row and state.
        self._given = 0
        engine = learner.rl_engine
        actor, config = engine.actor_trainer, engine.cluster_config.training_config
        self._first_step, self._limit = actor.train_steps, math.inf
        self._mini_batch, self._iterations = config.mini_batch_size or size, learner.algo_config.num_iterations
        if size % self._mini_batch:
            raise ValueError(f"Tunix's mini_batch_size of {self._mini_batch} must divide the loader's batch of {size}")
        self._updates_per_batch = size // self._mini_batch * self._iterations
        if _is_agentic(learner):
            self._discarded = engine.global_steps * size
        else:
            micro_batch = None if config.sequence_packing_enabled else config.train_micro_batch_size
            self._discarded = actor.iter_steps * (micro_batch or self._mini_batch)
            if config.max_steps is not None:  # Resumed within a batch, Tunix would run on past an unbroken run's end.
                last = math.ceil(config.max_steps / self._updates_per_batch) * self._updates_per_batch
                self._limit = max(0, last - self._first_step) // self._iterations * self._mini_batch

    def position(self, step: int) -> Position:
        updates = step - self._first_step
        if _is_agentic(self._learner):  # Its episodes end in any order, so only whole batches count.
            rows = updates // self._updates_per_batch * self._size
        else:
            rows = math.ceil(updates / self._iterations) * self._mini_batch
        if rows - self._given >= self._size:
            raise LoaderError(
                "The learner has made more updates than its prompts allow, so this version of Tunix resumes in a way "
                "that train_tunix does not know. Use a version that the manual names"
            )
        rows = min(rows, self._given)
        while len(self._starts) > 1 and self._starts[1][0] <= rows:
            self._starts.popleft()
        start, state = self._starts[0]
        return Position(state, rows - start)

    def dataset(self) -> Iterator[Batch] | None:
        """`None` if the run is over. Tunix would fail on an empty dataset, and train past `max_steps` on any other."""
        pieces = self._pieces()
        if (first := next(pieces, None)) is None:
            return None
        whole, rest = divmod(self._discarded, self._size)
        copies = _take(first, np.zeros(self._size, int))
        real = _in_batches(itertools.chain([_take(copies, slice(rest)), first], pieces), self._size)
        return itertools.chain(itertools.repeat(copies, whole), real)

    def _pieces(self) -> Iterator[Batch]:
        start = -self._rows_used
        while self._given < self._limit and (batch := next(self._batches, None)) is not None:
            prompts = prompt_rows(self._learner, batch)
            stop = start + (_rows(prompts) if prompts else 0)
            self._starts.append((stop, self._batches.state_dict()))
            if prompts and stop > 0:
                piece = _take(prompts, slice(max(0, -start), int(min(stop, self._limit)) - start))
                self._given += _rows(piece)
                yield piece
            start = stop


def prompt_rows(learner: Any, batch: Batch) -> Batch | None:
    """The batch's real rows as NumPy arrays, with the text of each under `prompts`."""
    if (kept := valid_rows(batch)) is None:
        return None
    if "prompts" not in kept:
        if "tokens" not in kept or "tokens_length" in kept or _is_agentic(learner):
            tokens = "" if _is_agentic(learner) else ", or the unpadded 'tokens' of chat(prompt_only=True)"
            raise ValueError(
                f"This learner needs text in the field 'prompts'{tokens}, and the batch has {list(kept)}. "
                "Use .rename, and name the field in compiled(host=...)"
            )
        rows = (np.asarray(row).tolist() for row in kept.pop("tokens"))
        kept["prompts"] = _objects(_text(learner.rl_engine.tokenizer, row) for row in rows)
    # Tunix flattens every array when it cuts micro-batches, so each row becomes one element.
    return {name: np.asarray(own) if own.ndim == 1 else _objects(np.asarray(own)) for name, own in kept.items()}


def _text(tokenizer: Any, tokens: list[int]) -> str:
    text = tokenizer.decode(tokens)
    if list(tokenizer.encode(text))[-len(tokens) :] != tokens:  # Tunix adds or removes a BOS itself.
        raise ValueError(
            f"Tunix takes prompts as text, and its tokenizer does not turn {text!r:.200} back into the same tokens. "
            "Give the engine and chat the same tokenizer object, or put the text in the field 'prompts'"
        )
    return str(text)


def _is_agentic(learner: Any) -> bool:
    return hasattr(learner, "agent_class")


def _objects(rows: Iterable[Any]) -> np.ndarray:
    return np.fromiter(rows, object)


def _rows(batch: Batch) -> int:
    return len(batch["prompts"])


def _take(batch: Batch, rows: Any) -> Batch:
    return {name: field[rows] for name, field in batch.items()}


def _in_batches(pieces: Iterator[Batch], size: int) -> Iterator[Batch]:
    """Batches of `size` rows, but for the last. Tunix counts its steps by the size of the first."""
    held = next(pieces)
    for piece in pieces:
        held = {name: np.concatenate([held[name], piece[name]]) for name in held}
        while _rows(held) >= size:
            yield _take(held, slice(size))
            held = _take(held, slice(size, None))
    if _rows(held):
        yield held
