"""Opens video and compressed sound with PyAV, from memory or by ranges of a file."""

import contextlib
import functools
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from jax_loader._base.checks import LazyModule, require
from jax_loader._base.errors import damaged, not_a
from jax_loader._storage.files import FileSet, RangeFile

av = LazyModule("av", functools.partial(require, extra="video", purpose="Decoding video, MP3 or AAC"))

# FFmpeg also opens playlists, which would make it fetch whatever files or URLs a record names.
_FORMATS = "mov,mp4,matroska,webm,avi,ivf,mpegts,flv,mp3,aac,flac,wav"
_BUFFER, _LOCAL_PAGE, _REMOTE_PAGE = 64 << 10, 256 << 10, 512 << 10
_PAGES_KEPT = 4


@dataclass(frozen=True)
class VideoFile:
    """Stands for the bytes of a file, which may be too long to read whole. `bytes` and slices read them."""

    files: FileSet
    number: int

    def __repr__(self) -> str:
        return f"VideoFile({self.files.names[self.number]!r}, {len(self):,} bytes)"

    def __len__(self) -> int:
        return self.files.size(self.number)

    def __bytes__(self) -> bytes:
        return bytes(self.files.read_files(np.array([self.number]))[0])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """As DALI's own readers give a file, so users' transforms and caches can take it."""
        return np.array(np.frombuffer(bytes(self), np.uint8), dtype)

    def __getitem__(self, part: slice) -> bytes:
        return self.files.read(self.number, part.start or 0, part.stop)[:: part.step]

    def open(self) -> BinaryIO:
        """A seekable file object, such as `av.open` takes."""
        return self.files.open(self.number, _LOCAL_PAGE if self.files.local else _REMOTE_PAGE)


def is_file(value: Any) -> bool:
    """Whether `open_container` takes it."""
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and value.ndim == 1
    return isinstance(value, VideoFile | bytes | bytearray | memoryview)


def open_container(data: Any, expected: str, *, header_only: bool = False) -> Any:
    """`expected` says what the file should be. Close the container, or only a full collection frees its decoders.

    FFmpeg decodes a few frames to learn about a file, which takes ten times as long. `header_only` spares an MP4 that.
    """
    file, options = _paged(data), {"format_whitelist": _FORMATS}
    if header_only and file.read(8)[4:] == b"ftyp":
        options["codec_whitelist"] = "none"
    file.seek(0)
    # Tags are often not UTF-8. PyAV 19 always allows that, and has dropped the argument.
    lenient = {"metadata_errors": "replace"} if int(av.load().__version__.partition(".")[0]) < 19 else {}
    try:
        return av.open(file, "r", container_options=options, buffer_size=_BUFFER, **lenient)
    except av.FFmpegError as error:
        raise not_a(data, expected) from error


@contextlib.contextmanager
def naming_damage(what: str) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise damaged(what, error.strerror) from error


def _paged(data: Any) -> io.RawIOBase:
    """A file object that keeps its last few pages, since seeking goes back and forth."""
    if not isinstance(data, VideoFile):
        return RangeFile(lambda start, stop: bytes(data[start:stop]), len(data))
    size = _LOCAL_PAGE if data.files.local else _REMOTE_PAGE
    page = functools.lru_cache(_PAGES_KEPT)(lambda number: data[number * size : (number + 1) * size])

    def fetch(start: int, stop: int) -> bytes:
        numbers = range(start // size, (stop - 1) // size + 1)
        return b"".join(page(number)[max(start - number * size, 0) : stop - number * size] for number in numbers)

    return RangeFile(fetch, len(data))
