"""The array-record library's readers, which open only local paths.

A remote shard gets a sparse stand-in of the same size. It holds the footer while the library opens it, and after that
only the chunk that is being decoded.
"""

from __future__ import annotations

import errno
import os
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._base.extras import require
from jax_loader._base.limits import limits
from jax_loader._base.locks import Lock
from jax_loader._base.retry import retrying
from jax_loader._formats.array_record_layout import Chunk
from jax_loader._storage.files import FileSet
from jax_loader._storage.store import Data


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
    """The open shards of one reader, bounded in number. It pickles empty."""

    def __init__(self) -> None:
        self._open: dict[int, Decoder] = {}
        self._process = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoders, ()

    def find(self, number: int) -> Decoder | None:
        if self._process != os.getpid():  # A forked child must not share its parent's stand-ins.
            Decoders.__init__(self)
        return self._open.get(number)

    def keep(self, number: int, decoder: Decoder) -> Decoder:
        self._open[number] = decoder
        for oldest in list(self._open)[: -max(limits.open_files // 2, 1)]:
            self._open.pop(oldest, None)
        return decoder


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("jax_loader")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
