"""The augmentations on the host, with OpenCV. Each gives what DALI's operator of that name does, but for rounding."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_loader._base.checks import LazyModule
from jax_loader.vision._output import Output
from jax_loader.vision._resample import levels, normalise

cv2 = LazyModule("cv2")
_LEVELS = np.arange(256, dtype=np.float32)[:, None]
_CHANNELS = np.arange(3)
_FILL = (128, 128, 128)
_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.321], [0.211, -0.523, 0.311]])
# A colour twist is a weighted sum of these: luma, chroma, chroma turned by a right angle, and an offset.
_IN_YIQ = np.diag([1, 0, 0]), np.diag([0, 1, 1]), np.array([[0, 0, 0], [0, 0, 1], [0, -1, 0]])
_TWISTS = np.zeros((4, 3, 4))
_TWISTS[:3, :, :3], _TWISTS[3, :, 3] = np.linalg.inv(_TO_YIQ) @ np.array(_IN_YIQ) @ _TO_YIQ, 1


class Canvas:
    """One uint8 RGB image that is being augmented. It may change `pixels` in place.

    Changes of tone gather in one lookup table, which is applied with the normalisation if nothing else needs the
    pixels first. The flip is drawn last but made by the resize, so a `mirrored` canvas mirrors its geometry too.
    """

    def __init__(self, pixels: np.ndarray, mirrored: bool) -> None:
        self._pixels, self._mirrored = pixels, mirrored
        self._table: np.ndarray | None = None

    @property
    def pixels(self) -> np.ndarray:
        if self._table is not None:
            self._pixels, self._table = cv2.LUT(self._pixels, self._table[None]), None
        return self._pixels

    def store(self, output: Output, out: np.ndarray) -> None:
        if self._table is None:
            normalise(self._pixels, output, out)
        else:
            values = levels(output)[self._table, _CHANNELS]
            cv2.LUT(self._pixels, values[None], dst=out.view(values.dtype))

    def _tone(self, tones: np.ndarray) -> None:
        table = np.broadcast_to(np.rint(tones).clip(0, 255).astype(np.uint8), (256, 3))
        self._table = np.ascontiguousarray(table if self._table is None else table[self._table, _CHANNELS])

    def identity(self, _: Any) -> None:
        pass

    def brightness(self, factor: float) -> None:
        self._tone(_LEVELS * factor)

    def contrast(self, factor: float) -> None:
        centre = _TO_YIQ[0] @ cv2.mean(self.pixels)[:3]
        self._tone(centre + (_LEVELS - centre) * factor)

    def posterize(self, mask: int) -> None:
        self._tone(_LEVELS.astype(np.uint8) & mask)

    def solarize(self, threshold: float) -> None:
        self._tone(np.where(threshold > _LEVELS, _LEVELS, 255 - _LEVELS))

    def auto_contrast(self, _: Any) -> None:
        low, high = self.pixels.min(0).min(0), self.pixels.max(0).max(0)
        self._tone(np.where(low < high, (_LEVELS - low) * (255 / np.maximum(high - low, 1)), _LEVELS))

    def equalize(self, _: Any) -> None:
        self._pixels = cv2.merge([cv2.equalizeHist(channel) for channel in cv2.split(self.pixels)])

    def color(self, saturation: float) -> None:
        self.twist(1, 1, saturation, 0)

    def twist(self, brightness: float, contrast: float, saturation: float, hue: float) -> None:
        gain, angle = brightness * contrast, math.radians(hue)
        chroma = gain * saturation * math.cos(angle), gain * saturation * math.sin(angle)
        weights = gain, *chroma, 128 * (brightness - gain)
        self._pixels = cv2.transform(self.pixels, np.dot(weights, _TWISTS.reshape(4, -1)).reshape(3, 4))

    def sharpness(self, kernel: np.ndarray) -> None:
        self._pixels = cv2.filter2D(self.pixels, -1, kernel)

    def blur(self, sigma: float) -> None:
        side = 2 * math.ceil(3 * sigma) + 1
        self._pixels = cv2.GaussianBlur(self.pixels, (side, side), sigma)

    def erase(self, anchor: Sequence[float], shape: Sequence[float], colour: Sequence[float]) -> None:
        """`anchor` and `shape` are fractions of the height and the width."""
        pixels = self.pixels[:, ::-1] if self._mirrored else self.pixels
        start, extent = np.array([anchor, shape], np.float32) * np.array(pixels.shape[:2], np.float32)
        (top, left), (bottom, right) = start.astype(int), (start + extent).astype(int)
        pixels[top:bottom, left:right] = np.tile(np.array(colour, np.uint8), (pixels[:, left:right].shape[1], 1))

    def shear_x(self, shear: Sequence[float]) -> None:
        self._warp(1, shear[0], 0, shear[1], 1, 0)

    def translate_x(self, offset: Sequence[float]) -> None:
        self._warp(1, 0, offset[0], 0, 1, offset[1])

    shear_y, translate_y = shear_x, translate_x  # Their parameters name both axes.

    def rotate(self, degrees: float) -> None:
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        y, x = self._pixels.shape[0] / 2, self._pixels.shape[1] / 2
        self._warp(cos, sin, x - cos * x - sin * y, -sin, cos, y + sin * x - cos * y)

    def _warp(self, *matrix: float) -> None:
        """Two warps are never merged: the first one's clipping and smoothing are part of the result."""
        height, width, _ = self._pixels.shape
        moved = _for_opencv(matrix, width, self._mirrored)
        self._pixels = cv2.warpAffine(self.pixels, moved, (width, height), borderValue=_FILL)


@functools.lru_cache(maxsize=1024)
def _for_opencv(matrix: tuple[float, ...], width: int, mirrored: bool) -> np.ndarray:
    """DALI has the first pixel's centre at one half, and OpenCV at zero."""
    to_dali = np.array([[-1, 0, width - 0.5] if mirrored else [1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
    return (np.linalg.inv(to_dali) @ np.reshape([*matrix, 0, 0, 1], (3, 3)) @ to_dali)[:2]
