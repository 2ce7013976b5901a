"""The iterator behind `Loader.epoch` and `Loader.iterate`."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from jax_loader._base.progress import progress_bar
from jax_loader._loader.jax_transform import Batch
from jax_loader._state.state import LoaderState


class Steps(Iterator[tuple[Batch, LoaderState]]):
    """Not a generator, which an error or Ctrl-C would finish: the next call tries the same state again."""

    def __init__(
        self,
        step: Callable[[LoaderState], tuple[Batch, LoaderState]],
        state: LoaderState,
        steps: int | None,
        progress: bool,
        epoch: int | None = None,
    ) -> None:
        self.state, self._step, self._left, self._epoch = state, step, steps, epoch
        label = "Steps" if epoch is None else f"Epoch {epoch}"
        self._bar = progress_bar(label, steps, unit="batch", asked=True) if progress else None

    def __next__(self) -> tuple[Batch, LoaderState]:
        if self._left == 0 or (self._epoch is not None and self.state.epoch != self._epoch):
            if self._bar is not None:
                self._bar.close()
            raise StopIteration
        batch, self.state = self._step(self.state)
        if self._left is not None:
            self._left -= 1
        if self._bar is not None:
            self._bar.update()
        return batch, self.state
