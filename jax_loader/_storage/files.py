"""A fixed list of files, and the ways to read them: by range, as file objects, or forwards with read-ahead."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from jax_loader._base.byte_ranges import ByteRanges
from jax_loader._base.columns import Indices
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._base.reporting import report_progress
from jax_loader._fingerprint.content import sample_digest, whole_digest
from jax_loader._fingerprint.data import Files
from jax_loader._fingerprint.hashing import fingerprint
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.arrays import Strings, coalesce, decode
from jax_loader._storage.local import LocalStore
from jax_loader._storage.memory_maps import Ranges, open_files
from jax_loader._storage.store import Data, File, Store, changed

_GAP = 4095  # Less than a page of a disk, and about what another request's headers cost.
_REMOTE_WASTE = 0.125  # Bytes fetched for nothing to spare a request, for each that is wanted.
_REMOTE_SPAN = 8 << 20


class Folder(NamedTuple):
    store: Store
    path: bytes


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FileSet(Files):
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
    partners: FileSet | None = None  # For each file, another whose change counts as its own.
    index_folder: Folder | None = None  # Where its published indexes are, if not among the files.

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
        path = os.path.join(self.root, self.names.bytes_at(number))
        return File(path, int(self.sizes[number]), int(self.stamps[number]))

    def files(self, numbers: Indices) -> list[File]:
        return list(map(File, self._paths(numbers), self.sizes[numbers].tolist(), self.stamps[numbers].tolist()))

    def _paths(self, numbers: Indices) -> list[bytes]:
        top = os.path.join(self.root, b"")
        return [name if name[:1] == b"/" or not top else top + name for name in self.names.take_bytes(numbers)]

    @functools.cached_property
    def _every_file(self) -> list[File]:
        """For a set that is small enough to map."""
        return self.files(np.arange(len(self)))

    def subset(self, numbers: Sequence[int] | Indices) -> FileSet:
        rows = np.asarray(numbers, np.int64)
        names, partners = Strings.of(self.names.take_bytes(rows)), self.partners and self.partners.subset(rows)
        sizes, stamps = self.sizes[rows], self.stamps[rows]
        return dataclasses.replace(self, names=names, sizes=sizes, stamps=stamps, partners=partners)

    def before_appending(self, size: int) -> FileSet:
        """Only for its fingerprint: as it was when its last file had this size."""
        earlier = dataclasses.replace(self, sizes=np.append(self.sizes[:-1], size))
        earlier.keep_sample(sample_digest(earlier.sizes, self.copy_ranges))
        return earlier

    def identity(self, records: int) -> Identity:
        """The same for a copy at any path, on any storage, however its names are normalised."""
        return Identity(records, *self._digests)

    @functools.cached_property
    def _digests(self) -> tuple[int, int]:
        parted = np.insert(self.names.data, self.names.bounds[1:], 0)
        return digest(unicodedata.normalize("NFC", decode(parted.tobytes()))), digest(self.sizes)

    @property
    def nbytes(self) -> int:
        return int(self.sizes.clip(0).sum())

    @property
    def place(self) -> str:
        return self.store.shown(self.root)

    def may_have_changed(self, since_ns: int) -> bool:
        return not self.local or int(self.change_times.max(initial=0)) > since_ns

    def names_and_sizes(self) -> str:
        return fingerprint(*self._digests)

    def stamps_digest(self) -> str:
        return fingerprint(self.place, self.stamps, self._change_times(as_listed=False))

    @functools.cached_property
    def change_times(self) -> Indices:
        """Unlike a modification time, no program can set these. They are 0 in object stores, whose stamps suffice."""
        return self._change_times(as_listed=True)

    def _change_times(self, *, as_listed: bool) -> Indices:
        if not isinstance(self.store, LocalStore):
            return self.sizes * 0
        own = self.store.change_times(self._paths(np.arange(len(self))), as_listed=as_listed)
        return own if self.partners is None else np.maximum(own, self.partners.change_times)

    def sample(self) -> int:
        return self._sample

    def keep_sample(self, sample: int) -> None:
        """Takes it from an index of these very files, which spares fetching it."""
        vars(self)["_sample"] = sample

    @functools.cached_property
    def _sample(self) -> int:
        return sample_digest(self.sizes, self.copy_ranges)

    def content_digest(self) -> str:
        return whole_digest(self.sizes, self.copy_ranges, self.location)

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
        return list(self.store.read_spans([(file, 0, file.size) for file in self.files(numbers)]))

    def read(self, number: int, start: int = 0, stop: int | None = None) -> bytes:
        """A copy of one range, cut at the file's end as a slice would be."""
        file = self.file(number)
        start, stop, _ = slice(start, stop).indices(file.size)
        report_progress(stop / max(file.size, 1))
        step = max(stop - start, 1) if self.local else _REMOTE_SPAN
        return b"".join(self.store.read_spans([(file, at, min(at + step, stop)) for at in range(start, stop, step)]))

    def read_ranges(self, numbers: Indices, starts: Indices, stops: Indices) -> list[Data]:
        """Bytes `starts[i]` to `stops[i]` of file `numbers[i]`, in one go. They stay valid while held."""
        return list(self.read_views(numbers, starts, stops))

    def read_arrays(self, numbers: Indices, starts: Indices, stops: Indices, dtype: np.dtype[Any]) -> list[Any]:
        """As `read_ranges`, with each range of bytes as a flat array."""
        views = self.read_views(numbers, starts, stops)
        return views.arrays(dtype) if isinstance(views, ByteRanges) else [np.frombuffer(it, dtype) for it in views]

    def read_views(self, numbers: Indices, starts: Indices, stops: Indices) -> Sequence[Data]:
        """As `read_ranges`, but as `ByteRanges` where all can be mapped."""
        starts, stops = starts.astype(np.int64), stops.astype(np.int64)
        if (outside := (starts < 0) | (stops < starts) | (stops > self.sizes[numbers])).any():
            row = int(outside.argmax())
            path = self.path(int(numbers[row]))
            raise LoaderError(f"{path} has no bytes {starts[row]:,} to {stops[row]:,}. It is truncated or damaged")
        # With more files than may stay open, each mapping would serve one record, and cost more than a copy.
        if not self.local or len(self) > limits.open_files:
            return self.copy_ranges(numbers, starts, stops)
        used = np.bincount(numbers, minlength=1).nonzero()[0]
        ranges = Ranges(used.searchsorted(numbers), starts, stops)
        views, lent = open_files.lend(list(map(self._every_file.__getitem__, used.tolist())), ranges)
        if len(lent) == len(numbers):
            return views
        data: list[Any] = [None] * len(numbers)
        rows = np.delete(np.arange(len(numbers)), lent)
        fill(data, lent, views)
        fill(data, rows, self.copy_ranges(numbers[rows], starts[rows], stops[rows]))
        return data

    def open(self, number: int, buffer: int = 0) -> BinaryIO:
        """A seekable file object. With no `buffer` each `read` is one request, which suits pyarrow."""
        return range_file(functools.partial(self.read, number), self.size(number), buffer)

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
        spans, span_of = coalesce(numbers, starts, stops, _GAP, _REMOTE_SPAN, 0 if self.local else _REMOTE_WASTE)
        files = self.files(np.array([span[0] for span in spans], np.int64))
        copies = self.store.read_spans([(file, span[1], span[2]) for file, span in zip(files, spans, strict=True)])
        places = zip(span_of, starts.tolist(), stops.tolist(), strict=True)
        return [memoryview(copies[at])[start - spans[at][1] : stop - spans[at][1]] for at, start, stop in places]


def fill(target: list[Any], rows: Indices, values: Sequence[Any]) -> None:
    for row, value in zip(rows.tolist(), values, strict=True):
        target[row] = value


def refuse_oversized(sizes: Indices, what: str = "The record's size in bytes") -> None:
    if (largest := int(sizes.max(initial=0))) > limits.record_bytes:
        raise BadRecord(beyond_limit("record_bytes", what, largest))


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

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)


def range_file(fetch: Callable[[int, int], bytes], size: int, buffer: int = 0) -> BinaryIO:
    raw = RangeFile(fetch, size)
    return cast("BinaryIO", io.BufferedReader(raw, buffer) if buffer else raw)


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
        self._reached = offset + size
        return self._data[offset - self._start : offset - self._start + size]
