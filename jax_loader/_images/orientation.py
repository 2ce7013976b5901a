"""EXIF orientations of images, from their headers."""

import contextlib
from typing import Any

import numpy as np

from jax_loader._base.columns import Column, Indices, kind_of
from jax_loader._base.errors import BadRecord
from jax_loader._images import pillow
from jax_loader._images.header import checked_format
from jax_loader._images.many_headers import plain_jpeg_headers
from jax_loader._native.library import is_built, spans_of

_ORIENTATION = 0x0112


def orientations(column: Column) -> Indices:
    """A row for each image: its tag, and its height and width as stored. It is zeros for arrays and damaged files."""
    files = [value if kind_of(value) == "bytes" else b"" for value in column]
    found = np.zeros((len(files), 3), np.int64)
    if is_built():
        headers = plain_jpeg_headers(spans_of(files))
        found[:, 0], found[:, 1:] = headers["orientation"], headers["sides"]
    for row, data in enumerate(files):
        if len(data) and not found[row, 1]:
            with contextlib.suppress(BadRecord):  # Its decoder says what is wrong.
                found[row] = orientation(data)
    return found


def orientation(data: Any) -> tuple[int, int, int]:
    """A file's tag, and its height and width as stored."""
    name = checked_format(data)
    with pillow.as_bad_record(name):
        image = pillow.opened(data, name)
        # To look for EXIF after a PNG's pixels, Pillow would decode them.
        tag = image.getexif().get(_ORIENTATION) if name != "PNG" or "exif" in image.info else 1
        tag = tag if tag in range(1, 9) else 1
        # Pillow gives a TIFF's size upright, and any other's as stored.
        width, height = image.size
        return (tag, width, height) if name == "TIFF" and tag > 4 else (tag, height, width)


def turned(pixels: np.ndarray, tag: int) -> np.ndarray:
    """Stored pixels as a viewer shows them."""
    pixels = pixels.swapaxes(0, 1) if tag > 4 else pixels
    return pixels[:: -1 if tag in (3, 4, 7, 8) else 1, :: -1 if tag in (2, 3, 6, 7) else 1]
