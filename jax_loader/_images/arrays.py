"""Images that come as arrays of pixels, or as Pillow's images, and not as files."""

from typing import Any

import numpy as np

from jax_loader._base.conversion import numbers
from jax_loader._base.errors import BadRecord, FieldError
from jax_loader._images.pillow import as_rgb


def is_pixels(value: Any) -> bool:
    """An array with one axis is a file's bytes, as DALI's own readers give them."""
    return hasattr(value, "getbands") or getattr(value, "ndim", 0) > 1


def rgb_pixels(name: str, image: Any) -> np.ndarray:
    # A Pillow image, as Hugging Face and torchvision datasets give, may hold palette indices or CMYK.
    return three_channels(name, numbers(name, as_rgb(image) if hasattr(image, "getbands") else image), 0)


def three_channels(name: str, pixels: np.ndarray, leading: int) -> np.ndarray:
    """Repeats grey and drops alpha. The first `leading` axes are not the image's."""
    shape = pixels.shape[leading:]
    if pixels.dtype != np.uint8 or len(shape) not in (2, 3) or shape[2:] not in ((), (1,), (2,), (3,), (4,)):
        raise FieldError(
            f"The field {name!r} holds {pixels.dtype} arrays of shape {shape}. An image must be encoded bytes, or "
            "uint8 of shape (height, width) or (height, width, 1 to 4 channels). Convert it with .map"
        )
    if 0 in shape:
        raise BadRecord(f"its {name!r} has the shape {shape}, so it has no pixels")
    pixels = pixels if shape[2:] else pixels[..., None]
    return pixels[..., :3] if pixels.shape[-1] >= 3 else np.concatenate([pixels[..., :1]] * 3, axis=-1)


def as_ppm(name: str, image: Any) -> bytes:
    """A file that is only a header and the pixels."""
    pixels = rgb_pixels(name, image)
    return b"P6\n%d %d\n255\n" % pixels.shape[1::-1] + pixels.tobytes()
