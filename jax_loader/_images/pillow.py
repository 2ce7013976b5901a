"""Pillow, for the images that DALI cannot decode."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_loader._base.checks import LazyModule
from jax_loader._base.errors import BadRecord

Image, ImageDraw, ImageOps = map(LazyModule, ("PIL.Image", "PIL.ImageDraw", "PIL.ImageOps"))


@contextlib.contextmanager
def as_bad_record(name: str) -> Iterator[None]:
    try:
        yield
    except (BadRecord, ImportError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise nearly every type.
        raise BadRecord(f"the {name} image is damaged or truncated ({error}). Copy or download it again") from error


def opened(data: Any, name: str) -> Any:
    """Reads the header. `Image.open` would apply Pillow's own, lower limit on pixels in place of ours."""
    Image.init()
    if name not in Image.OPEN:
        raise BadRecord(
            f"Pillow has no decoder for {name} images. Convert them to JPEG, "
            "or install pillow-heif and call pillow_heif.register_heif_opener()"
        )
    return Image.OPEN[name][0](io.BytesIO(data), "")


def as_stored(data: Any, name: str) -> Any:
    """The first frame, decoded."""
    with as_bad_record(name):
        (image := opened(data, name)).load()
        return image


def upright(data: Any, name: str, at_least: int | None = None) -> Any:
    """The first frame, decoded and turned as its EXIF says. A JPEG may shrink until its longer side is `at_least`."""
    with as_bad_record(name):
        image = opened(data, name)
        if at_least:
            image.draft(None, tuple(max(1, side * at_least // max(image.size)) for side in image.size))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return image


def as_rgb(image: Any) -> Any:
    if image.mode.startswith("I;16"):  # `convert` would clip these rather than scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")


def as_bitmap(data: Any, name: str) -> bytes:
    """The image in a format that costs DALI next to nothing."""
    file = io.BytesIO()
    with as_bad_record(name):
        as_rgb(upright(data, name)).save(file, "BMP")
    return file.getvalue()
