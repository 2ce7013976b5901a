"""Encoded images made smaller for a folder, or decoded for memory."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Record, kind_of
from jax_loader._base.errors import BadRecord, FieldError
from jax_loader._transform import images_jpeg, images_pillow
from jax_loader._transform.images import checked_format
from jax_loader._transform.images_header import declared_size, format_of

_LOSSY = ("JPEG", "WEBP", "AVIF", "HEIF")
_QUALITY = 90


def image_fields(samples: Iterable[Record | None]) -> list[str]:
    found = {}
    for record in filter(None, samples):
        for name, value in record.items():
            if kind_of(value) == "bytes":
                with contextlib.suppress(BadRecord):
                    found[name] = format_of(value)
    return list(found)


def chosen_fields(samples: Sequence[Record | None], named: str | Sequence[str] | None, *, needed: bool) -> list[str]:
    """With several images in a record, one may be a mask, which smoothing would spoil. So the user must choose."""
    found = image_fields(samples)
    if named is not None:
        names = [named] if isinstance(named, str) else list(named)
        if unknown := [name for name in names if name not in found]:
            raise FieldError(f"cache: {unknown[0]!r} is not a field of encoded images. Those are {found}")
        return names
    if len(found) > 1:
        raise FieldError(f"cache found images in the fields {found}. Name the photos, not masks, with images=")
    if needed and not found:
        raise FieldError("cache was given max_side, but no field holds encoded images. Leave it out")
    return found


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
    from PIL import Image

    whole = images_jpeg.with_end_marker(data) if name == "JPEG" else data
    picture = images_pillow.as_rgb(images_pillow.upright(whole, name, at_least=max_side and 2 * max_side))
    if max_side and (scale := max_side / max(picture.size)) < 1:
        width, height = (max(1, round(side * scale)) for side in picture.size)
        picture = picture.resize((width, height), Image.Resampling.BICUBIC)
    return picture
