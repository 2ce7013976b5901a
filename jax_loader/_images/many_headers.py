"""The headers of a whole batch of JPEGs at once, with no Python for each."""

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._native.library import library

HEADER = np.dtype(
    [
        ("sides", "i8", 2),  # The height and the width, as stored.
        ("orientation", "i8"),  # EXIF's number.
        ("ended", "i8"),  # Whether the last bytes are the end marker.
    ]
)


def plain_jpeg_headers(spans: Indices) -> np.ndarray:
    """For files at these addresses and sizes. The header of any that is not a plain JPEG is all zeros.

    A plain one has an unbroken chain of common segments, with one frame of 8-bit grey or colour before its first scan.
    Its EXIF, if any, can be read as far as the orientation. DALI's parser takes every such file.
    """
    spans, headers = np.ascontiguousarray(spans), np.empty(len(spans), HEADER)
    library().read_jpeg_headers(spans.ctypes.data, len(spans), headers.ctypes.data)
    return headers
