"""Presets that give one image for each record, or several views of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jax_loader._base.checks import whole_number
from jax_loader._transform.graph import Transform
from jax_loader._transform.presets import field_of
from jax_loader.vision._augment.steps import Augment, Step, checked_augment
from jax_loader.vision._input import RandomCrop, checked_crop
from jax_loader.vision._output import MEAN, STD, Channels, Output, Size, checked_output
from jax_loader.vision._painting import Painter
from jax_loader.vision._preset import ImagePreset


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
    fit: str = "stretch",
    fill: Channels = 0,
) -> Transform:
    """A transform for training: a random crop, an antialiased resize and a random horizontal flip.

    The field becomes RGB of shape `(batch, height, width, 3)`. Other numeric fields pass through.

    Args:
        size: The side of the output, or `(height, width)`.
        dtype: `"float32"`, `"float16"` or `"bfloat16"`, which are normalised, or `"uint8"`, which is left raw.
        augment: An augmentation such as `RandAugment(2, 10)`, the name of one such as `"rand_augment"`, a DALI
            function from a uint8 image to another, or a list of these. They run in order, after the resize.
        field: The field that holds encoded files, uint8 arrays or both, or windows of them.
        scale: The range of the crop's area, as a share of the image's.
        ratio: The range of the crop's width over its height. Unless `fit` is `"stretch"`, it is relative to the
            image's own shape, and `scale=(1, 1)` then takes the whole image.
        flip: The probability of a flip.
        mean: Subtracted from pixels scaled to [0, 1]: one number, or three. The default is ImageNet's.
        std: What the difference is divided by.
        interpolation: `"bilinear"` or `"bicubic"`.
        fit: What to do where the crop has another shape than the output: `"stretch"` it, `"crop"` its longer side
            about the centre, or `"pad"` its shorter side, as in a letterbox.
        fill: The colour of that padding, from 0 to 255: one number, or three. Augmentations leave it alone.

    Example:
        >>> loader = jl.read_images("data/train").shuffle().compiled(4, transform=jl.vision.train(32))
        >>> batch, state = loader.step(loader.init())
        >>> batch["image"].shape, batch["label"].shape
        ((4, 32, 32, 3), (4,))
    """
    output = checked_output(size, dtype, mean, std, interpolation).fitted(fit, fill)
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
    fit: str = "crop",
    fill: Channels = 0,
) -> Transform:
    """A transform for evaluation: an antialiased resize and a centre crop, placed as torchvision places them.

    The arguments not listed are those of `train`.

    Args:
        size: The side of the output, or `(height, width)`.
        resize: The size to which the image is fitted, before its centre is cropped to `size`. With `fit="crop"` one
            number is the shorter side, and the default is `size * 256 / 224`. Otherwise the default is `size`.
        fit: The image keeps its shape and covers `resize` (`"crop"`), is stretched to it (`"stretch"`), or keeps its
            shape and is letterboxed in it (`"pad"`).

    Example:
        >>> loader = jl.read_images("data/train").compiled(4, transform=jl.vision.eval(32, dtype="uint8"))
        >>> loader.spec["image"].shape, str(loader.spec["image"].dtype)
        ((4, 32, 32, 3), 'uint8')
    """
    output = checked_output(size, dtype, mean, std, interpolation)
    return Eval(
        field, output.centre_cropped() if fit == "crop" and resize is None else output.fitted(fit, fill, resize)
    )


def views(
    size: Size,
    count: int = 2,
    *,
    dtype: Any = "float32",
    augment: Augment | Sequence[Augment] = ("color_jitter", "grayscale", "blur"),
    field: str = "image",
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    flip: float = 0.5,
    mean: Channels = MEAN,
    std: Channels = STD,
    interpolation: str = "bilinear",
    fit: str = "stretch",
    fill: Channels = 0,
) -> Transform:
    """Decodes each image once, and crops, flips and augments it `count` times over, each time by its own draws.

    The field gets the shape `(batch, count, height, width, 3)`. `augment` may be a list of `count` lists, one for each
    view. The other arguments are those of `train`.
    """
    output = checked_output(size, dtype, mean, std, interpolation).fitted(fit, fill)
    return Views(
        field, output, checked_crop(scale, ratio, flip), _by_view(augment, whole_number("count", count, 1, 64))
    )


def _by_view(augment: Any, count: int) -> tuple[tuple[Step, ...], ...]:
    lists = [isinstance(it, list | tuple) or it is None for it in augment] if isinstance(augment, list | tuple) else []
    if not any(lists):
        return (checked_augment(augment),) * count
    if not all(lists) or len(lists) != count:
        raise ValueError(f"augment must be one list for all views, or {count} lists, one for each. It is {augment!r}")
    return tuple(map(checked_augment, augment))


@dataclass(frozen=True)
class Train(ImagePreset):
    field: str
    output: Output
    crop: RandomCrop
    augment: tuple[Step, ...]

    def steps(self) -> Sequence[Step]:
        return self.augment

    def made(self, fields: Mapping[str, Any], painter: Painter) -> dict[str, Any]:
        view, flip = painter.cropped(field_of(fields, self.field), self.crop, self.output), self.crop.flips()
        return {self.field: painter.finished(painter.augmented(view, self.output, self.augment), self.output, flip)}


@dataclass(frozen=True)
class Eval(ImagePreset):
    field: str
    output: Output

    def made(self, fields: Mapping[str, Any], painter: Painter) -> dict[str, Any]:
        image = painter.open(field_of(fields, self.field))
        return {self.field: painter.finished(painter.resized(image, self.output), self.output)}


@dataclass(frozen=True)
class Views(ImagePreset):
    field: str
    output: Output
    crop: RandomCrop
    augment: tuple[tuple[Step, ...], ...]  # For each view.

    def steps(self) -> Sequence[Step]:
        return sum(self.augment, ())

    def made(self, fields: Mapping[str, Any], painter: Painter) -> dict[str, Any]:
        image, views, flips = painter.open(field_of(fields, self.field)), [], []
        for steps in self.augment:
            view = painter.resized(image, self.output, self.crop.drawn(image.shape, self.output.fit, cut=True))
            views.append(painter.augmented(view, self.output, steps))
            flips.append(self.crop.flips())
        return {self.field: painter.stacked(views, self.output, flips)}
