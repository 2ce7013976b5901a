"""A preset that moves a mask with the pixels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_loader._base.columns import Column, kind_of
from jax_loader._base.conversion import check_present, numbers
from jax_loader._base.errors import BadRecord
from jax_loader._images import pillow
from jax_loader._images.header import checked_format
from jax_loader._transform.dali import dali, fn
from jax_loader._transform.presets import field_of, on_device, with_others
from jax_loader._transform.tracing import Transform, prepared
from jax_loader.vision._augment import Augment, Step, augmented, checked_augment
from jax_loader.vision._host import Renderer, View, from_start, runs_on_host, whole
from jax_loader.vision._input import RandomCrop, checked_crop, decoded
from jax_loader.vision._output import MEAN, STD, Channels, ImagePreset, Output, Size, checked_output
from jax_loader.vision._pictures import pictures_of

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
) -> Transform:
    """One random crop, resize and flip, applied to an image and its mask alike.

    The field `mask` holds class numbers: a 2-D integer array, or an encoded grey or palette image. It may have another
    resolution than the image. It becomes int32 of shape `(batch, height, width)`, with no number that it did not hold.
    With `train=False` the whole image is resized, and nothing is random. The other arguments are those of `train`.
    """
    steps = checked_augment(augment, beside="mask")
    if steps and not train:
        raise ValueError("augment is for training, and train=False was given")
    crop = checked_crop(scale, ratio, flip) if train else None
    return Segmentation(field, mask, checked_output(size, dtype, mean, std), crop, steps)


@dataclass(frozen=True)
class Segmentation(ImagePreset):
    field: str
    mask: str
    output: Output
    crop: RandomCrop | None
    augment: tuple[Step, ...]

    def __call__(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        image = decoded(field_of(fields, self.field))
        view, where = self._drawn(image.shape())
        image = self.output.finished(
            augmented(self.output.resized(image, **where), self.augment, self.output), view.flip
        )
        return with_others(fields, {self.field: image, self.mask: self._moved_mask(fields, where, view.flip)})

    def on_cpu(self) -> Transform | None:
        return self._on_host if runs_on_host(self.augment) else None

    def _on_host(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        pictures, shapes = pictures_of(field_of(fields, self.field))
        view, where = self._drawn(shapes)
        renderer = Renderer(self.output, from_start if self.crop else whole, self.augment)
        image = renderer.finish(pictures, view._replace(augment=renderer.draws()))
        return with_others(fields, {self.field: image, self.mask: self._moved_mask(fields, where, view.flip)})

    def _drawn(self, shape: Any) -> tuple[View, dict[str, Any]]:
        """The window and the flip, and the window again as the arguments of DALI's resize."""
        if self.crop is None:
            return View(), {}
        (start, extent), sides = self.crop.window(shape), fn.cast(shape[:2], dtype=dali.types.FLOAT)
        where = {"roi_start": start / sides, "roi_end": (start + extent) / sides, "roi_relative": True}
        return View((start, extent), self.crop.flips()), where

    def _moved_mask(self, fields: Mapping[str, Any], where: dict[str, Any], flip: Any) -> Any:
        mask = prepared(field_of(fields, self.mask, "mask"), _class_numbers, "number")
        mask = on_device(fn.reshape(mask, layout="HWC"))
        mask = fn.resize(mask, size=self.output.size, interp_type=dali.types.INTERP_NN, antialias=False, **where)
        if flip is not None:
            mask = fn.flip(mask, horizontal=flip)
        return fn.cast(fn.squeeze(mask, axes=2), dtype=dali.types.INT32)


def _class_numbers(name: str, column: Column) -> Column:
    check_present(name, values := list(column))
    masks = []
    for value in values:
        # DALI would look a palette's colours up, where a mask's meaning is in the indices.
        encoded = kind_of(value) == "bytes"
        mask = numbers(name, pillow.upright(value, checked_format(value)) if encoded else value)
        if mask.ndim < 2 or mask.shape[2:] not in ((), (1,)) or mask.dtype.kind not in "biu":
            raise BadRecord(
                f"its {name!r} is {mask.dtype} of shape {mask.shape}, not one class number for each pixel. "
                "Turn colours into numbers with .map"
            )
        if mask.dtype.itemsize > 2 and max(-int(mask.min()), int(mask.max())) > _EXACT_IN_FLOAT32:
            raise BadRecord(f"its {name!r} holds class numbers past {_EXACT_IN_FLOAT32:,}. Renumber them with .map")
        masks.append(mask.reshape(*mask.shape[:2], 1))
    dtype = np.uint8 if all(mask.dtype in (np.uint8, np.bool_) for mask in masks) else np.float32
    return [mask.astype(dtype, copy=False) for mask in masks]
