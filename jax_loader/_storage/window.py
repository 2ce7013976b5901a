"""Reads for a scan that goes forward through one file."""

from __future__ import annotations

from collections.abc import Callable

from jax_loader._storage.scan_progress import report_progress


class Window:
    """Reads further and further ahead while the scan reads on, and little after it has skipped a large payload."""

    def __init__(self, read: Callable[[int, int], bytes], size: int, *, local: bool) -> None:
        self.size, self._read = size, read
        self._least, self._most, self._skip = (8 << 10, 4 << 20, 32 << 10) if local else (1 << 20, 32 << 20, 4 << 20)
        self._ahead = self._least
        self._data = b""
        self._start = self._stop = self._reached = 0

    def at(self, offset: int, size: int) -> bytes:
        """`size` bytes, or fewer at the end of the file."""
        if offset < self._start or (offset + size > self._stop and self._stop < self.size):
            skipped = offset - self._reached > self._skip
            self._ahead = self._least if skipped else min(2 * self._ahead, self._most)
            self._data = self._read(offset, offset + max(size, self._ahead))
            self._start, self._stop = offset, offset + len(self._data)
            report_progress(offset / self.size)
        self._reached = offset + size
        return self._data[offset - self._start : offset - self._start + size]
