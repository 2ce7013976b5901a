"""Digests of whole arrays. A large memory map goes by its file's stamps, so that it is not read."""

import contextlib
import mmap
import os
import zlib
from typing import Any

import numpy as np

from jax_loader._fingerprint.data import Files
from jax_loader._fingerprint.hashing import fingerprint

_PIECE = 1 << 20
_LARGEST_READ = 64 << 20


def array_digest(array: np.ndarray) -> str:
    """Of an array that holds no objects. Each MiB has a CRC, which is several times faster than a hash."""
    own = array[tuple(slice(None) if stride else slice(1) for stride in array.strides) or None]  # Less its broadcasts.
    if own.flags.c_contiguous:
        own = own.reshape(-1)
    rows = max(1, len(own) * _PIECE // max(own.nbytes, 1))
    pieces = (np.ascontiguousarray(own[first : first + rows]) for first in range(0, len(own), rows))
    checksums = [zlib.crc32(piece.reshape(-1).view(np.uint8).data) for piece in pieces if piece.nbytes]
    return fingerprint(array.dtype, array.shape, checksums)


class MappedArray(Files):
    """A view of a file that is mapped read-only."""

    def __init__(self, array: np.ndarray, whole: Any) -> None:
        self._array, self._path = array, os.fspath(whole.filename)
        self._start = whole.offset + array.ctypes.data - whole.ctypes.data

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    def sample(self) -> int:
        return 0

    def names_and_sizes(self) -> str:
        return fingerprint(self._array.dtype, self._array.shape, self._array.strides, self._start)

    def stamps_digest(self) -> str:
        status = os.stat(self._path)
        return fingerprint(self._path, status.st_mtime_ns, status.st_ctime_ns)

    def content_digest(self) -> str:
        return array_digest(self._array)


def as_mapped(array: np.ndarray) -> MappedArray | None:
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    mapped = isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and whole.mode == "r"
    if mapped and array.nbytes > _LARGEST_READ and whole.filename and _is_still_named(whole):
        return MappedArray(array, whole)
    return None


def _is_still_named(whole: Any) -> bool:
    """Whether its name has not since been given to another file. Only Linux tells."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as lines:
        for addresses, *others in (line.rstrip(b"\n").split(maxsplit=5) for line in lines):
            if whole.ctypes.data in range(*(int(it, 16) for it in addresses.split(b"-"))):
                return others[-1] == os.fsencode(os.path.realpath(whole.filename))
    return False
