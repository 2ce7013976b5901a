"""Large JPEGs decoded at a half, a quarter or an eighth of their size, which libjpeg does in the DCT."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.errors import BadRecord
from jax_loader._images import pillow
from jax_loader._images.header import check_size, is_whole_jpeg, jpeg_header, with_end_marker

# Decoded pixels to leave for each pixel of the result, along each axis, so that the antialiased resize has enough.
MARGIN = 1.4
_FEWEST_PIXELS = 1 << 20  # Below this, entropy decoding takes most of the time, and reducing does not spare it.
FEWEST_BYTES = 64 << 10  # Half a bit for each of those. Photos have more, so smaller files are not looked at.
_BLOCKS_BELOW = 32  # Rows. Colour is interpolated between neighbouring blocks.
_ORIENTATION = 0x0112
# By EXIF's number: whether to transpose, and then which axes to reverse.
_TURNS = {2: (0, [1]), 3: (0, [0, 1]), 4: (0, [0]), 5: (1, []), 6: (1, [1]), 7: (1, [0, 1]), 8: (1, [0])}


class LargeJpeg(NamedTuple):
    data: Any
    sides: tuple[int, int]  # The height and the width, once it is turned.
    orientation: int

    def decoded(self, corners: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, int, np.ndarray]:
        """Enough RGB pixels to resize these windows to `size`, their reduction, and the windows' corners in them."""
        shrinkage = (corners[:, 2:] - corners[:, :2]) / size
        reduction = max(factor for factor in (1, 2, 4, 8) if factor == 1 or factor * MARGIN <= shrinkage.min())
        transposed, reversed_axes = _TURNS.get(self.orientation, (0, []))
        down = corners[:, transposed::2]  # Along the rows as they are stored.
        last = (self.sides[transposed] - down if transposed in reversed_axes else down).max()
        with pillow.as_bad_record("JPEG"):
            picture = pillow.opened(self._first_rows(int(last + 2 * shrinkage.max()) + _BLOCKS_BELOW), "JPEG")
            picture.draft(None, tuple(max(1, side // reduction) for side in picture.size))
            pixels = np.asarray(picture if picture.mode == "RGB" else picture.convert("RGB"))
        pixels = np.flip(pixels.swapaxes(0, 1) if transposed else pixels, tuple(reversed_axes))
        # The stored image ends in a partial block, or early, and turning it can bring that end first.
        start = np.zeros(2)
        start[reversed_axes] = (pixels.shape[:2] - np.array(self.sides) / reduction)[reversed_axes]
        return np.ascontiguousarray(pixels), reduction, corners / reduction + np.tile(start, 2)

    def _first_rows(self, count: int) -> bytes:
        """The file with a header that declares fewer rows, so that the decoder stops there."""
        data = self.data if is_whole_jpeg(self.data) else with_end_marker(self.data)
        header = jpeg_header(data)
        return b"".join([data[: header.frame + 5], min(count, header.height).to_bytes(2), data[header.frame + 7 :]])


def as_large_jpeg(data: Any, least: tuple[float, float], upright: bool) -> LargeJpeg | None:
    """The file, if it is an ordinary JPEG of at least this height and width. The decoder will judge any other."""
    if data[:2] != b"\xff\xd8":
        return None
    width, height, scan, bits, _ = jpeg_header(data)
    if width * height < _FEWEST_PIXELS or min(width, height) < min(least) or bits != 8:
        return None
    check_size(width, height)
    with contextlib.suppress(BadRecord), pillow.as_bad_record("JPEG"):
        header, exif = pillow.opened(data[: scan + 64], "JPEG"), pillow.Image.Exif()
        exif.load(header.info.get("exif", b"") if upright else b"")  # `getexif` also looks at XMP, and DALI does not.
        orientation = int(exif.get(_ORIENTATION, 1))
        sides = (width, height) if orientation in (5, 6, 7, 8) else (height, width)
        if header.size == (width, height) and header.mode in ("RGB", "L") and np.greater_equal(sides, least).all():
            return LargeJpeg(data, sides, orientation)
    return None
