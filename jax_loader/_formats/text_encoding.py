"""Which encoding a text file is in, and where its lines start."""

from __future__ import annotations

import codecs
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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
