"""A seekable file object over range reads."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any


class RangeFile(io.RawIOBase):
    """Holds no descriptor or connection, so it need not be closed. One thread at a time may use it."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self.size_in_bytes = size
        self._fetch = fetch
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size_in_bytes)[whence]
        if position < 0:
            raise OSError(22, "Seek to before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self.size_in_bytes if size is None or size < 0 else min(start + size, self.size_in_bytes)
        if stop <= start:
            return b""
        data = self._fetch(start, stop)
        self._position = stop
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)
