"""`Loader.iterator`: a loader and its newest state as one object, in the shapes that other libraries expect."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jax_loader._base.errors import StateMismatchError
from jax_loader._loader.jax_transform import Batch
from jax_loader._state.state import LoaderState

if TYPE_CHECKING:
    from jax_loader._loader.loader import Loader

_FILE = "state.json"
_LOOP_ENDING = "loop_ending"


class LoaderIterator(Iterator[Batch]):
    """A stateful iterator of batches. Make one with `Loader.iterator`.

    If `next` raises an error, the next call tries the same batch again.
    """

    def __init__(self, loader: Loader, state: LoaderState, epochs: int | None) -> None:
        self._loader, self._epochs = loader, epochs
        self.state = state

    @property
    def state(self) -> LoaderState:
        """The state after the last batch that it gave, whatever has been prefetched. Assign one to move there."""
        return self._state

    @state.setter
    def state(self, state: LoaderState) -> None:
        self._state = self._loader.restore(state)
        self._loop_ending = False  # By epoch: its last batch has been given, and the loop has yet to learn of that.
        self._in_loop = False

    def __next__(self) -> Batch:
        if self._epochs is not None and self._state.epoch >= self._epochs:
            raise StopIteration
        batch, self._state = self._loader._step_until(self._last_epoch(), self._state)
        return batch

    def _last_epoch(self) -> int:
        """The epoch before which the loop ends, or 0."""
        return self._epochs or 0

    def state_dict(self) -> dict[str, Any]:
        """For torchdata's callers: the state as plain lists of integers, which `Loader.restore` also takes."""
        leaves = {name: np.asarray(leaf).tolist() for name, leaf in self._state._leaves._asdict().items()}
        return {**leaves, _LOOP_ENDING: self._loop_ending}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Moves to what `state_dict` gave, on any number of hosts."""
        self.state = self._loader.restore(state_dict)
        self._loop_ending = isinstance(state_dict, Mapping) and bool(state_dict.get(_LOOP_ENDING))

    def get_state(self) -> bytes:
        """For Grain's callers and its Orbax handlers: `state_dict` as JSON."""
        return json.dumps(self.state_dict()).encode()

    def set_state(self, state: bytes | str | Mapping[str, Any]) -> None:
        """Moves to what `get_state` gave."""
        try:
            tree = json.loads(state) if isinstance(state, bytes | str) else state
        except (ValueError, RecursionError) as error:
            raise StateMismatchError(
                f"This is not what get_state gave, since it is not JSON: {error}. Restore an earlier checkpoint"
            ) from None
        self.load_state_dict(tree)

    def start_prefetch(self) -> None:
        """Grain's handlers call this after a restore. It changes nothing, since prefetch starts with `next`."""

    async def save(self, directory: Any) -> Awaitable[None]:
        """With `load`, makes it a checkpointable of Orbax's v1 API. Any number of hosts can load what it saves."""
        text = self.get_state()  # Now, since the training loop goes on while Orbax writes.

        async def write() -> None:
            folder = await directory.await_creation()
            if jax.process_index() == 0:
                await asyncio.to_thread((folder / _FILE).write_bytes, text)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        """Orbax's v1 API calls this to restore it in place."""
        return asyncio.to_thread(lambda: self.set_state((directory / _FILE).read_bytes()))

    def close(self) -> None:
        """Closes the loader. A later `next` reopens it."""
        self._loader.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__} at {self._state}"


class EpochIterator(LoaderIterator):
    """Follows torchdata's `StatefulDataLoader`, so that a loop which counts its own epochs resumes exactly."""

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        if self._in_loop:  # The last loop was left early, and every loop gets a whole epoch.
            self.state = self._state if self._loop_ending else self._loader.reset(self._state)
        return iter(self.__next__, None)

    def __next__(self) -> Batch:
        if self._loop_ending:
            self._loop_ending = self._in_loop = False
            raise StopIteration
        epoch, batch = self._state.epoch, super().__next__()
        self._loop_ending, self._in_loop = self._state.epoch != epoch, True
        return batch

    def _last_epoch(self) -> int:
        return self._state.epoch + 1

    def __len__(self) -> int:
        if (steps := self._loader.steps_per_epoch) is None:
            raise TypeError("This source is a stream of unknown length. Give it a length with .take(n)")
        return steps

    def __bool__(self) -> bool:
        return True  # Grain's handler asks, and `len` may have no answer.
