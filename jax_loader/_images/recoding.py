"""Images in another encoding or size: for DALI, where it cannot read the original, and for a cache."""

import contextlib
import io
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.checks import whole_number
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


class Sides(NamedTuple):
    """How far a cache shrinks images: by the shorter side, by the longer, or not at all."""

    min_side: int | None = None
    max_side: int | None = None

    @classmethod
    def checked(cls, min_side: int | None, max_side: int | None) -> "Sides":
        if min_side is not None and max_side is not None:
            raise TypeError("cache takes min_side or max_side, not both. For training on crops, use min_side")
        given = {"min_side": min_side, "max_side": max_side}
        return cls(*(None if side is None else whole_number(name, side, 1) for name, side in given.items()))

    def scale(self, size: tuple[int, int]) -> float:
        return min(1, self.min_side / min(size) if self.min_side else self.max_side / max(size) if self.max_side else 1)


def shrunk(data: Any, sides: Sides) -> Any:
    """The same bytes if they are small enough. Lossless formats stay lossless."""
    name = checked_format(data)
    if sides.scale(declared_size(data, name)) == 1:
        return data
    file = io.BytesIO()
    _picture(data, name, sides).save(file, "JPEG" if name in _LOSSY else "PNG", quality=_QUALITY)
    return file.getvalue()


def decoded(data: Any, sides: Sides) -> NDArray[np.uint8]:
    return np.asarray(_picture(data, checked_format(data), sides))


def decoded_whole(data: Any, upright: bool) -> NDArray[np.uint8]:
    name = checked_format(data)
    whole = with_end_marker(data) if name == "JPEG" else data
    with pillow.as_bad_record(name):
        return np.asarray(pillow.as_rgb(pillow.upright(whole, name) if upright else pillow.as_stored(whole, name)))


def _picture(data: Any, name: str, sides: Sides) -> Any:
    whole = with_end_marker(data) if name == "JPEG" else data
    longer = max(size := declared_size(data, name))
    # A JPEG is decoded reduced, to no less than twice what is kept.
    picture = pillow.as_rgb(pillow.upright(whole, name, at_least=round(2 * longer * sides.scale(size))))
    if (scale := sides.scale(picture.size)) < 1:
        width, height = (max(1, round(side * scale)) for side in picture.size)
        picture = picture.resize((width, height), Image.Resampling.BICUBIC)
    return picture
