"""Random access to the lines of text files, through a stored index."""

from __future__ import annotations

import codecs
import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Indices
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._storage.arrays import Strings, locate
from jax_loader._storage.blocks import Pages
from jax_loader._storage.files import FileSet, refuse_oversized
from jax_loader._storage.index import Found, shard_index
from jax_loader._storage.listing import Options, Paths, find_files
from jax_loader._storage.unpack import Unpacked

_CHUNK_BYTES = 4 << 20
_NOT_TEXT = {
    b"\x28\xb5\x2f\xfd": "compressed twice, the first time with Zstandard. Unpack it",
    b"PK\x03\x04": "a zip archive or an .xlsx workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an .xls workbook. Save it as CSV",
    b"PAR1\x15": "a Parquet file. Read it with jl.read_parquet",
}
# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = {
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-8": codecs.BOM_UTF8,
}
_UNITS = {"utf-32-le": "<u4", "utf-32-be": ">u4", "utf-16-le": "<u2", "utf-16-be": ">u2"}
_LF, _CR, _SPACE = 10, 13, 32
HEAD_BYTES = 4096


def suffix_of(name: str) -> str:
    """The extension under any compression."""
    found = re.search(r"(\.\w+?)?(\.(gz|zstd?|bz2|xz))?$", name.lower())
    return (found and found[1]) or ""


def find_preferring(paths: Paths, options: Options, choices: Sequence[Sequence[str] | None], what: str) -> FileSet:
    """The files with the first choice of extensions that any file has. `None` stands for any extension."""
    paths = list(paths) if hasattr(paths, "__next__") else paths  # type: ignore[arg-type]
    suffixes, *others = choices
    try:
        return find_files(paths, options, keep=lambda name: suffixes is None or suffix_of(name) in suffixes, what=what)
    except FileNotFoundError:
        if not others:
            raise
    return find_preferring(paths, options, others, what)


def sniff(data: Unpacked, number: int, declared: str | None) -> tuple[Encoding, str]:
    """A file's encoding, and the start of its text."""
    head = data.read(number, 0, HEAD_BYTES)
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise LoaderError(f"{data.files.path(number)} is not text: it is {what}")
    encoding = encoding_of(head, declared)
    return encoding, head[encoding.mark_bytes :].decode(encoding.name, "replace")


class Lines:
    def __init__(self, data: Unpacked, encoding: str | None, skip_blank: bool) -> None:
        self._data = data
        scan = functools.partial(_scan, data, encoding, skip_blank)
        self._index = shard_index(f"lines {encoding} {skip_blank}", 1, data.files, scan)
        self._encodings = list(self._index["encoding"])
        self._skips = skip_blank
        self._first_offset = np.array(self._index.bounds("offsets"))
        # Each file has one more offset than lines.
        every_line = self._first_offset - np.arange(len(self._first_offset))
        self.bounds: Indices = np.array(self._index.bounds("kept")) if skip_blank else every_line

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def key(self, index: int) -> str:
        numbers, lines = self._places(np.array([index]))
        return f"{self._data.files.path(int(numbers[0]))}, line {lines[0] + 1}"

    def read(self, indices: Indices, pages: Pages | None = None) -> list[str]:
        """These lines, without their line ends."""
        numbers, starts, stops = self._extents(indices)
        refuse_oversized(stops - starts, "The line's size in bytes")
        fetch = self._data.read_ranges
        stored = pages.read(indices, self._extents, fetch) if pages else fetch(numbers, starts, stops)
        texts = []
        for number, data in zip(numbers.tolist(), stored, strict=True):
            try:
                texts.append(str(data, self._encodings[number]).rstrip("\r\n"))
            except UnicodeDecodeError as error:
                raise BadRecord(Encoding(self._encodings[number], 0).complaint(error)) from None
        return texts

    def _extents(self, indices: Indices) -> tuple[Indices, Indices, Indices]:
        numbers, lines = self._places(indices)
        at = self._first_offset[numbers] + lines
        return numbers, self._index["offsets"][at], self._index["offsets"][at + 1]

    def _places(self, indices: Indices) -> tuple[Indices, Indices]:
        numbers = locate(self.bounds, indices)
        return numbers, self._index["kept"][indices] if self._skips else indices - self.bounds[numbers]


def _scan(data: Unpacked, declared: str | None, skip_blank: bool, files: FileSet, number: int) -> Found:
    encoding, _ = sniff(data, number, declared)
    starts = range(encoding.mark_bytes, data.size(number), _CHUNK_BYTES)
    offsets, filled = scan_lines((data.read(number, start, start + _CHUNK_BYTES) for start in starts), encoding)
    kept = np.flatnonzero(filled) if skip_blank else np.zeros(0, np.int64)
    return {"encoding": Strings.of([encoding.name]), "offsets": offsets, "kept": kept}


class Encoding(NamedTuple):
    name: str
    mark_bytes: int

    def complaint(self, error: UnicodeDecodeError) -> str:
        return (
            f"the byte 0x{error.object[error.start]:02x} is not {self.name} text. "
            "Save the file as UTF-8, or name its encoding, such as encoding='cp1252'"
        )


def checked_encoding(name: str | None) -> str | None:
    if name is None:
        return None
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"encoding={name!r} is not a text encoding. Try 'utf-8', 'utf-16' or 'cp1252'") from None
    return codecs.lookup(name).name


def encoding_of(head: bytes, declared: str | None) -> Encoding:
    """A byte order mark decides; then the user; then the zero bytes that betray UTF-16 without a mark."""
    for name, mark in _MARKS.items():
        if head.startswith(mark):
            return Encoding(name, len(mark))
    if declared is not None:
        plain = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
        return Encoding(plain.get(declared, declared), 0)
    for name, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if 2 * high.count(0) > len(high) and 10 * low.count(0) < len(low):
            return Encoding(name, 0)
    return Encoding("utf-8", 0)


def scan_lines(chunks: Iterable[bytes], encoding: Encoding) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """The offset of each line and then of the end, and whether each line has more than white space.

    `chunks` follow the byte order mark. A lone CR ends lines only where the first chunk has no LF, since a stray
    one would otherwise shift a parallel corpus against its other half.
    """
    unit = np.dtype(_UNITS.get(encoding.name, "u1"))
    bounds, filled = [np.array([encoding.mark_bytes])], []
    at, rest, ending, open_line, open_filled = encoding.mark_bytes, b"", None, False, False
    for chunk in chunks:
        data = rest + chunk
        units = np.frombuffer(data, unit, len(data) // unit.itemsize)
        rest = data[units.nbytes :]
        if not len(units):
            continue
        if ending is None:
            ending = _CR if _LF not in units and _CR in units[:-1] else _LF
        stops = np.flatnonzero(units == ending) + 1
        # One more unit makes the last, unfinished line a piece of its own even when it is empty.
        pieces = np.logical_or.reduceat(np.append(units > _SPACE, False), np.append(0, stops))
        pieces[0] |= open_filled
        bounds.append(at + stops * unit.itemsize)
        filled.append(pieces[:-1])
        open_line, open_filled = bool(units[-1] != ending), bool(pieces[-1])
        at += units.nbytes
    if open_line or rest:
        bounds.append(np.array([at + len(rest)]))
        filled.append(np.array([open_filled or bool(rest)]))
    return np.concatenate(bounds, dtype=np.int64), np.concatenate([np.zeros(0, np.bool_), *filled])
