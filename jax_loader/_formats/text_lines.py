"""Random access to the lines of text files, through a stored index."""

from __future__ import annotations

import codecs
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Indices
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._base.limits import limits
from jax_loader._storage.array_file import concatenated, flatten, values_of
from jax_loader._storage.arrays import Strings, bounds_of, locate
from jax_loader._storage.blocks import Pages
from jax_loader._storage.files import FileSet, refuse_oversized
from jax_loader._storage.index import Found, shard_index
from jax_loader._storage.listing import Options, Paths, find_files
from jax_loader._storage.scanning import Spans
from jax_loader._storage.unpack import Unpacked

_CHUNK_BYTES = 4 << 20
_OVERHANG = 16 << 10  # Read past a chunk, since its last line mostly ends within this.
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
    encoding = text_encoding(head, declared, data.files.path(number))
    return encoding, head[encoding.mark_bytes :].decode(encoding.name, "replace")


def text_encoding(head: bytes, declared: str | None, path: str) -> Encoding:
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise LoaderError(f"{path} is not text: it is {what}")
    return encoding_of(head, declared)


class Survey(NamedTuple):
    """What else to learn from the records while they are being found, so that a file is read once."""

    kind: str  # Of the index.
    examine: Callable[[Iterator[str]], Found]  # Given the texts of some records. One that cannot be read is empty.
    by_record: tuple[str, ...]


class Excerpt:
    """Reads one file, and keeps a range of it."""

    def __init__(self, data: Unpacked, number: int) -> None:
        self._read, self.size = functools.partial(data.read, number), data.size(number)
        self._start, self._held = 0, b""

    def keep(self, start: int, stop: int) -> None:
        if not self.has(start, stop):
            self._start, self._held = start, self._read(start, stop)

    def has(self, start: int, stop: int) -> bool:
        return self._start <= start and min(stop, self.size) <= self._start + len(self._held)

    def read(self, start: int, stop: int) -> bytes:
        if not self.has(start, stop):
            return self._read(start, stop)
        return self._held[start - self._start : stop - self._start]

    def texts(self, starts: Indices, stops: Indices, encoding: Encoding) -> Iterator[str]:
        """Of records that follow one another."""
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            text = ""
            if stop - start <= limits.record_bytes:
                if not self.has(start, stop) and start != starts[-1]:
                    self.keep(start, max(stop, start + _CHUNK_BYTES))
                try:  # noqa: SIM105  # `suppress` is slow enough to show.
                    text = str(self.read(start, stop), encoding.name)
                except UnicodeDecodeError:
                    pass
            yield text


class Lines:
    def __init__(self, data: Unpacked, encoding: str | None, skip_blank: bool, survey: Survey | None = None) -> None:
        self._data = data
        plain = f"lines {encoding} {skip_blank}", 1, data.files
        self.index = shard_index(
            *((survey.kind, 2, data.files) if survey else plain),
            functools.partial(_scan, data, encoding, skip_blank, survey),
            by_record=("offsets", "kept", *(survey.by_record if survey else ())),
            spans=Spans(data.is_plain, _joined),
            released=[plain, (survey.kind, 1, data.files)] if survey else [],
        )
        self._encodings = list(self.index["encoding"])
        self._skips = skip_blank
        self._first_offset = np.array(self.index.bounds("offsets"))
        # Each file has one more offset than lines.
        every_line = self._first_offset - np.arange(len(self._first_offset))
        self.bounds: Indices = np.array(self.index.bounds("kept")) if skip_blank else every_line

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
        return numbers, self.index["offsets"][at], self.index["offsets"][at + 1]

    def _places(self, indices: Indices) -> tuple[Indices, Indices]:
        numbers = locate(self.bounds, indices)
        self.index.fetch(numbers)
        return numbers, self.index["kept"][indices] if self._skips else indices - self.bounds[numbers]


def _scan(
    data: Unpacked,
    declared: str | None,
    skip_blank: bool,
    survey: Survey | None,
    files: FileSet,
    number: int,
    start: int = 0,
    stop: int | None = None,
) -> Found:
    """The lines that begin from `start` up to `stop`."""
    file, parts = Excerpt(data, number), []
    file.keep(0, HEAD_BYTES if start else _CHUNK_BYTES + _OVERHANG)
    encoding = text_encoding(file.read(0, HEAD_BYTES), declared, files.path(number))
    ending, stop = _line_ending(file, encoding), file.size if stop is None else stop
    for at in range(start, stop or 1, _CHUNK_BYTES):
        offsets, filled = _lines_from(file, encoding, ending, at, min(at + _CHUNK_BYTES, stop))
        kept = np.flatnonzero(filled) if skip_blank else np.zeros(0, np.int64)
        more = survey.examine(file.texts(offsets[kept], offsets[kept + 1], encoding)) if survey else {}
        parts.append({"encoding": Strings.of([encoding.name]), "offsets": offsets, "kept": kept, **more})
    return parts[0] if len(parts) == 1 else _joined(parts)


def _line_ending(file: Excerpt, encoding: Encoding) -> int:
    """A lone CR ends lines only where the first megabytes have no LF.

    A stray one would otherwise shift a parallel corpus against its other half.
    """
    for count in HEAD_BYTES - encoding.mark_bytes, _CHUNK_BYTES:
        if _LF in (units := encoding.units(file.read(encoding.mark_bytes, encoding.mark_bytes + count))):
            return _LF
    return _CR if _CR in units[:-1] else _LF


def _lines_from(file: Excerpt, encoding: Encoding, ending: int, start: int, stop: int) -> tuple[Indices, Any]:
    """`scan_lines` of those that begin in this range. The last may end far beyond it."""
    # From one unit earlier, the first line is always the last of the range before.
    first = start - encoding.unit.itemsize if start else encoding.mark_bytes
    file.keep(first, stop + _OVERHANG)
    body = file.read(first, stop)
    if start and ending not in encoding.units(body[:-1]):
        return np.array([file.size]), np.zeros(0, np.bool_)

    def chunks() -> Iterator[bytes]:
        chunk, at, step = body, stop, _OVERHANG
        yield chunk
        while at < file.size and encoding.units(chunk)[-1] != ending:
            chunk = file.read(at, at + step)
            if len(ends := np.flatnonzero(encoding.units(chunk) == ending)):
                chunk = chunk[: (ends[0] + 1) * encoding.unit.itemsize]
            at, step = at + step, min(2 * step, _CHUNK_BYTES)
            yield chunk

    offsets, filled = scan_lines(chunks(), encoding._replace(mark_bytes=first), ending)
    return (offsets[1:], filled[1:]) if start else (offsets, filled)


def _joined(parts: Sequence[Found]) -> Found:
    """What was found in ranges of a file that follow one another, as one."""
    befores = bounds_of(len(part["offsets"]) - 1 for part in parts)
    shifted: list[Found] = [
        {**part, "offsets": part["offsets"][:-1], "kept": part["kept"] + before}
        for part, before in zip(parts, befores, strict=False)
    ]
    found = values_of(concatenated(flatten([*shifted, {"offsets": parts[-1]["offsets"][-1:]}])))
    # These describe the whole file, so they are mostly the same in every range.
    return found | {name: Strings.of(dict.fromkeys(found[name])) for name in ("encoding", "survey") if name in found}


class Encoding(NamedTuple):
    name: str
    mark_bytes: int

    @property
    def unit(self) -> np.dtype[Any]:
        return np.dtype(_UNITS.get(self.name, "u1"))

    def units(self, data: bytes) -> np.ndarray:
        return np.frombuffer(data, self.unit, len(data) // self.unit.itemsize)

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


def scan_lines(chunks: Iterable[bytes], encoding: Encoding, ending: int = _LF) -> tuple[Indices, NDArray[np.bool_]]:
    """The offset of each line and then of the end, and whether each line has more than white space.

    `chunks` follow the byte order mark.
    """
    bounds, filled = [np.array([encoding.mark_bytes])], []
    at, rest, open_line, open_filled = encoding.mark_bytes, b"", False, False
    for chunk in chunks:
        data = rest + chunk
        units = encoding.units(data)
        rest = data[units.nbytes :]
        if not len(units):
            continue
        stops = np.flatnonzero(units == ending) + 1
        # One more unit makes the last, unfinished line a piece of its own even when it is empty.
        pieces = np.logical_or.reduceat(np.append(units > _SPACE, False), np.append(0, stops))
        pieces[0] |= open_filled
        bounds.append(at + stops * units.itemsize)
        filled.append(pieces[:-1])
        open_line, open_filled = bool(units[-1] != ending), bool(pieces[-1])
        at += units.nbytes
    if open_line or rest:
        bounds.append(np.array([at + len(rest)]))
        filled.append(np.array([open_filled or bool(rest)]))
    return np.concatenate(bounds, dtype=np.int64), np.concatenate([np.zeros(0, np.bool_), *filled])
