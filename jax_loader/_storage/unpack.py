"""Compressed files, unpacked once into a bounded cache so that they can be read at any offset."""

import bz2
import contextlib
import functools
import io
import lzma
import os
import re
import shutil
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from jax_loader._base.checks import require
from jax_loader._base.columns import Indices
from jax_loader._base.errors import LoaderError
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._base.reporting import warn
from jax_loader._base.threads import run_all
from jax_loader._storage.arrays import Strings, groups
from jax_loader._storage.cache_folder import atomic_write, cache_folder, file_lock
from jax_loader._storage.files import FileSet, Window, fill, range_file
from jax_loader._storage.index import Found, fingerprint, shard_index
from jax_loader._storage.indexing.migrations import earlier_compression
from jax_loader._storage.local import LocalStore
from jax_loader._storage.store import Data, FileChanged

T = TypeVar("T")

_UNKNOWN, _PLAIN, _GZIP, _ZLIB, _BZIP2, _XZ, _ZSTD = range(-1, 6)
_ZSTD_FRAME = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # pzstd begins with a skippable one.
_PIECE = 4 << 20
_AT_ONCE, _MOST_AHEAD = 8, 64  # Shards that are fetched side by side, and that one batch may ask for ahead.
_RATIO = 10  # Few shards unpack to more times their size.
_SHARE_OF_DISK = 0.9  # Of the free space, the most that copies take.
_SEAL = 10**18  # A finished copy gets this modification time, so any later write to it shows.


class Unpacked:
    """Reads a `FileSet` as if none of it were compressed. It knows gzip, zlib, zstd, bzip2 and xz by content.

    Args:
        files: The files.
        is_plain: Given up to 512 first bytes, whether a file is of the format itself, whatever it may look like. It
            must be a module's function. Without it zlib is not recognised, as text can start like zlib.
        lazily: Whether to look at each file only when it is first read.
    """

    def __init__(self, files: FileSet, is_plain: Callable[[bytes], bool] | None = None, lazily: bool = False) -> None:
        self.files, self._sniff = files, functools.partial(_sniff, is_plain)
        self._codecs, kind = np.full(len(files), _UNKNOWN), f"compression {is_plain and is_plain.__name__}"
        if not lazily:
            released = earlier_compression(kind, files)
            self._codecs[:] = shard_index(kind, 2, files, self._sniff, quick=True, released=released, spot_check=True)[
                "codecs"
            ]
        self._copies: dict[int, FileSet] = {}
        self._coming: set[int] = set()  # Those that have been asked for ahead.
        self._unpacked_again, self._stored_bytes = 0, files.nbytes

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_copies": {}, "_coming": set()}

    def is_plain(self, number: int) -> bool:
        if self._codecs[number] == _UNKNOWN:
            self._codecs[number] = self._sniff(self.files, number)["codecs"][0]
        return bool(self._codecs[number] == _PLAIN)

    @functools.cached_property
    def is_compressed(self) -> bool:
        """As the first file that has any bytes is."""
        return not self.is_plain(int((self.files.sizes > 0).argmax()))

    def head(self, number: int, count: int) -> bytes:
        """A file's first bytes, for which no more of it is fetched than they need."""
        if self.is_plain(number) or number in self._copies:
            return self.read(number, 0, count)
        head, file = b"", self.files.open(number)
        for piece in _pieces(file, int(self._codecs[number]), self.files.path(number), count):
            if len(head := head + piece) >= count:
                break
        return head[:count]

    def read_ahead(self, numbers: Indices) -> None:
        """Starts unpacking these files in the background. A failure is left for the read that needs the file."""

        def unpack(number: int) -> None:
            with contextlib.suppress(Exception):
                self.size(number)

        if len(wanted := np.unique(numbers)) > _MOST_AHEAD:  # They are not read by blocks.
            return
        for number in wanted[self._codecs[wanted] != _PLAIN].tolist():
            if number in self._copies:
                self._touch(number)
            elif number not in self._coming:
                self._coming.add(number)
                with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
                    threading.Thread(target=unpack, args=(number,), name="jax_loader read-ahead", daemon=True).start()

    def _touch(self, number: int) -> None:
        """Marks a copy as in use, so that those which are finished with are evicted first."""
        if (copy := self._copies.get(number)) is not None and _sealed_size(Path(copy.path(0))) is None:
            self._forget(number)

    def _forget(self, number: int) -> None:
        self._copies.pop(number, None)
        self._coming.discard(number)

    def size(self, number: int) -> int:
        return self._use(number, lambda files, at: files.size(at))

    def read(self, number: int, start: int = 0, stop: int | None = None) -> bytes:
        return self._use(number, lambda files, at: files.read(at, start, stop))

    def open(self, number: int, buffer: int = 0) -> BinaryIO:
        return range_file(functools.partial(self.read, number), self.size(number), buffer)

    def window(self, number: int) -> Window:
        local = self.files.local or not self.is_plain(number)
        return Window(functools.partial(self.read, number), self.size(number), local=local)

    def read_ranges(self, numbers: Indices, starts: Indices, stops: Indices) -> list[Data]:
        if (unknown := self._codecs[numbers] == _UNKNOWN).any():
            run_all(self.is_plain, np.unique(numbers[unknown]).tolist())
        packed = self._codecs[numbers] != _PLAIN
        if not packed.any():
            return self.files.read_ranges(numbers, starts, stops)
        data: list[Any] = [None] * len(numbers)

        def read(group: tuple[int, Indices]) -> None:
            number, rows = group
            if number < 0:
                fill(data, rows, self.files.read_ranges(numbers[rows], starts[rows], stops[rows]))
            else:
                fill(data, rows, self._use(number, functools.partial(self._ranges, starts[rows], stops[rows])))

        each = groups(np.where(packed, numbers, -1))
        lacking = [group for group in each if group[0] >= 0 and group[0] not in self._copies]
        waiting = {number for number, _ in lacking}
        for group in each:  # Before new copies can evict them.
            if group[0] not in waiting:
                read(group)
        if lacking:
            run_all(read, lacking, _AT_ONCE)
        return data

    def read_views(self, numbers: Indices, starts: Indices, stops: Indices) -> Sequence[Data]:
        read = self.files.read_views if (self._codecs[numbers] == _PLAIN).all() else self.read_ranges
        return read(numbers, starts, stops)

    def _ranges(self, starts: Indices, stops: Indices, copy: FileSet, number: int) -> list[Data]:
        # A mapping would keep an evicted copy on the disk.
        stays = len(self.files) <= limits.open_files and _RATIO * self._stored_bytes <= limits.unpacked_cache_bytes
        read = copy.read_ranges if stays else copy.copy_ranges
        return read(np.full(len(starts), number), starts, stops)

    def _use(self, number: int, action: Callable[[FileSet, int], T]) -> T:
        if self.is_plain(number):
            return action(self.files, number)
        if self.files.local:
            self.files.check(number)
        for _ in range(4):
            copy = self._copies.get(number) or self._copies.setdefault(number, self._unpack(number))
            try:
                found = action(copy, 0)
                self._touch(number)
                return found
            except FileChanged:  # Evicted, perhaps by another process.
                self._forget(number)
                self._note_eviction()
        raise LoaderError(f"The unpacked copy of {self.files.path(number)} keeps vanishing. {_ADVICE}")

    def _note_eviction(self) -> None:
        self._unpacked_again += 1
        if self._unpacked_again == 2 * len(self.files) + 8:
            warn(f"The shards of {self.files.location} are being unpacked over and over. {_ADVICE}")

    def _unpack(self, number: int) -> FileSet:
        shown, file = self.files.path(number), self.files.file(number)
        stamp = file.stamp ^ int(self.files.change_times[number]) << 1
        path = cache_folder("unpacked") / f"{fingerprint(shown, file.size, stamp)}.unpacked"
        try:
            with file_lock(path):
                size = _sealed_size(path)
                if size is None:
                    size = 0
                    with atomic_write(path) as copy:
                        for piece in _pieces(self.files.open(number, _PIECE), int(self._codecs[number]), shown):
                            size += copy.write(piece)
                            if size > limits.unpacked_shard_bytes:
                                raise LoaderError(
                                    beyond_limit("unpacked_shard_bytes", f"{shown}, unpacked so far,", size)
                                )
                        copy.flush()
                        os.fsync(copy.fileno())
                        os.utime(copy.fileno(), ns=(time.time_ns(), _SEAL))
                    _evict(keep=path)
        except OSError as error:
            raise LoaderError(
                f"Cannot unpack {shown} into {path.parent}: {error.strerror}. "
                "Free some space, or set JAX_LOADER_CACHE to another folder"
            ) from error
        names = Strings.of([path.name])
        return FileSet(LocalStore(), os.fsencode(path.parent), names, np.array([size]), np.array([_SEAL]), shown)


_ADVICE = 'Raise jl.limits.unpacked_cache_bytes, or use shuffle(block="auto") to read neighbouring records together'


def _sniff(is_plain: Callable[[bytes], bool] | None, files: FileSet, number: int) -> Found:
    return {"codecs": np.array([_codec(files.read(number, 0, 512), is_plain)], np.uint8)}


def _codec(head: bytes, is_plain: Callable[[bytes], bool] | None) -> int:
    if is_plain is not None and is_plain(head):
        return _PLAIN
    if head.startswith(b"\x1f\x8b\x08"):
        return _GZIP
    if _ZSTD_FRAME.match(head):
        return _ZSTD
    if head.startswith(b"\xfd7zXZ\0"):
        return _XZ
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return _BZIP2
    zlib_like = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return _ZLIB if zlib_like and is_plain is not None else _PLAIN


class _ZstdDecompressor:
    """With zlib's interface. zstandard cannot bound its output, so it is fed a little at a time."""

    def __init__(self) -> None:
        self._library = require("zstandard", extra="zstd", purpose="Reading Zstandard files")
        self._stream = self._library.ZstdDecompressor(max_window_size=2**31).decompressobj()
        self.eof, self.unconsumed_tail, self.unused_data = False, memoryview(b""), b""

    def decompress(self, data: Data, most: int) -> bytes:
        output, rest = bytearray(), memoryview(data)
        try:
            while rest and len(output) < most and not self._stream.eof:
                output += self._stream.decompress(rest[:4096])  # At most 128 MiB.
                rest = rest[4096:]
        except self._library.ZstdError as error:
            raise OSError(error) from None
        self.eof, self.unconsumed_tail = self._stream.eof, rest
        self.unused_data = self._stream.unused_data + rest if self.eof else b""
        return bytes(output)


_DECOMPRESSORS: dict[int, Any] = {
    _GZIP: functools.partial(zlib.decompressobj, 31),
    _ZLIB: zlib.decompressobj,
    _BZIP2: bz2.BZ2Decompressor,
    _XZ: lzma.LZMADecompressor,
    _ZSTD: _ZstdDecompressor,
}


def unpack_value(data: Data, ending: str) -> bytes:
    """One value whose name ends in `gz`, `zst` or `zstd`. Raises `ValueError` if it is damaged or too large."""
    pieces, size = [], 0
    name, codec = ("gzip", _GZIP) if ending == "gz" else ("zstd", _ZSTD)
    try:
        for piece in _pieces(io.BytesIO(data), codec, f"its {name} data"):
            pieces.append(piece)
            if (size := size + len(piece)) > limits.record_bytes:
                raise ValueError(beyond_limit("record_bytes", "its size in bytes, unpacked so far,", size))
    except LoaderError as error:
        raise ValueError(error) from None
    return b"".join(pieces)


def first_bytes(file: FileSet, count: int = 4096) -> bytes:
    """The start of a lone file, unpacked if need be, and with no copy in the cache. Damage cuts it short."""
    head = file.read(0, 0, count)
    if (codec := _codec(head, None)) == _PLAIN:
        return head
    with contextlib.suppress(LoaderError):
        return next(filter(None, _pieces(file.open(0), codec, "", count)), b"")[:count]
    return b""


def _pieces(file: BinaryIO, codec: int, shown: str, first: int = 0) -> Iterator[bytes]:
    """The unpacked bytes, a bounded piece at a time. Streams that were joined end to end read as one.

    With `first`, the file is read in steps that double from that size.
    """
    data = b""

    def more() -> bytes:
        return file.read(min(_PIECE, first + file.tell()) if first else _PIECE)

    try:
        # `bz2.open` and `lzma.open` would take a later stream that is damaged for the end, and drop the rest.
        while data := data or more():
            if data := data.lstrip(b"\0"):
                yield from _one_stream(stream := _DECOMPRESSORS[codec](), data, more)
                data = stream.unused_data
    except EOFError:
        raise LoaderError(f"{shown} is truncated: its compressed data stops at offset {file.tell():,}") from None
    except (zlib.error, lzma.LZMAError, OSError) as error:
        raise LoaderError(f"{shown} is damaged before offset {file.tell():,}: {error}. Copy it again") from None


def _one_stream(stream: Any, data: bytes, more: Callable[[], bytes]) -> Iterator[bytes]:
    while True:
        yield (piece := stream.decompress(data, _PIECE))
        if stream.eof:
            return
        data = getattr(stream, "unconsumed_tail", b"")  # bz2 and lzma keep the input that they have not reached.
        if not data and len(piece) < _PIECE and not (data := more()):
            raise EOFError


def _sealed_size(path: Path) -> int | None:
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    if found.st_mtime_ns != _SEAL:
        return None
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(), _SEAL))
    return found.st_size


def _evict(keep: Path) -> None:
    """Removes the copies that were used longest ago, until the rest fit."""
    copies = []
    for path in keep.parent.glob("*.unpacked"):
        with contextlib.suppress(OSError):
            found = path.stat()
            copies.append((found.st_atime_ns, found.st_size, path))
    held = sum(size for _, size, _ in copies)
    excess = held - min(limits.unpacked_cache_bytes, _SHARE_OF_DISK * (held + shutil.disk_usage(keep.parent).free))
    for _, size, path in sorted(copies):
        if excess > 0 and path != keep:
            path.unlink(missing_ok=True)
            excess -= size
