"""Works out a text file's encoding, and refuses files that are not text."""

import codecs
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.errors import LFS_POINTER, LoaderError
from jax_loader._storage.unpack import Unpacked

HEAD_BYTES = 4096
_NOT_TEXT = {
    b"\x28\xb5\x2f\xfd": "compressed twice, the first time with Zstandard. Unpack it",
    b"PK\x03\x04": "a zip archive or an .xlsx workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an .xls workbook. Save it as CSV",
    b"PAR1\x15": "a Parquet file. Read it with jl.read_parquet",
    LFS_POINTER: "a Git LFS pointer. Run `git lfs pull`",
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


def sniff(data: Unpacked, number: int, declared: str | None) -> tuple[Encoding, str]:
    """A file's encoding, and the start of its text."""
    head = data.head(number, HEAD_BYTES)
    encoding = text_encoding(head, declared, data.files.path(number))
    return encoding, head[encoding.mark_bytes :].decode(encoding.name, "replace")


def text_encoding(head: bytes, declared: str | None, path: str) -> Encoding:
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise LoaderError(f"{path} is not text: it is {what}")
    return encoding_of(head, declared)
