"""Indexes that are published for their data, so that no host scans it, and each fetches only the parts that it uses.

The file is a magic with the version, the length of the head, the head, and a part for each shard. The head has each
shard's name, size, stamp and checksums, and its small values. A part has the values with a row for each record,
whose integers are stored as differences. Each is an array file under zlib, whose checksum guards it.
"""

from __future__ import annotations

import contextlib
import io
import posixpath
import struct
import zlib
from collections.abc import Sequence

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._base.reporting import warn
from jax_loader._state.cursor import digest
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
from jax_loader._storage.arrays import Strings
from jax_loader._storage.files import FileSet
from jax_loader._storage.indexing import copies, places
from jax_loader._storage.indexing.parts import Load, Parts, bytes_of
from jax_loader._storage.store import Data, FileChanged

_MAGIC = b"JLPUBIX1"
_START = struct.Struct("<8sQ")
_NAME, _FACTS = "shard name", "shard facts"  # The facts are its size, its stamp, and its part's start and end.
_SIZE = "size of "  # Before a name: the rows and the bytes that its value has in the part.
_CONTENT = "shard content"  # Its two checksums, and a digest of the folder that it was in.
_SAMPLE = "shard sample"  # Of the first shard alone: `FileSet.sample`, and the number of shards that it is for.
_SPOT_CHECKS = 4  # Remote copies of shards that are compared at the start. The others are when first used.
_MANY = 8  # So many shards do not all change in place and keep their sizes.
_RENAMING_NS = 20_000_000  # From the last write of a file until it takes its name.


class Published:
    """The index called `name` for `files`. It may be absent, or describe other files too.

    With `quiet` it is about to be written again, so it gives no warnings and trusts no copy. With `spot_check`, a few
    shards of a remote copy stand for all.

    Attributes:
        covered: For each of `files`, whether the index describes it as it is now.
    """

    def __init__(
        self, files: FileSet, name: str, by_record: tuple[str, ...], *, quiet: bool, spot_check: bool = False
    ) -> None:
        self._files, self._name, self._by_record, self._quiet = files, name, by_record, quiet
        self._rows = np.full(len(files), -1)  # Each file's place in the head.
        self._head: Arrays = {}
        self.covered, self.complaint = self._rows >= 0, ""
        self._spot_check, self._unchecked, self._content = spot_check, self.covered, np.zeros((0, 3), np.int64)
        for file, is_own in places.candidates(files, name):
            self._file = file
            try:
                self._read_head(is_own)
            except (zlib.error, FileChanged, *MALFORMED) as error:
                self._head, self.complaint = {}, f"cannot be read ({error})"
            if self.covered.any():
                return
        if files.index_folder and places.is_empty(files.index_folder):
            self.complaint = f"is not in {places.destination(files, name).location}"

    def _read_head(self, is_own: bool) -> None:
        magic, length = _START.unpack(self._file.read(0, 0, _START.size))
        if magic != _MAGIC:
            raise ValueError("it is from a later release" if magic[:-1] == _MAGIC[:-1] else "it is no index")
        self._first_part = _START.size + min(length, self._file.size(0))
        head = _unpacked(self._file.read(0, _START.size, self._first_part))
        values = values_of(head)
        self._names, self._facts = list(values[_NAME]), values[_FACTS].reshape(len(values[_NAME]), 4)
        known = {name: row for row, name in enumerate(self._names)}
        rows = np.array([known.get(name, -1) for name in self._files.names])
        sized = (rows >= 0) & (self._facts[rows, 0] == self._files.sizes)
        same = sized & (self._facts[rows, 1] == self._files.stamps) & is_own
        self._content = np.full((len(self._names), 3), copies.NONE)
        if _CONTENT in values:
            self._content[np.diff(head[f"bounds:{_CONTENT}"]) > 0] = values[_CONTENT]
        self._rows, self._unchecked = rows, np.zeros_like(same)
        copied = self._copied(sized & ~same, head) if 2 * same.sum() < sized.sum() and not self._quiet else False
        self._head, self.covered = head, (same & ~self._replaced()) | copied
        is_whole = len(values.get(_SAMPLE, ())) and np.array_equal(rows, np.arange(values[_SAMPLE][0, 1]))
        if is_whole and same.all() and not self._files.local:
            self._files.keep_sample(int(values[_SAMPLE][0, 0]))
        if self.covered.all():
            self.complaint = ""
        elif (rows >= 0).any() and (is_own or self.covered.any()):
            first = self._files.names[int((others := np.flatnonzero(~self.covered))[0])]
            self.complaint = f"is out of date for {len(others):,} of {len(rows):,} files, such as {first}"

    def _copied(self, likely: np.ndarray, head: Arrays) -> np.ndarray:
        """Which of these files, whose stamps differ, are copies of those that it describes."""
        content = self._content[self._rows]
        likely &= (content[:, 0] != copies.NONE) & (
            (content[:, 2] != digest(self._files.place)) | (likely.sum() >= _MANY)
        )
        numbers = np.flatnonzero(likely)
        can_wait = self._spot_check or any(key.partition(":")[2].startswith(_SIZE) for key in head)
        is_cheap = self._files.local or copies.are_compared_whole(self._files, content[numbers])
        spots = numbers[:: len(numbers) // _SPOT_CHECKS + 1]
        if can_wait and not is_cheap and self._agree(spots).all():
            self._unchecked = likely.copy()
            self._unchecked[spots] = False
            return likely
        likely[numbers] = self._agree(numbers)
        return likely

    def _agree(self, numbers: Indices) -> np.ndarray:
        return copies.agree(self._files, numbers, self._content[self._rows[numbers]])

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
        if len(copied := numbers[self._unchecked[numbers]]):
            self.covered[copied], self._unchecked[copied] = self._agree(copied), False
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
        sizes = {_SIZE + name: np.array([[len(value), bytes_of(value).nbytes]]) for name, value in large.items()}
        return {**found, **{name: rows_of(value, 0, 0) for name, value in large.items()}, **sizes}

    def _large(self, found: Found) -> Found:
        return {name: value for name, value in found.items() if name.startswith(self._by_record)}

    def write(self, shards: Sequence[Found]) -> FileSet:
        """Publishes what was found in each file. Other files keep their entries, for as long as they are unchanged."""
        files, entries = self._files, dict(self._others())
        content = np.full((len(files), 3), copies.NONE)
        content[self.covered] = self._content[self._rows[self.covered]]
        lacking = np.flatnonzero(content[:, 0] == copies.NONE)
        content[lacking, :2], content[:, 2] = copies.checksums(files, lacking), digest(files.place)
        for name, size, stamp, found, own in zip(files.names, files.sizes, files.stamps, shards, content, strict=True):
            part = {key: [_differences(array)] for key, array in concatenated(flatten([self._large(found)])).items()}
            entries[name] = size, stamp, {**self._outline(found), _CONTENT: own[None]}, _packed(part) if part else b""
        outlines, parts = list[Found](), bytearray()
        for name in [*files.names, *sorted(entries.keys() - set(files.names))]:
            size, stamp, outline, stored = entries[name]
            facts = np.array([[size, stamp, len(parts), len(parts) + len(stored)]], np.int64)
            sample = np.zeros((0, 2), np.int64)
            if not outlines and files.partners is None:
                sample = np.array([[files.sample(), len(files)]], np.int64)
            outlines.append({**outline, _NAME: Strings.of([name]), _FACTS: facts, _SAMPLE: sample})
            parts += stored
        head = _packed(flatten(outlines))
        return places.write(places.destination(files, self._name), _START.pack(_MAGIC, len(head)) + head + parts)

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


def _is_value(name: str) -> bool:
    return name not in (_NAME, _FACTS, _CONTENT, _SAMPLE) and not name.startswith(_SIZE)


def _by_shard(sizes: Indices, bounds: Indices) -> Indices:
    """With zeros for the shards that lack the value."""
    spread = np.zeros((len(bounds) - 1, 2), np.int64)
    spread[np.diff(bounds) > 0] = sizes
    return spread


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
