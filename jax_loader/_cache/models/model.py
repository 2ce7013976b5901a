"""Calls the user's function on batches of one size, so that a jitted one compiles once."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jax_loader._base.checks import function, name_of
from jax_loader._base.columns import Columns, is_numeric
from jax_loader._base.errors import FieldError, LoaderError
from jax_loader._base.jax_settings import jax_settings
from jax_loader._base.nesting import flatten
from jax_loader._base.threads import Lock
from jax_loader._cache.models.rounding import BETWEEN_ACCELERATORS, agree


class Model:
    def __init__(self, fn: Callable[..., Any], deterministic: bool) -> None:
        self.fn, self.name = function("map_batches' fn", fn), name_of(fn)
        self._tried = not deterministic
        # It runs on other threads, which a `with` block around this call does not reach.
        self._x64, self._precision = jax.enable_x64.value, jax.default_matmul_precision.value

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """Off the active mesh too, under which a call would wait for the other hosts."""
        with jax_settings(self._x64, off_mesh=True), jax.default_matmul_precision(self._precision):
            yield

    def results(self, arrays: Columns, count: int, size: int, turn: Lock) -> Columns:
        """For `count` rows. Copies of the last fill the batch."""
        tries = not self._tried and (count > 1 or size == 1)
        copies = {name: array[-1:].repeat(size, 0) for name, array in arrays.items()} if tries else {}
        if count < size:
            arrays = {name: array[np.arange(size).clip(max=count - 1)] for name, array in arrays.items()}
        else:  # A view may be of the user's dataset, and the function may write to it.
            arrays = {name: array if array.flags.writeable else array.copy() for name, array in arrays.items()}
        results = self._call(arrays, count, size, turn)
        if tries:
            self._compare(results, self._call(copies, 1, size, turn))
            self._tried = True
        return results

    def _call(self, arrays: Columns, count: int, size: int, turn: Lock) -> Columns:
        """Calls take turns, but a jitted one returns at once, so the next is queued while its results are fetched."""
        with turn:
            results = self.fn(arrays)
        if not isinstance(results, Mapping) or not (results := flatten(results)):
            raise FieldError(
                f"map_batches({self.name}) returned {results!r:.60}. It must return a dict of arrays, "
                'such as {"latent": ...}'
            )
        return {name: self._rows(name, value, size)[:count].copy() for name, value in results.items()}

    def _rows(self, name: str, value: Any, size: int) -> np.ndarray:
        if not is_numeric((array := np.asarray(value)).dtype) or array.shape[:1] != (size,):
            raise FieldError(
                f"map_batches({self.name}) returned {name!r} with the shape {array.shape} and dtype {array.dtype}. "
                f"Each field must be an array of numbers with a row for each of the batch's {size}"
            )
        return array

    def _compare(self, among_others: Columns, alone: Columns) -> None:
        for name, column in among_others.items():
            if not (name in alone and agree(column, np.concatenate([column[:-1], alone[name]]), BETWEEN_ACCELERATORS)):
                raise LoaderError(
                    f"map_batches({self.name}) gave a record another {name!r} in another batch, so it draws random "
                    "numbers or mixes rows. Put the model in evaluation mode, and return a distribution's parameters "
                    "in place of a sample. To accept such results, pass map_batches(deterministic=False)"
                )
