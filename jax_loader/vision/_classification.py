"""Presets that give one image for each record."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax_loader._transform.dali import import_dali
from jax_loader._transform.presets import field_of, with_others
from jax_loader._transform.tracing import Transform
from jax_loader.vision._augment import Augment, Step, augmented, checked_augment
from jax_loader.vision._input import RandomCrop, checked_crop, decoded
from jax_loader.vision._output import MEAN, STD, Channels, Output, Size, checked_output, height_and_width


def train(
    size: Size,
    *,
    dtype: Any = "float32",
    augment: Augment = None,
    field: str = "image",
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    flip: float = 0.5,
    mean: Channels = MEAN,
    std: Channels = STD,
    interpolation: str = "bilinear",
) -> Transform:
    """A transform for training: a random crop, an antialiased resize and a random horizontal flip.

    The field becomes RGB of shape `(batch, height, width, 3)`. Other numeric fields pass through.

    Args:
        size: The side of the output, or `(height, width)`.
        dtype: `"float32"`, `"float16"` or `"bfloat16"`, which are normalised, or `"uint8"`, which is left raw.
        augment: `"rand_augment"`, `"trivial_augment"`, `"color_jitter"`, `"grayscale"`, `"blur"`, `"erase"`, a DALI
            function from a uint8 image to another, or a list of these. They run in order, after the resize.
        field: The field that holds encoded bytes or uint8 arrays.
        scale: The range of the crop's area, as a share of the image's.
        ratio: The range of the crop's width over its height.
        flip: The probability of a flip.
        mean: Subtracted from pixels scaled to [0, 1]: one number, or three. The default is ImageNet's.
        std: What the difference is divided by.
        interpolation: `"bilinear"` or `"bicubic"`.
    """
    output = checked_output(size, dtype, mean, std, interpolation)
    return Train(field, output, checked_crop(scale, ratio, flip), checked_augment(augment))


def eval(
    size: Size,
    *,
    resize: Size | None = None,
    dtype: Any = "float32",
    field: str = "image",
    mean: Channels = MEAN,
    std: Channels = STD,
    interpolation: str = "bilinear",
) -> Transform:
    """A transform for evaluation: an antialiased resize and a centre crop, placed as torchvision places them.

    Args:
        size: The side of the output, or `(height, width)`.
        resize: The shorter side before the crop, or a `(height, width)` that the image must cover. The default is
            `size * 256 / 224`. Pass `size` itself to keep all of an image that has the output's shape.
        dtype: As in `train`.
        field: As in `train`.
        mean: As in `train`.
        std: As in `train`.
        interpolation: As in `train`.
    """
    output = checked_output(size, dtype, mean, std, interpolation)
    return Eval(field, output, checked_cover(resize, output))


@dataclass(frozen=True)
class Train:
    field: str
    output: Output
    crop: RandomCrop
    augment: tuple[Step, ...]

    def __call__(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        image, flip = self._drawn(fields)
        image = augmented(self.output.resized(image), self.augment, self.output)
        return with_others(fields, {self.field: self.output.finished(image, flip)})

    def _drawn(self, fields: Mapping[str, Any]) -> tuple[Any, Any]:
        return self.crop.of(field_of(fields, self.field)), self.crop.flips()


@dataclass(frozen=True)
class Eval:
    field: str
    output: Output
    cover: tuple[int, int]

    def __call__(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        image = decoded(field_of(fields, self.field))
        start, end = centre_window(image.shape()[:2], self.cover, self.output.size)
        image = self.output.resized(image, roi_start=start, roi_end=end)
        return with_others(fields, {self.field: self.output.finished(image)})


def checked_cover(resize: Size | None, output: Output) -> tuple[int, int]:
    if resize is None:
        return round(output.size[0] * 256 / 224), round(output.size[1] * 256 / 224)
    cover = height_and_width("resize", resize)
    if cover[0] < output.size[0] or cover[1] < output.size[1]:
        raise ValueError(f"resize must be at least as large as size, {output.size}, not {resize!r}")
    return cover


def centre_window(shape: Any, cover: tuple[int, int], size: tuple[int, int]) -> tuple[Any, Any]:
    """The corners, in the image's own pixels, of what a resize to `cover` and a centre crop would keep."""
    dali = import_dali()
    height, width = shape[0], shape[1]
    resized = dali.fn.stack(
        dali.math.max(cover[0], cover[1] * height // width), dali.math.max(cover[1], cover[0] * width // height)
    )
    kept = dali.types.Constant(list(size), device="cpu")
    spare = resized - kept
    start = (spare + (spare // 2 & 1)) // 2  # Halves round to even, as in Python.
    return start * shape / resized, (start + kept) * shape / resized
