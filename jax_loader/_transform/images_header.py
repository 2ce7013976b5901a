"""An image's format and declared size, from its first bytes and whatever its name."""

from __future__ import annotations

import io
import re
import struct
from typing import Any

from jax_loader._transform import images_jpeg, images_pillow
from jax_loader._transform.junk import not_a

# Each group has Pillow's name for the format.
_SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<WEBP>RIFF....WEBP)|(?P<GIF>GIF8[79]a)|(?P<BMP>BM)"
    rb"|(?P<TIFF>II[*+]\0|MM\0[*+])|(?P<PPM>P[1-6]\s)|(?P<JPEG2000>\0\0\0\x0cjP  |\xff\x4f\xff\x51)"
    rb"|(?P<AVIF>....ftyp(?:....){0,8}?avi[fs])|(?P<HEIF>....ftyp(?:hei[cxms]|hev[cx]|m[is]f1))",
    re.DOTALL,
)


def format_of(data: Any) -> str:
    if not (found := _SIGNATURES.match(data)):
        raise not_a(data, "a JPEG, PNG, WebP, GIF, AVIF, BMP, TIFF, PNM or JPEG 2000 image")
    return str(found.lastgroup)


def declared_size(data: Any, name: str) -> tuple[int, int]:
    """The width and the height."""
    if name == "JPEG":
        return images_jpeg.header(data)[:2]
    with images_pillow.blaming_the_file(name):
        # Pillow is slower, refuses some files that DALI decodes, and allocates a WebP's canvas to open it.
        return _READERS[name](data) if name in _READERS else images_pillow.opened(data, name).size


def _png(data: Any) -> tuple[int, int]:
    return struct.unpack_from(">II", data, 32 if data[12:16] == b"CgBI" else 16)  # Apple puts a chunk of its own first.


def _bmp(data: Any) -> tuple[int, int]:
    width, height = struct.unpack_from("<HH" if data[14] == 12 else "<ii", data, 18)
    return abs(width), abs(height)


def _webp(data: Any) -> tuple[int, int]:
    if data[12:16] == b"VP8X":
        return 1 + int.from_bytes(data[24:27], "little"), 1 + int.from_bytes(data[27:30], "little")
    if data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    width, height = struct.unpack_from("<HH", data, 26)
    return width & 0x3FFF, height & 0x3FFF


def _tiff(data: Any) -> tuple[int, int]:
    from PIL import TiffImagePlugin

    tags, file = TiffImagePlugin.ImageFileDirectory_v2(bytes(data[: 16 if 43 in data[2:4] else 8])), io.BytesIO(data)
    file.seek(tags.next)
    tags.load(file)
    return int(tags[TiffImagePlugin.IMAGEWIDTH]), int(tags[TiffImagePlugin.IMAGELENGTH])


_READERS = {"PNG": _png, "BMP": _bmp, "WEBP": _webp, "TIFF": _tiff}
