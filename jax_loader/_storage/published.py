"""Indexes that lie beside their data, so that no host scans it, and each fetches only the parts that it uses.

The file is a magic with the version, the length of the head, the head, and a part for each shard. The head has each
shard's name, size and stamp, and its small values. A part has the values with a row for each record, whose integers
are stored as differences. Each is an array file under zlib, whose checksum guards it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import mmap
import os
import posixpath
import struct
import tempfile
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import LoaderError
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._base.reporting import warn
from jax_loader._base.threads import Lock
from jax_loader._storage.array_file import (
    MALFORMED,
    Arrays,
    Found,
    Unjoined,
    concatenated,
    dump_arrays,
    flatten,
    parse_arrays,
    rows_of,
    shards_of,
    values_of,
)
from jax_loader._storage.arrays import Strings, bounds_of
from jax_loader._storage.files import FileSet
from jax_loader._storage.store import Data, FileChanged, Store

FOLDER = ".jax_loader"  # Hidden, so that no listing takes its files for data.
Load = Callable[[Indices], list[Found]]
_MAGIC = b"JLPUBIX1"
_START = struct.Struct("<8sQ")
_NAME, _FACTS = "shard name", "shard facts"  # The facts are its size, its stamp, and its part's start and end.
_SIZE = "size of "  # Before a name: the rows and the bytes that its value has in the part.
_PARTS_AT_ONCE = 1024
_RENAMING_NS = 20_000_000  # From the last write of a file until it takes its name.
_absent: weakref.WeakKeyDictionary[Store, set[bytes]] = weakref.WeakKeyDictionary()  # A source has its own store.


def look_for(files: FileSet, name: str) -> FileSet | None:
    """The published index of this name, if there is one."""
    file = _place(files, name)
    absent, path = _absent.setdefault(files.store, set()), file.file(0).path
    if path not in absent:
        with contextlib.suppress(LoaderError, OSError):  # A store may refuse, rather than deny having, a file.
            if (found := files.store.look([path])[0]).size >= 0:
                return dataclasses.replace(file, sizes=np.array([found.size]), stamps=np.array([found.stamp]))
    absent.add(path)
    return None


def _place(files: FileSet, name: str) -> FileSet:
    nothing = np.zeros(1, np.int64)
    names = Strings.of([f"{FOLDER}/{name}.index"])
    return dataclasses.replace(files, names=names, sizes=nothing, stamps=nothing, partners=None)


class Published:
    """The index called `name` in the folder of `files`. It may be absent, or describe other files too.

    With `quiet` it gives no warnings, since it is about to be written again.

    Attributes:
        covered: For each of `files`, whether the index describes it as it is now.
    """

    def __init__(self, files: FileSet, name: str, by_record: tuple[str, ...], *, quiet: bool) -> None:
        self._files, self._name, self._by_record, self._quiet = files, name, by_record, quiet
        self._rows = np.full(len(files), -1)  # Each file's place in the head.
        self._head: Arrays = {}
        self.covered, self.complaint = self._rows >= 0, ""
        if (file := look_for(files, name)) is None:
            return
        self._file = file
        try:
            self._read_head()
        except (zlib.error, FileChanged, *MALFORMED) as error:
            self._head, self.complaint = {}, f"cannot be read ({error})"

    def _read_head(self) -> None:
        magic, length = _START.unpack(self._file.read(0, 0, _START.size))
        if magic != _MAGIC:
            raise ValueError("it is from a later release" if magic[:-1] == _MAGIC[:-1] else "it is no index")
        self._first_part = _START.size + min(length, self._file.size(0))
        head = _unpacked(self._file.read(0, _START.size, self._first_part))
        values = values_of(head)
        self._names, self._facts = list(values[_NAME]), values[_FACTS].reshape(len(values[_NAME]), 4)
        places = {name: row for row, name in enumerate(self._names)}
        rows = np.array([places.get(name, -1) for name in self._files.names])
        same = (self._facts[rows, 0] == self._files.sizes) & (self._facts[rows, 1] == self._files.stamps)
        same &= ~self._replaced()
        self._head, self._rows, self.covered = head, rows, same & (rows >= 0)
        if (rows >= 0).any() and len(others := np.flatnonzero(~self.covered)):
            first = self._files.names[int(others[0])]
            self.complaint = f"is out of date for {len(others):,} of {len(rows):,} files, such as {first}"

    def _replaced(self) -> np.ndarray:
        """The local files that changed after the index was written here. In a copy, change times tell nothing."""
        written = int(self._file.stamps[0])
        if not self._files.local or abs(int(self._file.change_times[0]) - written) > _RENAMING_NS:
            return np.zeros(len(self._files), bool)
        return self._files.change_times > written

    def warn(self) -> None:
        if self.complaint and not self._quiet:
            warn(
                f"The index published for {self._files.location} {self.complaint}, so every host scans what it lacks. "
                "Run `jax-loader index` on the data again"
            )

    def open(self, scan: Load) -> tuple[Arrays, Parts | None]:
        """The index of all the files, and what fills in its large values. `scan` is for those that are not covered."""
        lacking = np.flatnonzero(~self.covered)
        scanned = dict(zip(lacking.tolist(), scan(lacking) if len(lacking) else [], strict=True))
        head = self._head
        if scanned or not np.array_equal(self._rows, np.arange(len(self._names))):
            stored = iter(shards_of(head, self._rows[self.covered]))
            outlines = [self._outline(scanned[at]) if at in scanned else next(stored) for at in range(len(self._files))]
            head = concatenated(flatten(outlines))
        arrays = {key: array for key, array in head.items() if _is_value(key.partition(":")[2])}
        sizes = {
            name.removeprefix(_SIZE): _by_shard(value, head[f"bounds:{name}"])
            for name, value in values_of(head).items()
            if name.startswith(_SIZE)
        }
        if not sizes:
            return arrays, None
        latest = self

        def load(numbers: Indices) -> list[Found]:
            nonlocal latest
            found = scanned | latest._parts_of(numbers)
            if any(number not in found for number in numbers.tolist()):  # It has been published again, or is damaged.
                latest = Published(self._files, self._name, self._by_record, quiet=self._quiet)
                found = latest._parts_of(numbers) | found
            if lost := [number for number in numbers.tolist() if number not in found]:
                latest.complaint = latest.complaint or "is damaged, or has gone"
                latest.warn()
                found |= {number: scan(np.array([number]))[0] for number in lost}
            return [found[number] for number in numbers.tolist()]

        parts = Parts(self._files, values_of(arrays), sizes, load)
        return arrays | parts.arrays, parts

    def _parts_of(self, numbers: Indices) -> dict[int, Found]:
        """For those of these files whose part can be read."""
        found: dict[int, Found] = {}
        numbers = numbers[self.covered[numbers]]
        with contextlib.suppress(FileChanged):
            for number, data in zip(numbers.tolist(), self._stored(self._rows[numbers]), strict=True):
                with contextlib.suppress(zlib.error, *MALFORMED):
                    found[number] = values_of({key: _sums(array) for key, array in _unpacked(data).items()})
        return found

    def _stored(self, rows: Indices) -> list[Data]:
        if not len(rows):
            return []
        starts, stops = (self._first_part + self._facts[rows, 2:]).clip(0, self._file.size(0)).T
        return self._file.copy_ranges(np.zeros_like(rows), starts, np.maximum(starts, stops))

    def _outline(self, found: Found) -> Found:
        """What the head keeps of a shard: its small values, and the type and size of the rest."""
        large = self._large(found)
        sizes = {_SIZE + name: np.array([[len(value), _bytes_of(value).nbytes]]) for name, value in large.items()}
        return {**found, **{name: rows_of(value, 0, 0) for name, value in large.items()}, **sizes}

    def _large(self, found: Found) -> Found:
        return {name: value for name, value in found.items() if name.startswith(self._by_record)}

    def write(self, shards: Sequence[Found]) -> FileSet:
        """Publishes what was found in each file. Other files keep their entries, for as long as they are unchanged."""
        files, entries = self._files, dict(self._others())
        for name, size, stamp, found in zip(files.names, files.sizes, files.stamps, shards, strict=True):
            part = {key: [_differences(array)] for key, array in concatenated(flatten([self._large(found)])).items()}
            entries[name] = size, stamp, self._outline(found), _packed(part) if part else b""
        outlines, parts = [], bytearray()
        for name in [*files.names, *sorted(entries.keys() - set(files.names))]:
            size, stamp, outline, stored = entries[name]
            facts = np.array([[size, stamp, len(parts), len(parts) + len(stored)]], np.int64)
            outlines.append({**outline, _NAME: Strings.of([name]), _FACTS: facts})
            parts += stored
        head, file = _packed(flatten(outlines)), _place(files, self._name)
        files.store.write(file.file(0).path, data := _START.pack(_MAGIC, len(head)) + head + parts)
        _absent.pop(files.store, None)
        return dataclasses.replace(file, sizes=np.array([len(data)]))

    def _others(self) -> list[tuple[str, tuple[int, int, Found, Data]]]:
        if not self._head:
            return []
        rows = np.setdiff1d(np.arange(len(self._names)), self._rows)
        paths = values_of(self._head)[_NAME].take_bytes(rows)
        now = self._files.store.look([posixpath.join(self._files.root, path) for path in paths])
        rows = rows[
            np.array(
                [list(file[1:]) == self._facts[row, :2].tolist() for row, file in zip(rows, now, strict=True)], bool
            )
        ]
        entries = zip(*self._facts[rows, :2].T, shards_of(self._head, rows), self._stored(rows), strict=True)
        return [(self._names[row], entry) for row, entry in zip(rows, entries, strict=True)]


class Parts:
    """An index's large values at their full size, in a sparse temporary file that fills as shards are first used.

    Args:
        files: The shards.
        types: Each value, with no rows.
        sizes: For each value, the rows and the bytes that each shard has of it.
        load: Gives what was found in some shards.
    """

    def __init__(self, files: FileSet, types: Found, sizes: dict[str, Indices], load: Load) -> None:
        self._files, self._sizes, self._load = files, sizes, load
        self._held, self._lock = np.zeros(len(files), bool), Lock()
        self._bounds = {name: (bounds_of(own[:, 0]), bounds_of(own[:, 1])) for name, own in sizes.items()}
        layouts: dict[str, tuple[np.ndarray, int]] = {}  # An array like each, and its rows.
        for name, (rows, nbytes) in self._bounds.items():
            if isinstance(like := types[name], Strings):
                layouts |= {
                    f"text:{name}": (like.data, int(nbytes[-1])),
                    f"ends:{name}": (like.bounds, int(rows[-1]) + 1),
                }
            else:
                layouts[f"array:{name}"] = like, int(rows[-1])
        edges = bounds_of(-(-count * _row_bytes(like) // 64) * 64 for like, count in layouts.values()).tolist()
        self._offsets = dict(zip(layouts, edges, strict=False))
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(edges[-1] + 1)
        mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        self.arrays = {f"bounds:{name}": rows for name, (rows, _) in self._bounds.items()}
        for key, (like, count) in layouts.items():
            self.arrays[key] = np.ndarray((count, *like.shape[1:]), like.dtype, mapped, self._offsets[key])

    def fetch(self, numbers: Indices) -> None:
        if self._held[numbers].all():
            return
        with self._lock:
            lacking = np.unique(numbers[~self._held[numbers]])
            for at in range(0, len(lacking), _PARTS_AT_ONCE):
                some = lacking[at : at + _PARTS_AT_ONCE]
                for number, found in zip(some.tolist(), self._load(some), strict=True):
                    self._fill(number, found)
                self._held[some] = True

    def _fill(self, number: int, found: Found) -> None:
        for name, (rows, nbytes) in self._bounds.items():
            value = found.get(name, np.zeros(0))
            if [len(value), _bytes_of(value).nbytes] != self._sizes[name][number].tolist():
                raise LoaderError(
                    f"{self._files.path(number)} is not as its published index says. Delete the folder {FOLDER} "
                    "beside it, and run `jax-loader index` again"
                )
            if isinstance(value, Strings):
                self._put(f"text:{name}", nbytes[number], value.data)
                self._put(f"ends:{name}", rows[number], value.bounds + nbytes[number])
            elif len(value):
                self._put(f"array:{name}", rows[number], value)

    def _put(self, key: str, row: int, array: np.ndarray) -> None:
        """Not through the mapping, where a full disk would kill the process."""
        data = np.ascontiguousarray(array, self.arrays[key].dtype).reshape(-1).view(np.uint8)
        offset = self._offsets[key] + int(row) * _row_bytes(array)
        try:
            while len(data):
                done = os.pwrite(self._file.fileno(), data.data, offset)
                data, offset = data[done:], offset + done
        except OSError as error:
            raise LoaderError(
                f"Cannot keep an index in {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space, or set TMPDIR to another folder"
            ) from error


def _is_value(name: str) -> bool:
    return name not in (_NAME, _FACTS) and not name.startswith(_SIZE)


def _by_shard(sizes: Indices, bounds: Indices) -> Indices:
    """With zeros for the shards that lack the value."""
    spread = np.zeros((len(bounds) - 1, 2), np.int64)
    spread[np.diff(bounds) > 0] = sizes
    return spread


def _bytes_of(value: Any) -> np.ndarray:
    return value.data if isinstance(value, Strings) else value  # type: ignore[no-any-return]


def _row_bytes(array: np.ndarray) -> int:
    return array.itemsize * int(np.prod(array.shape[1:]))


def _differences(array: np.ndarray) -> np.ndarray:
    return np.diff(array, axis=0, prepend=0) if array.dtype == np.int64 else array


def _sums(array: np.ndarray) -> np.ndarray:
    return array.cumsum(axis=0) if array.dtype == np.int64 else array


def _packed(arrays: Unjoined) -> bytes:
    dump_arrays(file := io.BytesIO(), "", arrays)
    return zlib.compress(file.getvalue())


def _unpacked(data: Data) -> Arrays:
    whole = (stream := zlib.decompressobj()).decompress(data, limits.unpacked_shard_bytes)
    if stream.unconsumed_tail:
        raise ValueError(beyond_limit("unpacked_shard_bytes", "its size, unpacked so far,", len(whole) + 1))
    if not stream.eof:
        raise ValueError("it is truncated")
    return parse_arrays(whole)[1]
