"""Presets that give one image for each record, or several views of it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_loader._base.checks import whole_number
from jax_loader._transform.dali import dali, fn
from jax_loader._transform.presets import field_of, with_others
from jax_loader._transform.tracing import Transform
from jax_loader.vision._augment import Augment, Step, augmented, checked_augment
from jax_loader.vision._host import Renderer, View, from_start, runs_on_host
from jax_loader.vision._input import RandomCrop, checked_crop, decoded
from jax_loader.vision._output import MEAN, STD, Channels, ImagePreset, Output, Size, checked_output, height_and_width
from jax_loader.vision._pictures import pictures_of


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

    The arguments not listed are those of `train`.

    Args:
        size: The side of the output, or `(height, width)`.
        resize: The shorter side before the crop, or a `(height, width)` that the image must cover. The default is
            `size * 256 / 224`. Pass `size` itself to keep all of an image that has the output's shape.
    """
    output = checked_output(size, dtype, mean, std, interpolation)
    return Eval(field, output, checked_cover(resize, output))


@dataclass(frozen=True)
class Train(ImagePreset):
    field: str
    output: Output
    crop: RandomCrop
    augment: tuple[Step, ...]

    def __call__(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        image, flip = self.crop.of(field_of(fields, self.field)), self.crop.flips()
        image = augmented(self.output.resized(image), self.augment, self.output)
        return with_others(fields, {self.field: self.output.finished(image, flip)})

    def on_cpu(self) -> Transform | None:
        return self._on_host if runs_on_host(self.augment) else None

    def _on_host(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        pictures, shapes = pictures_of(field_of(fields, self.field))
        renderer = Renderer(self.output, from_start, self.augment, cut=True)
        view = View(self.crop.window(shapes), self.crop.flips(), renderer.draws())
        return with_others(fields, {self.field: renderer.finish(pictures, view)})


@dataclass(frozen=True)
class Eval(ImagePreset):
    field: str
    output: Output
    cover: tuple[int, int]

    def __call__(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        image = decoded(field_of(fields, self.field))
        window = centre_window(image.shape()[:2], self.cover, self.output.size)
        image = self.output.resized(image, roi_start=window[:2], roi_end=window[2:])
        return with_others(fields, {self.field: self.output.finished(image)})

    def on_cpu(self) -> Transform | None:
        return self._on_host if runs_on_host(()) else None

    def _on_host(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        pictures, _ = pictures_of(field_of(fields, self.field))
        renderer = Renderer(self.output, functools.partial(centre_corners, self.cover, self.output.size))
        return with_others(fields, {self.field: renderer.finish(pictures, View())})


def checked_cover(resize: Size | None, output: Output) -> tuple[int, int]:
    if resize is None:
        return round(output.size[0] * 256 / 224), round(output.size[1] * 256 / 224)
    cover = height_and_width("resize", resize)
    if cover[0] < output.size[0] or cover[1] < output.size[1]:
        raise ValueError(f"resize must be at least as large as size, {output.size}, not {resize!r}")
    return cover


def centre_window(shape: Any, cover: tuple[int, int], size: tuple[int, int]) -> Any:
    """The top, left, bottom and right, in the image's pixels, that a resize to `cover` and a centre crop keep."""
    height, width = shape[0], shape[1]
    covering = dali.math.max(cover[0], cover[1] * height // width), dali.math.max(cover[1], cover[0] * width // height)
    resized = fn.stack(*covering)
    kept = dali.types.Constant(list(size), device="cpu")
    spare = resized - kept
    start = (spare + (spare // 2 & 1)) // 2  # Halves round to even, as in Python.
    return fn.cat(start * shape / resized, (start + kept) * shape / resized)


def centre_corners(cover: tuple[int, int], size: tuple[int, int], sides: np.ndarray) -> np.ndarray:
    """`centre_window` on the host, for each height and width."""
    resized = np.maximum(cover, np.array(cover[::-1]) * sides // sides[:, ::-1])
    start = np.rint((resized - size) / 2)
    corners = np.hstack([start * sides, (start + size) * sides])
    return corners.astype(np.float32) / np.tile(resized, 2).astype(np.float32)


def views(
    size: Size,
    count: int = 2,
    *,
    dtype: Any = "float32",
    augment: Augment = ("color_jitter", "grayscale", "blur"),
    field: str = "image",
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    flip: float = 0.5,
    mean: Channels = MEAN,
    std: Channels = STD,
) -> Transform:
    """Decodes each image once, and crops, flips and augments it `count` times over, each time by its own draws.

    The field gets the shape `(batch, count, height, width, 3)`. The other arguments are those of `train`.
    """
    output, crop = checked_output(size, dtype, mean, std), checked_crop(scale, ratio, flip)
    return Views(field, output, crop, checked_augment(augment), whole_number("count", count, 1, 64))


@dataclass(frozen=True)
class Views(ImagePreset):
    field: str
    output: Output
    crop: RandomCrop
    augment: tuple[Step, ...]
    count: int

    def __call__(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        image = decoded(field_of(fields, self.field))
        stacked = fn.stack(*[self._view(image) for _ in range(self.count)], axis_name="F")
        return with_others(fields, {self.field: self.output.finished(stacked, layout="FHWC")})

    def _view(self, image: Any) -> Any:
        view = augmented(self.output.resized(self.crop.of_decoded(image)), self.augment, self.output)
        return fn.flip(view, horizontal=self.crop.flips())

    def on_cpu(self) -> Transform | None:
        return self._on_host if runs_on_host(self.augment) else None

    def _on_host(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        pictures, shapes = pictures_of(field_of(fields, self.field))
        renderer, each = Renderer(self.output, from_start, self.augment, cut=True), []
        for _ in range(self.count):
            window, draws = self.crop.window(shapes), renderer.draws()
            each.append(View(window, self.crop.flips(), draws))
        return with_others(fields, {self.field: renderer.finish(pictures, each)})
