"""A column of files that lie in one buffer, with no Python object for each."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices

_WORTH_A_VIEW = 64  # Bytes.
# Most steps expect lists, so a reader gives `ByteRanges` only where its columns go straight to a transform.


class ByteRanges(Sequence[Any]):
    """Its values are memoryviews, or `bytes` if they are short. No other part of `buffer` is touched."""

    _spans: Indices | None = None

    def __init__(self, buffer: np.ndarray, starts: Indices, stops: Indices) -> None:
        self._buffer, self._starts, self._stops = buffer, starts, stops

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, rows: Any) -> Any:
        starts, stops = self._starts[rows], self._stops[rows]
        return ByteRanges(self._buffer, starts, stops) if starts.ndim else self._buffer.data[starts:stops]

    def __iter__(self) -> Iterator[Any]:
        buffer, starts, stops = self._buffer, self._starts, self._stops
        # Views of labels would take longer to make than copies, and thousands of views keep the collector busy.
        copied = stops - starts <= _WORTH_A_VIEW
        buffer.take(starts[copied & (starts < stops)])  # Their page faults happen here, without the GIL.
        wholes: list[Any] = [buffer.data, ctypes.cast(buffer.ctypes.data, ctypes.POINTER(ctypes.c_char))]
        each = zip(map(wholes.__getitem__, copied.tolist()), starts.tolist(), stops.tolist(), strict=True)
        return iter([whole[start:stop] for whole, start, stop in each])

    def arrays(self, dtype: np.dtype[Any]) -> list[np.ndarray]:
        (starts, odd_starts), (stops, odd_stops) = (np.divmod(it, dtype.itemsize) for it in (self._starts, self._stops))
        if (odd_starts | odd_stops).any():
            return [np.frombuffer(view, dtype) for view in self]
        # Slicing one array takes a quarter of the time.
        whole = np.frombuffer(self._buffer.data, dtype, len(self._buffer) // dtype.itemsize)
        return [whole[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]

    def spans(self) -> Indices:
        """A row for each, with its address and its size."""
        if self._spans is None:
            self._spans = spans = np.empty((len(self), 2), np.int64)
            spans[:, 0], spans[:, 1] = self._starts + self._buffer.ctypes.data, self._stops - self._starts
        return self._spans
