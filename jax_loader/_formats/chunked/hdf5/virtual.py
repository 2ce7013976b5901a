"""Virtual datasets, put together from their sources. HDF5 would fill in for a missing source without an error."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._nodes.leaves.hdf5_library import h5py
from jax_loader._nodes.leaves.lazy_arrays import LazyArray
from jax_loader._nodes.leaves.stored_arrays import Region, Rows, row_numbers


class Blocks(NamedTuple):
    """The positions that a regular hyperslab selects along one axis."""

    start: int
    stride: int
    repeats: int
    block: int

    @property
    def size(self) -> int:
        return self.repeats * self.block

    @property
    def stop(self) -> int:
        return self.start + (self.repeats - 1) * self.stride + self.block

    def at(self, ordinals: Indices) -> Indices:
        return self.start + ordinals // self.block * self.stride + ordinals % self.block

    def among(self, positions: Indices) -> tuple[Indices, Indices]:
        """Which of these positions are selected, and their ordinals in the selection."""
        block, within = np.divmod(positions - self.start, max(self.stride, self.block))
        (inside,) = ((block >= 0) & (block < self.repeats) & (within < self.block)).nonzero()
        return inside, (block * self.block + within)[inside]


Selection = tuple[Blocks, ...]


def is_regular(space: Any) -> bool:
    """Whether the selection is everything, or one hyperslab of limited size."""
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return space.get_select_type() == h5py.h5s.SEL_ALL
    return space.is_regular_hyperslab() and all(h5py.h5s.UNLIMITED not in it for it in space.get_regular_hyperslab())


def selection(space: Any, shape: tuple[int, ...]) -> Selection:
    """For a regular selection within an array of this shape."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return tuple(Blocks(0, 1, size, 1) for size in shape)
    return tuple(map(Blocks, *space.get_regular_hyperslab()))


class Mapped(NamedTuple):
    """The elements that `origin` selects in `source` go to those of `target`, both in row-major order."""

    target: Selection
    source: LazyArray
    origin: Selection

    def fits(self) -> bool:
        shape = self.source.shape
        inside = len(shape) == len(self.origin) and all(
            it.stop <= size for it, size in zip(self.origin, shape, strict=True)
        )
        return inside and _size(self.origin) == _size(self.target)

    def copy_to(self, values: np.ndarray, rows: Indices) -> None:
        at, ordinals = self.target[0].among(rows)
        if len(at) and _size(self.target):
            taken = self._elements(ordinals).reshape(
                len(at), *(it.size for it in self.target[1:]), *values.shape[len(self.target) :]
            )
            values[_index(at, self.target[1:])] = _converted(taken, values.dtype)

    def _elements(self, ordinals: Indices) -> np.ndarray:
        """Those for these rows of the selection. A row may take several rows of the source, or part of one."""
        width, own_width = _size(self.target[1:]), _size(self.origin[1:])
        firsts, stops = ordinals * width // own_width, -(-(ordinals + 1) * width // own_width)
        needed = ordinals if width == own_width else np.unique(np.concatenate(list(map(np.arange, firsts, stops))))
        elements = self.source.take(self.origin[0].at(needed))[_index(slice(None), self.origin[1:])]
        if width % own_width == 0:
            return elements
        starts = (needed.searchsorted(firsts) - firsts) * own_width + ordinals * width
        return np.stack([elements.reshape(-1)[start : start + width] for start in starts.tolist()])


class Virtual:
    """What no mapping covers has the fill value, as HDF5 defines. Where mappings overlap, the last counts."""

    def __init__(self, mappings: Sequence[Mapped], shape: tuple[int, ...], dtype: np.dtype[Any], fill: Any) -> None:
        self._mappings, self._row_shape, self._dtype, self._fill = mappings, shape[1:], dtype, fill
        self._spans = np.array([(it.target[0].start, it.target[0].stop) for it in mappings], np.int64).reshape(-1, 2)

    def read(self, rows: Rows, region: Region) -> np.ndarray:
        numbers = row_numbers(rows)
        values = np.full((len(numbers), *self._row_shape), self._fill, self._dtype)
        for touched in np.flatnonzero(np.diff(numbers.searchsorted(self._spans))).tolist():
            self._mappings[touched].copy_to(values, numbers)
        return values[:, *region]


def _size(axes: Selection) -> int:
    return math.prod(it.size for it in axes)


def _index(rows: Indices | slice, axes: Selection) -> tuple[Any, ...]:
    """Slices where they will do, since index arrays copy element by element."""
    if all(it.repeats == 1 or it.block == 1 for it in axes):
        return rows, *(slice(it.start, it.stop, it.stride if it.block == 1 else 1) for it in axes)
    positions = [it.at(np.arange(it.size)) for it in axes]
    return (rows, *np.ix_(*positions)) if isinstance(rows, slice) else np.ix_(rows, *positions)


def _converted(values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """HDF5 clamps what an integer type cannot hold, where NumPy would wrap it."""
    if dtype.kind not in "iu" or np.can_cast(values.dtype, dtype):
        return values
    own, limits = np.iinfo(values.dtype) if values.dtype.kind in "iu" else np.iinfo(dtype), np.iinfo(dtype)
    return values.clip(max(own.min, limits.min), min(own.max, limits.max))
