"""The headers of a whole batch of JPEGs at once, with no Python for each."""

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._native.library import library

HEADER = np.dtype(
    [
        ("sides", "i8", 2),  # The height and the width, as stored.
        ("channels", "i8"),
        ("orientation", "i8"),  # EXIF's number, or 0 if that is unreadable or given twice.
        ("ended", "i8"),  # Whether the last bytes are the end marker.
    ]
)


def plain_jpeg_headers(spans: Indices) -> np.ndarray:
    """For files at these addresses and sizes. The header of any that is not a plain JPEG is all zeros.

    A plain one has an unbroken chain of common segments, with one 8-bit frame before its first scan.
    """
    spans, headers = np.ascontiguousarray(spans), np.empty(len(spans), HEADER)
    library().read_jpeg_headers(spans.ctypes.data, len(spans), headers.ctypes.data)
    return headers
