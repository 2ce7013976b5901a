"""Finds where the lines of a text file start, a chunk at a time."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Indices
from jax_loader._base.limits import limits
from jax_loader._formats.text_encoding import HEAD_BYTES, Encoding, text_encoding
from jax_loader._storage.array_file import concatenated, flatten, values_of
from jax_loader._storage.arrays import Strings, bounds_of
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found
from jax_loader._storage.unpack import Unpacked

_CHUNK_BYTES = 4 << 20
_OVERHANG = 16 << 10  # Read past a chunk, since its last line mostly ends within this.
_LF, _CR, _SPACE = 10, 13, 32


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


def scan_file(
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
    return parts[0] if len(parts) == 1 else joined_scans(parts)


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


def joined_scans(parts: Sequence[Found]) -> Found:
    """What was found in ranges of a file that follow one another, as one."""
    befores = bounds_of(len(part["offsets"]) - 1 for part in parts)
    shifted: list[Found] = [
        {**part, "offsets": part["offsets"][:-1], "kept": part["kept"] + before}
        for part, before in zip(parts, befores, strict=False)
    ]
    found = values_of(concatenated(flatten([*shifted, {"offsets": parts[-1]["offsets"][-1:]}])))
    # These describe the whole file, so they are mostly the same in every range.
    return found | {name: Strings.of(dict.fromkeys(found[name])) for name in ("encoding", "survey") if name in found}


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
