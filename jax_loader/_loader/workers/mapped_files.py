"""Lets a worker map the file behind an `np.memmap`, which may be far larger than memory.

The file's name may since have been given to other data. So a worker on the same machine opens the descriptor that the
training process holds, and one that must go by the name first checks what it finds there.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import time
import zlib
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.errors import LoaderError

_SAMPLES, _SAMPLE_BYTES = 16, 256


class MappedFile(NamedTuple):
    name: str
    span: range  # The bytes that are mapped.
    sample: int  # A checksum of some of them.
    descriptor: str | None  # Its path under /proc.
    status: os.stat_result  # Of the file that is mapped.
    named_at: int  # When `name` was last known to be this file, in nanoseconds. 0 if it no longer is.

    def mapped(self) -> np.ndarray:
        """In a worker: the whole file as bytes."""
        with contextlib.suppress(OSError):
            if self.descriptor and os.path.samestat(os.stat(self.descriptor), self.status):
                return np.memmap(self.descriptor, mode="r")
        with open(self.name, "rb") as file:
            found = os.fstat(file.fileno())
            # Another node may have its own copy, which was made before the loader started.
            unchanged = found.st_mtime_ns == self.status.st_mtime_ns or found.st_ctime_ns < self.named_at
            if self.named_at and unchanged and found.st_size == self.status.st_size:
                data = np.memmap(file, mode="r")
                if _sample(data[self.span.start : self.span.stop]) == self.sample:
                    return data
        raise LoaderError(
            f"{self.name} is not the file that the training process has mapped: it was replaced, or differs on this "
            "machine. Load the array again, or load it without mmap_mode"
        )


class MappedFiles:
    """The files of this process's memory maps, as they are while a source is pickled."""

    def __init__(self) -> None:
        self._files: dict[int, MappedFile | None] = {}  # By the address of the map.

    def reduced(self, array: np.ndarray) -> tuple[Any, ...] | None:
        """For `__reduce__`, or `None` if the array must be sent by value."""
        whole: Any = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and whole.mode != "c"):
            return None
        if (address := whole.ctypes.data) not in self._files:
            self._files[address] = self._file_of(whole)
        start = whole.offset + array.ctypes.data - address
        return (file := self._files[address]) and (_view, (file, array.shape, array.dtype, start, array.strides))

    def _file_of(self, whole: np.memmap[Any, Any]) -> MappedFile | None:
        if not whole.filename or not whole.size:
            return None
        name, now, descriptor = os.fspath(whole.filename), time.time_ns(), self._descriptor(whole.ctypes.data)
        try:
            named = os.stat(name)
        except OSError:
            return None  # It is deleted, so no other machine could find it.
        status = os.stat(descriptor) if descriptor else named
        span, sample = range(whole.offset, whole.offset + whole.nbytes), _sample(whole.ravel("K").view(np.uint8))
        return MappedFile(name, span, sample, descriptor, status, now if os.path.samestat(status, named) else 0)

    def _descriptor(self, address: int) -> str | None:
        """Python's `mmap` keeps its file open, but does not say by which descriptor. Linux does."""
        return next((self._descriptors.get(file) for span, file in self._maps if address in span), None)

    @functools.cached_property
    def _maps(self) -> list[tuple[range, tuple[int, bytes]]]:
        """Each map's addresses, and its file's inode and name."""
        maps = []
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as lines:
            for addresses, _, _, _, inode, *name in (line.rstrip(b"\n").split(maxsplit=5) for line in lines):
                maps.append((range(*(int(it, 16) for it in addresses.split(b"-"))), (int(inode), b"".join(name))))
        return maps

    @functools.cached_property
    def _descriptors(self) -> dict[tuple[int, bytes], str]:
        found: dict[tuple[int, bytes], str] = {}
        with contextlib.suppress(OSError):
            for entry in os.scandir(f"/proc/{os.getpid()}/fd"):
                with contextlib.suppress(OSError):
                    found.setdefault((entry.stat().st_ino, os.fsencode(os.readlink(entry))), entry.path)
        return found


def _view(file: MappedFile, shape: tuple[int, ...], dtype: Any, start: int, strides: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(shape, dtype, file.mapped(), start, strides)


def _sample(data: np.ndarray) -> int:
    starts = np.linspace(0, max(0, len(data) - _SAMPLE_BYTES), _SAMPLES).astype(np.int64).tolist()
    return zlib.crc32(b"".join(data[start : start + _SAMPLE_BYTES].tobytes() for start in starts))
