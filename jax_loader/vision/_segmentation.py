"""A preset that moves a mask with the pixels."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_loader._base.checks import whole_number
from jax_loader._base.columns import Column, kind_of
from jax_loader._base.conversion import check_present, numbers
from jax_loader._base.errors import BadRecord, SetupError, suspecting
from jax_loader._images import pillow
from jax_loader._images.header import checked_format
from jax_loader._images.orientation import orientations, turned
from jax_loader._transform.dali import dali, fn
from jax_loader._transform.graph import Transform
from jax_loader._transform.presets import field_of, on_device
from jax_loader._transform.recording import padded_with, prepared, unconverted
from jax_loader.vision._augment.steps import Augment, Step, checked_augment
from jax_loader.vision._geometry import IN_DALI, Window
from jax_loader.vision._input import RandomCrop, checked_crop
from jax_loader.vision._output import MEAN, STD, Channels, Output, Size, checked_output
from jax_loader.vision._painting import Painter, letterboxed, resize_arguments
from jax_loader.vision._preset import ImagePreset

_EXACT_IN_FLOAT32 = 2**24


def segmentation(
    size: Size,
    *,
    train: bool = True,
    dtype: Any = "float32",
    augment: Augment = None,
    field: str = "image",
    mask: str = "mask",
    scale: tuple[float, float] = (0.25, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    flip: float = 0.5,
    mean: Channels = MEAN,
    std: Channels = STD,
    interpolation: str = "bilinear",
    fit: str = "stretch",
    fill: Channels = 0,
    ignore: int = -1,
    upright: bool | None = None,
) -> Transform:
    """One random crop, resize and flip, applied to an image and its mask alike.

    The field `mask` holds class numbers: a 2-D integer array, or an encoded grey or palette image. It may have another
    resolution than the image. It becomes int32 of shape `(batch, height, width)`, and its numbers are never blended.
    The arguments not listed are those of `train`.

    Args:
        size: The side of the output, or `(height, width)`.
        train: If false, the whole image is resized, and nothing is random.
        ignore: The mask's value where `fit="pad"` pads, and in rows that are not `valid`.
        upright: Whether masks describe photos as their EXIF tags turn them, or as they are stored. By default a
            mask's own tag or its shape decides, and a turned photo whose mask shows neither is refused.
    """
    steps = checked_augment(augment, beside="mask")
    if steps and not train:
        raise ValueError("augment is for training, and train=False was given. Leave one of them out")
    crop = checked_crop(scale, ratio, flip) if train else None
    output = checked_output(size, dtype, mean, std, interpolation).fitted(fit, fill)
    ignore = whole_number("ignore", ignore, -_EXACT_IN_FLOAT32, _EXACT_IN_FLOAT32)
    return Segmentation(field, mask, output, crop, steps, ignore, upright)


@dataclass(frozen=True)
class Segmentation(ImagePreset):
    field: str
    mask: str
    output: Output
    crop: RandomCrop | None
    augment: tuple[Step, ...]
    ignore: int
    upright: bool | None

    def steps(self) -> Sequence[Step]:
        return self.augment

    def made(self, fields: Mapping[str, Any], painter: Painter) -> dict[str, Any]:
        image = painter.open(field_of(fields, self.field), upright=self.upright is not False)
        window = None if self.crop is None else self.crop.drawn(image.shape, self.output.fit)
        flip = None if self.crop is None else self.crop.flips()
        view = painter.augmented(painter.resized(image, self.output, window), self.output, self.augment)
        mask = self._moved(self._masks(fields), image.shape[:2], window, flip)
        return {self.field: painter.finished(view, self.output, flip), self.mask: mask}

    @unconverted
    def _masks(self, fields: Mapping[str, Any]) -> Any:
        photos = [fields[self.field]] if self.upright is None else []
        prepare = functools.partial(_class_numbers, self.upright is not False)
        return prepared(field_of(fields, self.mask, "mask"), prepare, "number", *photos)

    @unconverted
    def _moved(self, masks: Any, sides: Any, window: Window | None, flip: Any) -> Any:
        layout = self.output.fit.layout(IN_DALI, self.output.size, sides, window)
        where = resize_arguments(self.output, sides, window, layout)
        masks = on_device(fn.reshape(masks, layout="HWC"))
        masks = fn.resize(masks, interp_type=dali.types.INTERP_NN, antialias=False, **where)
        if self.output.fit.mode == "pad":
            masks = letterboxed(fn.cast(masks, dtype=dali.types.INT32), self.output, layout, [self.ignore])
        if flip is not None:
            masks = fn.flip(masks, horizontal=flip)
        return padded_with(fn.cast(fn.squeeze(masks, axes=2), dtype=dali.types.INT32), self.ignore)


def _like_its_photo(mask: np.ndarray, tag: int, height: int, width: int) -> np.ndarray:
    """For a mask with no EXIF tag of its own, and a photo that is stored with this tag and these sides."""
    agreement = (height - width) * (mask.shape[0] - mask.shape[1])
    if tag < 5 or not agreement:  # Only the tags from 5 on swap the sides.
        raise SetupError(
            f"its photo is turned by an EXIF tag ({tag}), and nothing shows whether its mask is. Pass upright=False to "
            "jl.vision.segmentation if masks describe the pixels as they are stored, or upright=True if they describe "
            "photos as a viewer shows them"
        )
    return turned(mask, tag) if agreement > 0 else mask


def _class_numbers(upright: bool, name: str, column: Column, photos: Column | None = None) -> Column:
    check_present(name, values := list(column))
    masks = []
    for value in values:
        # DALI would look a palette's colours up, where a mask's meaning is in the indices.
        decode = pillow.upright if upright else pillow.as_stored
        mask = numbers(name, decode(value, checked_format(value)) if kind_of(value) == "bytes" else value)
        if mask.ndim < 2 or mask.shape[2:] not in ((), (1,)) or mask.dtype.kind not in "biu":
            raise BadRecord(
                f"its {name!r} is {mask.dtype} of shape {mask.shape}, not one class number for each pixel. "
                "Turn colours into numbers with .map"
            )
        if mask.dtype.itemsize > 2 and max(-int(mask.min()), int(mask.max())) > _EXACT_IN_FLOAT32:
            raise BadRecord(f"its {name!r} holds class numbers past {_EXACT_IN_FLOAT32:,}. Renumber them with .map")
        masks.append(mask.reshape(*mask.shape[:2], 1))
    for row, (tag, *sides) in enumerate(orientations(photos).tolist() if photos is not None else ()):
        if tag > 1 and orientations([values[row]])[0, 0] <= 1:
            with suspecting(row):
                masks[row] = _like_its_photo(masks[row], tag, *sides)
    dtype = np.uint8 if all(mask.dtype in (np.uint8, np.bool_) for mask in masks) else np.float32
    return [mask.astype(dtype, copy=False) for mask in masks]
