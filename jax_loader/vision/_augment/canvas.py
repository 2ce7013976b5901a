"""The augmentations on the host, with OpenCV. Each gives what DALI's operator of that name does, but for rounding."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_loader._base.checks import LazyModule

cv2 = LazyModule("cv2")
_FILL = (128, 128, 128)
_LUMA = 0.299, 0.587, 0.114
_TO_YIQ = np.array([_LUMA, [0.596, -0.274, -0.321], [0.211, -0.523, 0.311]])
# A colour twist is a weighted sum of these: luma, chroma, chroma turned by a right angle, and an offset.
_IN_YIQ = np.diag([1, 0, 0]), np.diag([0, 1, 1]), np.array([[0, 0, 0], [0, 0, 1], [0, -1, 0]])
_TWISTS = np.zeros((4, 3, 4))
_TWISTS[:3, :, :3], _TWISTS[3, :, 3] = np.linalg.inv(_TO_YIQ) @ np.array(_IN_YIQ) @ _TO_YIQ, 1


class Canvas:
    """One uint8 RGB image that is being augmented. It may change `pixels` in place.

    The flip is drawn last but made by the resize, so a `mirrored` canvas mirrors its geometry too. Changes of tone are
    arithmetic: that is vectorised, and two of them take less time than one pass through a lookup table.
    """

    def __init__(self, pixels: np.ndarray, mirrored: bool) -> None:
        self.pixels, self._mirrored = pixels, mirrored

    def identity(self, _: Any) -> None:
        pass

    def brightness(self, factor: float) -> None:
        self.pixels = cv2.convertScaleAbs(self.pixels, alpha=factor)

    def contrast(self, factor: float) -> None:
        centre = sum(map(operator.mul, _LUMA, cv2.mean(self.pixels)))
        self.pixels = cv2.addWeighted(self.pixels, factor, self.pixels, 0, centre * (1 - factor))

    def posterize(self, mask: int) -> None:
        self.pixels &= mask

    def solarize(self, threshold: float) -> None:
        self.pixels ^= cv2.threshold(self.pixels, math.ceil(threshold) - 1, 255, cv2.THRESH_BINARY)[1]

    def auto_contrast(self, _: Any) -> None:
        matrix, ranges = np.eye(3, 4), (self.pixels.min(0).min(0).tolist(), self.pixels.max(0).max(0).tolist())
        for channel, (low, high) in enumerate(zip(*ranges, strict=True)):
            if low < high:
                matrix[channel, channel], matrix[channel, 3] = 255 / (high - low), -255 * low / (high - low)
        self.pixels = cv2.transform(self.pixels, matrix)

    def equalize(self, _: Any) -> None:
        self.pixels = cv2.merge([cv2.equalizeHist(channel) for channel in cv2.split(self.pixels)])

    def color(self, saturation: float) -> None:
        self.twist(1, 1, saturation, 0)

    def twist(self, brightness: float, contrast: float, saturation: float, hue: float) -> None:
        gain, angle = brightness * contrast, math.radians(hue)
        chroma = gain * saturation * math.cos(angle), gain * saturation * math.sin(angle)
        weights = gain, *chroma, 128 * (brightness - gain)
        self.pixels = cv2.transform(self.pixels, np.dot(weights, _TWISTS.reshape(4, -1)).reshape(3, 4))

    def sharpness(self, kernel: np.ndarray) -> None:
        """The kernel weighs all eight neighbours alike, so a box filter serves, which is quicker."""
        around, centre = kernel.item(0), kernel.item(4)
        self.pixels = cv2.addWeighted(cv2.blur(self.pixels, (3, 3)), 9 * around, self.pixels, centre - around, 0)

    def blur(self, sigma: float) -> None:
        side = 2 * math.ceil(3 * sigma) + 1
        self.pixels = cv2.GaussianBlur(self.pixels, (side, side), sigma)

    def erase(self, anchor: Sequence[float], shape: Sequence[float], colour: Sequence[float]) -> None:
        """`anchor` and `shape` are fractions of the height and the width."""
        pixels = self.pixels[:, ::-1] if self._mirrored else self.pixels
        start, extent = np.array([anchor, shape], np.float32) * np.array(pixels.shape[:2], np.float32)
        (top, left), (bottom, right) = start.astype(int), (start + extent).astype(int)
        pixels[top:bottom, left:right] = np.tile(np.array(colour, np.uint8), (pixels[:, left:right].shape[1], 1))

    def shear_x(self, shear: Sequence[float]) -> None:
        self._warp(1, shear[0], 0, shear[1], 1, 0)

    def translate_x(self, offset: Sequence[float]) -> None:
        right, down = round(offset[0]), round(offset[1])
        if abs(right - offset[0]) + abs(down - offset[1]) > 1e-3:
            self._warp(1, 0, offset[0], 0, 1, offset[1])
            return
        (height, width, _), right = self.pixels.shape, -right if self._mirrored else right
        top, bottom, left, right = max(down, 0), max(-down, 0), max(right, 0), max(-right, 0)
        padded = cv2.copyMakeBorder(self.pixels, top, bottom, left, right, cv2.BORDER_CONSTANT, value=_FILL)
        self.pixels = np.ascontiguousarray(padded[bottom : bottom + height, right : right + width])

    shear_y, translate_y = shear_x, translate_x  # Their parameters name both axes.

    def rotate(self, degrees: float) -> None:
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        y, x = self.pixels.shape[0] / 2, self.pixels.shape[1] / 2
        self._warp(cos, sin, x - cos * x - sin * y, -sin, cos, y + sin * x - cos * y)

    def _warp(self, *matrix: float) -> None:
        """Two warps are never merged: the first one's clipping and smoothing are part of the result."""
        height, width, _ = self.pixels.shape
        moved = _for_opencv(matrix, width, self._mirrored)
        self.pixels = cv2.warpAffine(self.pixels, moved, (width, height), borderValue=_FILL)


@functools.lru_cache(maxsize=1024)
def _for_opencv(matrix: tuple[float, ...], width: int, mirrored: bool) -> np.ndarray:
    """DALI has the first pixel's centre at one half, and OpenCV at zero."""
    to_dali = np.array([[-1, 0, width - 0.5] if mirrored else [1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
    return (np.linalg.inv(to_dali) @ np.reshape([*matrix, 0, 0, 1], (3, 3)) @ to_dali)[:2]
