"""Arrays whose shape is known before their values, so that `pack` plans with images that it has not decoded."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.errors import BadRecord, Origin, RecordError
from jax_loader._base.threads import Workers


class Block(NamedTuple):
    """Some neighbouring elements of an array's first axis, such as one image's patches."""

    length: int
    write: Callable[[np.ndarray], None]  # Fills a contiguous array, or raises `BadRecord`. It pickles.


class DeferredArray:
    """A column may hold these in place of arrays. `np.asarray` computes one, and users' code only ever sees arrays."""

    def __init__(self, blocks: Sequence[Block], element: tuple[int, ...], dtype: np.dtype[Any], origin: Origin) -> None:
        self._blocks, self._origin = tuple(blocks), origin
        self._edges = [0, *itertools.accumulate(block.length for block in blocks)]
        self.shape, self.dtype, self.ndim = (self._edges[-1], *element), dtype, 1 + len(element)
        self.size = math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        """Whole blocks stay deferred."""
        if isinstance(key, slice):
            start, stop, step = key.indices(len(self))
            if step == 1 and start in self._edges and stop in self._edges:
                blocks = self._blocks[self._edges.index(start) : self._edges.index(stop)]
                return DeferredArray(blocks, self.shape[1:], self.dtype, self._origin)
        return np.asarray(self)[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __copy__(self) -> np.ndarray:
        """Copies are made for users, as of `host=` fields."""
        return np.asarray(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        for task in self.tasks(out := np.empty(self.shape, self.dtype)):
            task()
        return np.asarray(out, dtype)

    def tasks(self, out: np.ndarray) -> list[Callable[[], None]]:
        """Calls that together fill `out`, which is contiguous and has this shape and dtype. They may run at once."""
        parts = zip(self._blocks, itertools.pairwise(self._edges), strict=True)
        return [functools.partial(self._write, block, out[start:stop]) for block, (start, stop) in parts]

    def _write(self, block: Block, out: np.ndarray) -> None:
        try:
            block.write(out)
        except BadRecord as error:
            raise RecordError(self._origin, str(error)) from error.__cause__


def copy_all(pairs: Iterable[tuple[np.ndarray, Any]], workers: Workers) -> None:
    """`out[...] = array` for each pair, computing deferred arrays in place and in parallel."""
    tasks = []
    for out, array in pairs:
        if type(array) is DeferredArray and array.dtype == out.dtype:
            tasks += array.tasks(out)
        else:
            out[...] = array
    if tasks:
        workers.map(operator.call, tasks)
