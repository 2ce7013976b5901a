"""A fixed list of files, and reads from them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import os
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, cast

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._base.limits import beyond, limits
from jax_loader._state.identity import Identity, digest
from jax_loader._storage.open_files import open_files
from jax_loader._storage.rows import coalesce, groups
from jax_loader._storage.store import Data, File, Store, changed
from jax_loader._storage.stream import RangeFile
from jax_loader._storage.strings import Strings, decode
from jax_loader._storage.window import Window

_REMOTE_GAP = 256 << 10  # Fetching this much for nothing costs less than another request.
_REMOTE_SPAN = 8 << 20


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FileSet:
    """Files as they were when listed, addressed by number. It pickles, holds nothing open, and is thread-safe.

    Every read raises `LoaderError` if the file has changed or vanished, or if the storage keeps failing.
    """

    store: Store
    root: bytes
    names: Strings  # Relative to `root`, with forward slashes.
    sizes: Indices
    stamps: Indices
    location: str  # What the user asked for, without credentials.
    whole_folder: bool = False  # The user named one folder, and so did not choose the files.

    def __len__(self) -> int:
        return len(self.sizes)

    def __repr__(self) -> str:
        return f"FileSet({self.location!r}, {len(self)} files)"

    @property
    def local(self) -> bool:
        return self.store.local

    def path(self, number: int) -> str:
        """The full path or URL, for messages. For local files it can also be opened."""
        return self.store.shown(self.file(number).path)

    def size(self, number: int) -> int:
        return int(self.sizes[number])

    def file(self, number: int) -> File:
        return self.files(np.array([number]))[0]

    def files(self, numbers: Indices) -> list[File]:
        top = os.path.join(self.root, b"")
        paths = [name if name[:1] == b"/" or not top else top + name for name in self.names.take_bytes(numbers)]
        return list(map(File, paths, self.sizes[numbers].tolist(), self.stamps[numbers].tolist()))

    def subset(self, numbers: Sequence[int] | Indices) -> FileSet:
        rows = np.asarray(numbers, np.int64)
        names = Strings.of(self.names.take_bytes(rows))
        return dataclasses.replace(self, names=names, sizes=self.sizes[rows], stamps=self.stamps[rows])

    def identity(self, records: int) -> Identity:
        """The same for a copy at any path, on any storage, however its names are normalised."""
        return Identity(records, *self._digests)

    @functools.cached_property
    def _digests(self) -> tuple[int, int]:
        parted = np.insert(self.names.data, self.names.bounds[1:], 0)
        return digest(unicodedata.normalize("NFC", decode(parted.tobytes()))), digest(self.sizes)

    def check(self, number: int) -> None:
        """Raises if the file is no longer as listed."""
        file = self.file(number)
        if (now := self.store.look([file.path])[0]) != file:
            raise changed(self.path(number), file, now.size)

    def read_files(self, numbers: Indices) -> list[Data]:
        """Whole files that are each one value. One past `limits.record_bytes` is a `BadRecord`."""
        sizes = self.sizes[numbers]
        refuse_oversized(sizes, "The file's size in bytes")
        if sizes.min(initial=0) < 0:
            raise BadRecord(f"{self.path(int(numbers[sizes.argmin()]))} does not exist")
        return list(self.store.read_files(self.files(numbers)))

    def read(self, number: int, start: int = 0, stop: int | None = None) -> bytes:
        """A copy of one range, cut at the file's end as a slice would be."""
        file = self.file(number)
        start, stop, _ = slice(start, stop).indices(file.size)
        step = max(stop - start, 1) if self.local else _REMOTE_SPAN
        return b"".join(self.store.read_spans([(file, at, min(at + step, stop)) for at in range(start, stop, step)]))

    def read_ranges(self, numbers: Indices, starts: Indices, stops: Indices) -> list[Data]:
        """Bytes `starts[i]` to `stops[i]` of file `numbers[i]`, in one go. They stay valid while held."""
        return self._ranges(numbers, starts, stops, None)

    def read_arrays(self, numbers: Indices, starts: Indices, stops: Indices, dtype: np.dtype[Any]) -> list[Any]:
        """As `read_ranges`, with each range of bytes as a flat array."""
        return self._ranges(numbers, starts, stops, dtype)

    def _ranges(self, numbers: Indices, starts: Indices, stops: Indices, dtype: np.dtype[Any] | None) -> list[Any]:
        starts, stops = starts.astype(np.int64), stops.astype(np.int64)
        if (outside := (starts < 0) | (stops < starts) | (stops > self.sizes[numbers])).any():
            row = int(outside.argmax())
            path = self.path(int(numbers[row]))
            raise LoaderError(f"{path} has no bytes {starts[row]:,} to {stops[row]:,}. It is truncated or damaged")
        # With more files than may stay open, each mapping would serve one record, and cost more than a copy.
        if not self.local or len(self) > limits.open_files:
            return _viewed(self.copy_ranges(numbers, starts, stops), dtype)
        data: list[Any] = [None] * len(numbers)
        unlent = []
        parts = groups(numbers)
        for (_, rows), file in zip(parts, self.files(np.array([part[0] for part in parts], np.int64)), strict=True):
            views = open_files.lend(file, starts[rows], stops[rows], dtype) if file.size else None
            if views is None:
                unlent.append(rows)
            elif len(parts) == 1:
                return views
            else:
                fill(data, rows, views)
        if unlent:
            rows = np.concatenate(unlent)
            fill(data, rows, _viewed(self.copy_ranges(numbers[rows], starts[rows], stops[rows]), dtype))
        return data

    def open(self, number: int, buffer: int = 0) -> BinaryIO:
        """A seekable file object. With no `buffer` each `read` is one request, which suits pyarrow."""
        raw = RangeFile(functools.partial(self.read, number), self.size(number))
        return cast("BinaryIO", io.BufferedReader(raw, buffer) if buffer else raw)

    def window(self, number: int) -> Window:
        return Window(functools.partial(self.read, number), self.size(number), local=self.local)

    @contextlib.contextmanager
    def mapped(self, number: int) -> Iterator[memoryview]:
        """A whole local file, checked before and after. Copy out what is needed: views are safe only in the block."""
        file = self.file(number)
        with open_files.pinned(file) if file.size else contextlib.nullcontext(memoryview(b"")) as view:
            yield view
        self.check(number)

    def copy_ranges(self, numbers: Indices, starts: Indices, stops: Indices) -> list[Data]:
        """As `read_ranges`, but never mapped. Ranges that lie close together are fetched as one."""
        spans, span_of = coalesce(numbers, starts, stops, 4096 if self.local else _REMOTE_GAP, _REMOTE_SPAN)
        files = self.files(np.array([span[0] for span in spans], np.int64))
        copies = self.store.read_spans([(file, span[1], span[2]) for file, span in zip(files, spans, strict=True)])
        return [
            memoryview(copies[span])[start - spans[span][1] : stop - spans[span][1]]
            for span, start, stop in zip(span_of, starts.tolist(), stops.tolist(), strict=True)
        ]


def _viewed(ranges: list[Data], dtype: np.dtype[Any] | None) -> list[Any]:
    return ranges if dtype is None else [np.frombuffer(data, dtype) for data in ranges]


def fill(target: list[Any], rows: Indices, values: Sequence[Any]) -> None:
    for row, value in zip(rows.tolist(), values, strict=True):
        target[row] = value


def refuse_oversized(sizes: Indices, what: str = "The record's size in bytes") -> None:
    if (largest := int(sizes.max(initial=0))) > limits.record_bytes:
        raise BadRecord(beyond("record_bytes", what, largest))
