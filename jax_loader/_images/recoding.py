"""Images in another encoding or size: for DALI, where it cannot read the original, and for a cache."""

import contextlib
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.errors import BadRecord
from jax_loader._images import pillow
from jax_loader._images.header import checked_format, declared_size, format_of, with_end_marker
from jax_loader._images.pillow import Image

_NOT_IN_DALI = ("GIF", "AVIF", "HEIF")
_LOSSY = ("JPEG", "WEBP", "AVIF", "HEIF")
_QUALITY = 90


def repaired(encoded: Any) -> bytes | None:
    """Another encoding of an image that DALI failed on, or `None` if there is nothing to try."""
    name = checked_format(encoded)
    with contextlib.suppress(BadRecord):
        return pillow.as_bitmap(encoded, name)
    return None


def _is_webp_with_exif(data: Any) -> bool:
    """DALI would leave it on its side."""
    return data[8:16] == b"WEBPVP8X" and any(flags & 0x08 for flags in data[20:21])


def for_decoder(data: Any) -> Any:
    """The file, or another encoding of it where DALI would fail or misread it."""
    name = format_of(data)
    if name in _NOT_IN_DALI or _is_webp_with_exif(data):
        return pillow.as_bitmap(data, checked_format(data))
    return with_end_marker(data) if name == "JPEG" else data


def shrunk(data: Any, max_side: int) -> Any:
    """The same bytes if they are small enough. Lossless formats stay lossless."""
    name = checked_format(data)
    if max(declared_size(data, name)) <= max_side:
        return data
    file = io.BytesIO()
    _picture(data, name, max_side).save(file, "JPEG" if name in _LOSSY else "PNG", quality=_QUALITY)
    return file.getvalue()


def decoded(data: Any, max_side: int | None) -> NDArray[np.uint8]:
    return np.asarray(_picture(data, checked_format(data), max_side))


def _picture(data: Any, name: str, max_side: int | None) -> Any:
    whole = with_end_marker(data) if name == "JPEG" else data
    picture = pillow.as_rgb(pillow.upright(whole, name, at_least=max_side and 2 * max_side))
    if max_side and (scale := max_side / max(picture.size)) < 1:
        width, height = (max(1, round(side * scale)) for side in picture.size)
        picture = picture.resize((width, height), Image.Resampling.BICUBIC)
    return picture
