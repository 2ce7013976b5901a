"""The headers of a whole batch of JPEGs at once, since Python for each photo would limit a process that feeds GPUs."""

import types

import numpy as np

from jax_loader._base.columns import Indices

_SKIP, _FRAME, _SCAN = 1, 2, 3
_ROLES = np.zeros(1 << 16, np.uint8)  # By marker.
_ROLES[[0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)]] = _SKIP
_ROLES[0xFFC0:0xFFC3], _ROLES[0xFFDA] = _FRAME, _SCAN
_START, _END = 0xFFD8, 0xFFD9
_SHORTEST_SEGMENT = 10  # Bytes that must follow a marker's place, so that a frame's header can be read there.
_FEWEST_AT_ONCE = 8  # Files with longer headers than the rest are quicker to read one by one.


def plain_jpeg_pixels(addresses: Indices, sizes: Indices) -> Indices:
    """The number of pixels of each file that is a plain JPEG, and 0 for any other. The caller keeps them alive.

    A plain one has both end markers, and an unbroken chain of common segments with one 8-bit frame before its scan.
    """
    pixels, rows = np.zeros(len(sizes), np.int64), np.flatnonzero(sizes > _SHORTEST_SEGMENT)
    if len(rows) < _FEWEST_AT_ONCE:
        return pixels
    base, at = int(addresses[rows].min()), addresses[rows] - addresses[rows].min()
    ends, found = at + sizes[rows], np.zeros(len(rows), np.int64)
    words = _words_from(base, int(ends.max()))
    going, at = (words[at] == _START) & (words[ends - 2] == _END), at + 2
    while (going := going & (at + _SHORTEST_SEGMENT <= ends)).sum() >= _FEWEST_AT_ONCE:
        rows, at, ends, found = rows[going], at[going], ends[going], found[going]
        roles = _ROLES[words[at]]
        if (frames := np.flatnonzero(roles == _FRAME)).size:
            own = at[frames]
            size = words[own + 5].astype(np.int64) * words[own + 7] * (words[own + 4] >> 8 == 8)
            roles[frames[(found[frames] != 0) | (size == 0)]] = 0
            found[frames] = size
        pixels[rows] = found * (roles == _SCAN)
        going, at = (roles == _SKIP) | (roles == _FRAME), at + 2 + words[at + 2]
    return pixels


def _words_from(address: int, size: int) -> np.ndarray:
    """The big-endian word at each byte. It spans memory that is not ours, so index it only within the files."""
    layout = {"data": (address, True), "shape": (size - 1,), "strides": (1,), "typestr": ">u2", "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=layout))
