"""Finds and resets the EXIF orientation of a JPEG, PNG, WebP or TIFF file, leaving all else in it as it is."""

import contextlib
import struct
import zlib
from typing import NamedTuple

from jax_loader._storage.store import Data

_ORIENTATION, _SHORT, _LONG = 0x0112, 3, 4
_PREFIX = b"Exif\0\0"


class Orientation(NamedTuple):
    """A tag that turns or mirrors the photo."""

    value: int
    offset: int  # Of the value's lowest byte.
    png_chunk: int | None = None  # The offset of the chunk that holds it, whose checksum covers it.

    @property
    def swaps_axes(self) -> bool:
        return self.value > 4


def orientation_of(data: Data) -> Orientation | None:
    """`None` if the photo is stored upright. A damaged file is left for the decoder to report."""
    with contextlib.suppress(struct.error):
        if data[:2] == b"\xff\xd8":
            return _in_jpeg(data)
        if data[:4] == b"\x89PNG":
            return _in_png(data)
        if data[:4] == b"RIFF":
            return _in_webp(data)
        return _in_tiff(data, 0)
    return None


def without_orientation(data: Data, tag: Orientation) -> bytes:
    """The file with its tag set to 1, so that every decoder gives the pixels as they are stored."""
    changed = bytearray(data)
    changed[tag.offset] = 1
    if tag.png_chunk is not None:
        end = tag.png_chunk + 8 + struct.unpack_from(">I", changed, tag.png_chunk)[0]
        changed[end : end + 4] = zlib.crc32(changed[tag.png_chunk + 4 : end]).to_bytes(4)
    return bytes(changed)


def _in_jpeg(data: Data) -> Orientation | None:
    at = 2
    while True:
        lead, marker, length = struct.unpack_from(">BBH", data, at)
        if lead != 0xFF or marker == 0xDA:
            return None
        if marker == 0xE1 and data[at + 4 : at + 10] == _PREFIX:
            return _in_tiff(data, at + 4)
        at += 1 if marker == 0xFF else 2 + length


def _in_png(data: Data) -> Orientation | None:
    at = 8
    while True:
        length, name = struct.unpack_from(">I4s", data, at)
        if name == b"eXIf":
            return (tag := _in_tiff(data, at + 8)) and tag._replace(png_chunk=at)
        at += 12 + length


def _in_webp(data: Data) -> Orientation | None:
    at = 12
    while True:
        name, length = struct.unpack_from("<4sI", data, at)
        if name == b"EXIF":
            return _in_tiff(data, at + 8)
        at += 8 + length + length % 2


def _in_tiff(data: Data, start: int) -> Orientation | None:
    start += len(_PREFIX) * (data[start : start + len(_PREFIX)] == _PREFIX)
    if not (order := {b"II*\0": "<", b"MM\0*": ">"}.get(bytes(data[start : start + 4]))):
        return None
    table = start + struct.unpack_from(f"{order}I", data, start + 4)[0]
    for entry in range(table + 2, table + 2 + 12 * struct.unpack_from(f"{order}H", data, table)[0], 12):
        tag, kind = struct.unpack_from(f"{order}HH", data, entry)
        if tag == _ORIENTATION and kind in (_SHORT, _LONG):
            layout = struct.Struct(order + ("H" if kind == _SHORT else "I"))
            (value,) = layout.unpack_from(data, entry + 8)
            return Orientation(value, entry + 8 + (layout.size - 1) * (order == ">")) if 2 <= value <= 8 else None
    return None
