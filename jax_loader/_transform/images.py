"""What happens to encoded images on their way to DALI's decoder."""

from __future__ import annotations

import contextlib
from typing import Any

from jax_loader._base.errors import BadRecord
from jax_loader._base.limits import beyond, limits
from jax_loader._transform import images_jpeg, images_pillow
from jax_loader._transform.images_header import declared_size, format_of

_NOT_IN_DALI = ("GIF", "AVIF", "HEIF")


def repaired(encoded: Any) -> bytes | None:
    """Another encoding of an image that DALI failed on, or `None` if there is nothing to try."""
    name = checked_format(encoded)
    with contextlib.suppress(BadRecord):
        return images_pillow.as_bitmap(encoded, name)
    return None


def checked_format(data: Any) -> str:
    """Pillow's name for the format of an image that is within the limit."""
    name = format_of(data)
    check_size(*declared_size(data, name))
    return name


def check_size(width: int, height: int) -> None:
    if width * height > limits.image_pixels:
        raise BadRecord(
            beyond("image_pixels", f"the number of pixels in this {width} x {height} image", width * height)
        )
    if width <= 0 or height <= 0:
        raise BadRecord("the image's header is damaged: it gives no size. Copy or download it again")


def _is_webp_with_exif(data: Any) -> bool:
    """DALI would leave it on its side."""
    return data[8:16] == b"WEBPVP8X" and any(flags & 0x08 for flags in data[20:21])


def for_decoder(data: Any) -> Any:
    """The file, or another encoding of it where DALI would fail or misread it."""
    name = checked_format(data)
    if name in _NOT_IN_DALI or _is_webp_with_exif(data):
        return images_pillow.as_bitmap(data, name)
    return images_jpeg.with_end_marker(data) if name == "JPEG" else data
