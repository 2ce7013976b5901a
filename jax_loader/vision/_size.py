"""An image's size, without decoding it."""

from typing import Any

import numpy as np

from jax_loader._base.columns import kind_of
from jax_loader._images.arrays import is_pixels
from jax_loader._images.orientation import orientation


def size(data: Any) -> tuple[int, int]:
    """Returns the `(height, width)` of an image once its EXIF tag has turned it upright. It reads only the header.

    Args:
        data: An encoded file's bytes. An array of pixels or a Pillow image gives its own size.

    Example:
        >>> jl.vision.size(jl.read_images("data/train")[0]["image"])
        (48, 64)
    """
    if is_pixels(data):
        return (data.height, data.width) if hasattr(data, "getbands") else (data.shape[0], data.shape[1])
    if isinstance(data, np.ndarray) and data.dtype == np.uint8:
        data = data.tobytes()
    if kind_of(data) != "bytes":
        raise TypeError(f"jl.vision.size takes an image file's bytes or an array of pixels, not {data!r:.80}")
    tag, height, width = orientation(data)
    return (width, height) if tag > 4 else (height, width)
