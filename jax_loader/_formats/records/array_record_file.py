"""One ArrayRecord file: where its chunks lie, which the library does not tell, and decoding them.

The file is a run of Riegeli chunks, each a 40-byte header and data. A 24-byte block header cuts in every 64 KiB. The
last block holds a postscript that points to the footer, and records fill the chunks before the footer.

The library opens only local paths, so a remote shard gets a sparse stand-in of the same size. It holds the footer while
the library opens it, and after that only the chunk that is being decoded.
"""

from __future__ import annotations

import errno
import os
import struct
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax_loader._base.checks import require
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._base.limits import limits
from jax_loader._base.retry import retrying
from jax_loader._base.threads import Lock
from jax_loader._storage.files import FileSet, Window
from jax_loader._storage.store import Data

_BLOCK, _BLOCK_HEADER = 1 << 16, 24
_USABLE = _BLOCK - _BLOCK_HEADER
_HEADER = struct.Struct("<8xQ8xQQ")  # The data's size; the type, under the count of records; the decoded size.
_FIRST_CHUNK = 64
_SIGNATURE = bytes.fromhex("83af70d10d884a3f")
_FOOTER_FIELD = b"\x08"


class Chunk(NamedTuple):
    start: int
    stop: int
    records: int
    decoded_bytes: int


def footer_offset(read: Callable[[int, int], bytes], size: int, shown: str) -> int:
    if read(0, len(_SIGNATURE)) != _SIGNATURE:
        raise LoaderError(
            f"{shown} is not an ArrayRecord file. If it is not a shard, leave it out with a narrower pattern"
        )
    if size % _BLOCK == 0:
        start = size - _BLOCK + _BLOCK_HEADER + _HEADER.size
        # Uncompressed, with three bytes of record sizes; then the first record, whose first field is the offset.
        postscript = read(start, start + 16)
        if postscript[:2] == b"\0\3" and postscript[5:6] == _FOOTER_FIELD:
            offset = 0
            for place, byte in enumerate(postscript[6:]):
                offset |= (byte & 0x7F) << 7 * place
                if byte < 0x80:
                    break
            if _FIRST_CHUNK <= offset < size - _BLOCK:
                return offset
    raise LoaderError(
        f"{shown} is truncated: it stops at offset {size:,} with no footer. "
        "Copy it again, or check that its writer was closed"
    )


def chunks(window: Window, footer: int, shown: str) -> Iterator[Chunk]:
    """Those that hold records."""
    start = _FIRST_CHUNK
    while start < footer:
        stored = window.at(start, _HEADER.size + _BLOCK_HEADER)
        cut = -start % _BLOCK
        size, kind_and_count, decoded = _HEADER.unpack_from(stored[:cut] + stored[cut + _BLOCK_HEADER :])
        kind, records = kind_and_count & 0xFF, kind_and_count >> 8
        size += _HEADER.size
        stop = start + size + _BLOCK_HEADER * ((size + (start + _USABLE - 1) % _BLOCK) // _USABLE)
        # A chunk spans at least a byte for each record, and cannot end inside or just after a block header.
        least = start + records
        stop = max(stop, least + max(0, -least % _BLOCK - _USABLE + 1))
        if stop > footer or kind not in b"rtpsm" or decoded >= 2**63:
            raise LoaderError(f"{shown} is damaged: there is no valid chunk at offset {start:,}. Copy it again")
        if records:
            yield Chunk(start, stop, records, decoded)
        start = stop


def last_bytes(stored: Data, start: int, count: int) -> bytes:
    """The end of the chunk at `start`, without block headers. An uncompressed chunk ends with its records."""
    view, pieces, stop, left = memoryview(stored), [], len(stored), count
    while left > 0 and stop > 0:
        block = (start + stop - 1) // _BLOCK * _BLOCK - start
        pieces.append(view[max(block + _BLOCK_HEADER, stop - left, 0) : stop])
        stop, left = block, left - len(pieces[-1])
    return b"".join(reversed(pieces))


def library() -> Any:
    return require("array_record.python.array_record_module", extra="array-record", purpose="read_array_record")


class Decoder:
    """One open shard. It closes when dropped."""

    def __init__(self, files: FileSet, number: int, tail: Data | None) -> None:
        """`tail` is a remote shard's bytes from the footer on."""
        self._files, self._number = files, number
        self._doing = f"Reading {files.path(number)}"
        self._lock = Lock()
        self._stand_in = None
        path: str | bytes = files.file(number).path
        if tail is not None:
            self._stand_in = _anonymous_file()
            weakref.finalize(self, os.close, self._stand_in).atexit = False
            self._hold(files.size(number) - len(tail), tail)
            path = f"/dev/fd/{self._stand_in}"
        # Any buffer would keep the stand-in's holes, and serve them in place of the chunks written later.
        options = "readahead_buffer_size:0,max_parallelism:0"
        try:
            self._reader = self._call(lambda: library().ArrayRecordReader(path, options, file_reader_buffer_size=1))
            if not self._reader.ok():
                self._call(self._reader.close)
        except BadRecord as error:
            raise LoaderError(f"The footer of {files.path(number)} cannot be read: {error}. Copy it again") from None
        self.records: int = self._reader.num_records()
        self.uncompressed = "uncompressed" in (self._reader.writer_options_string() or "")

    def decode(self, chunk: Chunk, first: int, data: Data | None) -> list[bytes]:
        """The records of one chunk, of which the first has this number. For a remote shard, `data` is its bytes."""

        def read() -> list[bytes]:
            records = self._reader.read(first, first + chunk.records)
            if sum(map(len, records)) != chunk.decoded_bytes:  # The library gives empty records for a short read.
                raise RuntimeError("read() failed: it came back short")
            return records

        with self._lock:
            if data is not None:
                self._hold(chunk.start, data)
            try:
                return self._call(read)
            except BadRecord as error:
                raise BadRecord(f"Its chunk, at offset {chunk.start:,}, is damaged: {error}") from None
            finally:
                if self._stand_in is not None:
                    os.ftruncate(self._stand_in, 0)

    def _hold(self, offset: int, data: Data) -> None:
        assert self._stand_in is not None
        os.ftruncate(self._stand_in, self._files.size(self._number))
        view = memoryview(data)
        while view:
            written = os.pwrite(self._stand_in, view, offset)
            offset, view = offset + written, view[written:]

    def _call(self, action: Callable[[], Any]) -> Any:
        """The library raises one error for everything, so this tells a changed file, a bad disk and bad bytes apart."""

        def attempt() -> Any:
            try:
                return action()
            except (RuntimeError, ValueError, IndexError) as error:
                problem = str(error).partition("; ")[0]
            if self._files.local:
                self._files.check(self._number)
            raise OSError(errno.EIO, problem) if "() failed" in problem else BadRecord(problem)

        return retrying(attempt, self._doing)


class Decoders:
    """The open shards of a reader by name, bounded in number. It pickles empty."""

    def __init__(self) -> None:
        self._open: dict[str, Decoder] = {}
        self._process = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoders, ()

    def find(self, name: str) -> Decoder | None:
        if self._process != os.getpid():  # A forked child must not share its parent's stand-ins.
            Decoders.__init__(self)
        return self._open.get(name)

    def keep(self, name: str, decoder: Decoder) -> Decoder:
        self._open[name] = decoder
        for oldest in list(self._open)[: -max(limits.open_files // 2, 1)]:
            self._open.pop(oldest, None)
        return decoder


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("jax_loader")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
