"""Many steps: the iterator behind `Loader.epoch` and `Loader.iterate`, and the stacking behind `Loader.scan`."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jax_loader._base.limits import limits
from jax_loader._base.reporting import progress_bar
from jax_loader._loader.jax_transform import Batch
from jax_loader._state.state import LoaderState

_MOST_BATCHES = 32
ScanFn = Callable[[Any, Batch], tuple[Any, Any]]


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


@functools.partial(jax.jit, static_argnums=0)
def _scan_stacked(fn: ScanFn, carry: Any, batches: list[Batch]) -> tuple[Any, Any]:
    return jax.lax.scan(fn, carry, jax.tree.map(lambda *fields: jnp.stack(fields), *batches))


def scan_batches(fn: ScanFn, carry: Any, batches: Iterable[Batch]) -> tuple[Any, Any]:
    outputs = []
    for group in _groups(batches):
        jax.block_until_ready(carry)  # Or groups would pile up on the device while the first is still running.
        carry, output = _scan_stacked(fn, carry, group)
        outputs.append(output)
    while len(outputs) > 1:  # XLA compiles very wide concatenations slowly.
        groups = [outputs[at : at + 64] for at in range(0, len(outputs), 64)]
        outputs = [jax.tree.map(lambda *parts: jnp.concatenate(parts), *group) for group in groups]
    return carry, outputs[0]


def scan_nothing(fn: ScanFn, carry: Any, spec: Batch) -> tuple[Any, Any]:
    return jax.lax.scan(fn, carry, jax.tree.map(lambda field: jnp.zeros((0, *field.shape), field.dtype), spec))


def _groups(batches: Iterable[Batch]) -> Iterator[list[Batch]]:
    group: list[Batch] = []
    for batch in batches:
        fields = jax.tree.leaves(batch)
        if group and [field.shape for field in fields] != [field.shape for field in jax.tree.leaves(group[0])]:
            yield group
            group = []
        group.append(batch)
        size = sum(field.nbytes for field in fields)
        if len(group) >= min(_MOST_BATCHES, limits.prefetch_bytes // (4 * size or 1)):
            yield group
            group = []
    if group:
        yield group
