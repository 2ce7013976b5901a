"""An image's format and declared size, from its first bytes and whatever its name."""

import re
import struct
from typing import Any, NamedTuple

from jax_loader._base.errors import BadRecord, not_a
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._images import pillow

# Each group has Pillow's name for the format.
_SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<WEBP>RIFF....WEBP)|(?P<GIF>GIF8[79]a)|(?P<BMP>BM)"
    rb"|(?P<TIFF>II[*+]\0|MM\0[*+])|(?P<PPM>P[1-6]\s)|(?P<JPEG2000>\0\0\0\x0cjP  |\xff\x4f\xff\x51)"
    rb"|(?P<AVIF>....ftyp(?:....){0,8}?avi[fs])|(?P<HEIF>....ftyp(?:hei[cxms]|hev[cx]|m[is]f1))",
    re.DOTALL,
)
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SCAN = 0xDA
_END = b"\xff\xd9"
_FIND_END = re.compile(_END).search
# Markers that begin a segment. Decoders skip padding and stray bytes before one.
_FIND_SEGMENT = re.compile(rb"\xff[\x02-\xcf\xda-\xfe]").search
_TRUNCATED = "the JPEG is truncated. Copy or download it again"


def format_of(data: Any) -> str:
    if not (found := _SIGNATURES.match(data)):
        raise not_a(data, "a JPEG, PNG, WebP, GIF, AVIF, BMP, TIFF, PNM or JPEG 2000 image")
    return str(found.lastgroup)


def declared_size(data: Any, name: str) -> tuple[int, int]:
    """The width and the height."""
    if name == "JPEG":
        return jpeg_header(data)[:2]
    with pillow.as_bad_record(name):
        # Pillow allocates a WebP's canvas to open it.
        return _webp(data) if name == "WEBP" else pillow.opened(data, name).size


def _webp(data: Any) -> tuple[int, int]:
    if data[12:16] == b"VP8X":
        return 1 + int.from_bytes(data[24:27], "little"), 1 + int.from_bytes(data[27:30], "little")
    if data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    width, height = struct.unpack_from("<HH", data, 26)
    return width & 0x3FFF, height & 0x3FFF


def checked_format(data: Any) -> str:
    """Pillow's name for the format of an image that is within the limit."""
    name = format_of(data)
    check_size(*declared_size(data, name))
    return name


def check_size(width: int, height: int) -> None:
    if width * height > limits.image_pixels:
        raise BadRecord(
            beyond_limit("image_pixels", f"the number of pixels in this {width} x {height} image", width * height)
        )
    if width <= 0 or height <= 0:
        raise BadRecord("the image's header is damaged: it gives no size. Copy or download it again")


def is_whole_jpeg(data: Any) -> bool:
    """A quick test that nearly every photo passes: it begins and ends as a JPEG does."""
    return bool(data[-2:] == _END and data[:2] == b"\xff\xd8")


class JpegHeader(NamedTuple):
    width: int
    height: int
    scan: int  # Where the first one starts.
    bits: int  # In a sample.


def jpeg_header(data: Any) -> JpegHeader:
    at, width, height, bits = 2, 0, 0, 0
    try:
        while True:
            marker = data[at + 1]
            if data[at] != 0xFF or marker < 2 or marker == 0xFF or 0xD0 <= marker < _SCAN:
                found = _FIND_SEGMENT(data, at + 1)
                at = found.start() if found else len(data)
                continue
            if marker == _SCAN:
                return JpegHeader(width, height, at, bits)
            if marker in _FRAMES:
                bits |= data[at + 4]
                height = max(height, data[at + 5] << 8 | data[at + 6])
                width = max(width, data[at + 7] << 8 | data[at + 8])
            at += 2 + (data[at + 2] << 8 | data[at + 3])
    except IndexError:
        raise BadRecord(_TRUNCATED) from None


def with_end_marker(data: Any) -> Any:
    """The file, given its end marker if that is all it lacks. Phones and editors leave other data after the marker.

    DALI decodes only as far as a crop reaches, so it would take a truncated file in one epoch and not in the next.
    """
    if _FIND_END(data, jpeg_header(data).scan):
        return data
    # A decoder ignores what follows a whole picture, and paints it into one that was cut short.
    first, second = (pillow.as_bitmap(bytes(data) + _filler(byte) + _END, "JPEG") for byte in (b"\x00", b"\xaa"))
    if first != second:
        raise BadRecord(_TRUNCATED)
    return bytes(data) + _END


def _filler(byte: bytes) -> bytes:
    # With each restart marker, in case the file stops just where one is due.
    return b"".join(byte * 64 + bytes((0xFF, restart)) for restart in range(0xD0, 0xD8)) + byte * 64
