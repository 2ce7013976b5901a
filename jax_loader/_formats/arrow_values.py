"""Arrow arrays seen through NumPy, so that picking a few rows costs no call into Arrow.

What is picked is always a copy: a view would keep a whole row group alive after the cache has let it go.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Column, Indices, interleave
from jax_loader._base.errors import BadRecord
from jax_loader._storage.rows import groups, locate


class Values(abc.ABC):
    @abc.abstractmethod
    def take(self, rows: Indices) -> Column: ...

    def span(self, start: int, stop: int) -> Any:
        """Consecutive values, as the content of one list."""
        return self.take(np.arange(start, stop))

    def lengths(self) -> Indices | None:
        """The length of each value, if all are lists."""
        return None


@dataclass(eq=False)
class Numbers(Values):
    array: NDArray[Any]
    dtype: str | np.dtype[Any]

    def take(self, rows: Indices) -> Column:
        return self.array.take(rows, axis=0).astype(self.dtype, copy=False)

    def span(self, start: int, stop: int) -> Any:
        return self.array[start:stop].astype(self.dtype)

    def lengths(self) -> Indices | None:
        return np.full(len(self.array), self.array.shape[1], np.int64) if self.array.ndim > 1 else None


@dataclass(eq=False)
class Blobs(Values):
    offsets: NDArray[np.integer]
    data: memoryview
    text: bool

    def take(self, rows: Indices) -> Column:
        bounds = zip(self.offsets[rows].tolist(), self.offsets[rows + 1].tolist(), strict=True)
        if not self.text:
            return [bytes(self.data[start:stop]) for start, stop in bounds]
        try:
            return [str(self.data[start:stop], "utf-8") for start, stop in bounds]
        except UnicodeDecodeError as error:
            raise BadRecord(f"its text is not UTF-8: {error}") from None


@dataclass(eq=False)
class Objects(Values):
    """Values that only Arrow can convert, such as maps and times."""

    array: Any

    def take(self, rows: Indices) -> Column:
        try:
            return [self.array[row].as_py() for row in rows.tolist()]
        except (ValueError, OverflowError, KeyError) as error:
            raise BadRecord(f"its {self.array.type} has no Python value: {error}") from None


@dataclass(eq=False)
class Coded(Values):
    codes: NDArray[np.integer]
    dictionary: Values

    def take(self, rows: Indices) -> Column:
        return self.dictionary.take(self.codes[rows].astype(np.int64))


@dataclass(eq=False)
class Lists(Values):
    offsets: NDArray[np.integer]
    items: Values

    def take(self, rows: Indices) -> Column:
        return list(map(self.items.span, self.offsets[rows].tolist(), self.offsets[rows + 1].tolist()))

    def span(self, start: int, stop: int) -> Any:
        if start == stop:
            nothing = self.items.span(0, 0)
            if isinstance(nothing, np.ndarray):
                return np.empty((0, self._common_length, *nothing.shape[1:]), nothing.dtype)
        values = self.take(np.arange(start, stop))
        if values and all(isinstance(value, np.ndarray) and value.shape == values[0].shape for value in values):
            return np.stack(values)
        return values

    def lengths(self) -> Indices:
        return np.diff(self.offsets).astype(np.int64)

    @functools.cached_property
    def _common_length(self) -> int:
        """Lets an image with no boxes have the shape (0, 4), like its neighbours."""
        lengths = self.lengths()
        return int(lengths[0]) if len(lengths) and (lengths == lengths[0]).all() else 0


@dataclass(eq=False)
class Nullable(Values):
    present: NDArray[np.bool_]
    values: Values

    def take(self, rows: Indices) -> Column:
        present = self.present[rows]
        if present.all():
            return self.values.take(rows)
        found = iter(self.values.take(rows[present]))
        return [next(found) if here else None for here in present.tolist()]

    def span(self, start: int, stop: int) -> Any:
        return self.values.span(start, stop) if self.present[start:stop].all() else super().span(start, stop)


@dataclass(eq=False)
class Media(Values):
    """Encoded files, each stored in the table or named by it."""

    stored: Values
    paths: Values
    fetch: Callable[[str], bytes]

    def take(self, rows: Indices) -> Column:
        values = self.stored.take(rows)
        for at, value in enumerate(values):
            if value is None and (path := self.paths.take(rows[at : at + 1])[0]):
                values[at] = self.fetch(path)
        return values


@dataclass(eq=False)
class Chunks(Values):
    bounds: Indices
    chunks: list[Values]

    def take(self, rows: Indices) -> Column:
        parts = [
            (at, {"": self.chunks[chunk].take(rows[at] - self.bounds[chunk])})
            for chunk, at in groups(locate(self.bounds, rows))
        ]
        return interleave(parts, len(rows))[""]

    def lengths(self) -> Indices | None:
        parts = [found for chunk in self.chunks if (found := chunk.lengths()) is not None]
        return np.concatenate(parts) if len(parts) == len(self.chunks) else None
