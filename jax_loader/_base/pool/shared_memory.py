"""Anonymous shared memory, so that nothing is left behind however its processes end."""

import ctypes
import itertools
import mmap
import os
import tempfile
import weakref

import numpy as np

from jax_loader._base.errors import LoaderError
from jax_loader._base.pool.messages import Frames

_ALIGNMENT = 64
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


class SharedMemory:
    """Holds one message at a time. A worker inherits the file descriptor `fd`.

    The layout is the number of frames, the size of each, and the frames.
    """

    def __init__(self, fd: int | None = None) -> None:
        self.fd = _anonymous_file() if fd is None else fd
        weakref.finalize(self, os.close, self.fd).atexit = False

    def write(self, frames: Frames) -> None:
        """Not through a memory map, where running out of room would be a bus error."""
        sizes = [len(frame) for frame in frames]
        header = np.array([len(sizes), *sizes], np.int64).view(np.uint8)
        try:
            for data, start in zip([header, *frames], [0, *_starts(sizes)], strict=True):
                done = 0
                while done < len(data):
                    done += os.pwrite(self.fd, data[done:].data, start + done)
        except OSError as error:
            raise LoaderError(
                f"There is no room for {sum(sizes):,} bytes in the memory that workers share: {error.strerror}. Raise "
                "the container's memory limit or `ulimit -f`, or use smaller batches or no workers"
            ) from error

    def read(self) -> Frames:
        """Copy-on-write views, which the next `write` changes."""
        data = np.frombuffer(mmap.mmap(self.fd, 0, access=mmap.ACCESS_COPY), np.uint8)
        count = int(data[:8].view(np.int64)[0])
        sizes = data[8 : 8 * (1 + count)].view(np.int64).tolist()
        return [data[start : start + size] for start, size in zip(_starts(sizes), sizes, strict=True)]


def _starts(sizes: list[int]) -> list[int]:
    before = [8 * (1 + len(sizes)), *sizes][:-1]
    return list(itertools.accumulate(size + -size % _ALIGNMENT for size in before))


def _anonymous_file() -> int:
    """Unlike /dev/shm, which Docker makes 64 MB, it has no limit of its own."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)  # Conda's Pythons are built without `os.memfd_create`.
    if create and (fd := create(b"jax_loader", _CLOSE_ON_EXEC)) >= 0:
        return int(fd)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
