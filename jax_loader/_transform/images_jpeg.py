"""A JPEG's size and completeness, without decoding it.

DALI decodes only as far as the crop reaches, so by itself it would take a truncated file on one epoch and not the next.
"""

from __future__ import annotations

import re
from typing import Any

from jax_loader._base.errors import BadRecord
from jax_loader._transform import images_pillow

_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SCAN = 0xDA
_END = b"\xff\xd9"
_FIND_END = re.compile(_END).search
# Markers that begin a segment. Decoders skip padding and stray bytes before one.
_FIND_SEGMENT = re.compile(rb"\xff[\x02-\xcf\xda-\xfe]").search
_TRUNCATED = "the JPEG is truncated. Copy or download it again"


def is_whole(data: Any) -> bool:
    """A quick test that nearly every photo passes: it begins and ends as a JPEG does."""
    return bool(data[-2:] == _END and data[:2] == b"\xff\xd8")


def header(data: Any) -> tuple[int, int, int, int]:
    """The width, the height, where the first scan starts, and the bits in a sample."""
    at, width, height, bits = 2, 0, 0, 0
    try:
        while True:
            marker = data[at + 1]
            if data[at] != 0xFF or marker < 2 or marker == 0xFF or 0xD0 <= marker < _SCAN:
                found = _FIND_SEGMENT(data, at + 1)
                at = found.start() if found else len(data)
                continue
            if marker == _SCAN:
                return width, height, at, bits
            if marker in _FRAMES:
                bits |= data[at + 4]
                height = max(height, data[at + 5] << 8 | data[at + 6])
                width = max(width, data[at + 7] << 8 | data[at + 8])
            at += 2 + (data[at + 2] << 8 | data[at + 3])
    except IndexError:
        raise BadRecord(_TRUNCATED) from None


def with_end_marker(data: Any) -> Any:
    """The file, given its end marker if that is all it lacks. Phones and editors leave other data after the marker."""
    if _FIND_END(data, header(data)[2]):
        return data
    # A decoder ignores what follows a whole picture, and paints it into one that was cut short.
    first, second = (images_pillow.as_bitmap(bytes(data) + _filler(byte) + _END, "JPEG") for byte in (b"\x00", b"\xaa"))
    if first != second:
        raise BadRecord(_TRUNCATED)
    return bytes(data) + _END


def _filler(byte: bytes) -> bytes:
    # With each restart marker, in case the file stops just where one is due.
    return b"".join(byte * 64 + bytes((0xFF, restart)) for restart in range(0xD0, 0xD8)) + byte * 64
