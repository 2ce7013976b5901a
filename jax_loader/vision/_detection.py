"""A preset that moves boxes with the pixels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_loader._base.checks import whole_number
from jax_loader._base.columns import Column
from jax_loader._base.conversion import check_present, numbers
from jax_loader._base.errors import BadRecord, FieldError
from jax_loader._transform.dali import dali, fn
from jax_loader._transform.presets import field_of, number_in, with_others
from jax_loader._transform.tracing import Transform, prepared
from jax_loader.vision._augment import Augment, Step, augmented, checked_augment
from jax_loader.vision._host import Renderer, View, from_start, runs_on_host, whole
from jax_loader.vision._input import RandomCrop, checked_crop, decoded
from jax_loader.vision._output import MEAN, STD, Channels, ImagePreset, Output, Size, checked_output
from jax_loader.vision._pictures import pictures_of

_SLACK = 0.05  # Annotations poke over the edge by about this much. Beyond it, they are in other units.


def detection(
    size: Size,
    *,
    train: bool = True,
    max_boxes: int = 100,
    dtype: Any = "float32",
    augment: Augment = None,
    field: str = "image",
    boxes: str = "boxes",
    labels: str = "labels",
    scale: tuple[float, float] = (0.1, 1.0),
    ratio: tuple[float, float] = (0.5, 2.0),
    flip: float = 0.5,
    min_visible: float = 0.25,
    upright: bool = True,
    mean: Channels = MEAN,
    std: Channels = STD,
) -> Transform:
    """A random crop that keeps an object in view, a resize and a flip, applied to an image and its boxes alike.

    Boxes come and go as left, top, right and bottom, in fractions of the image. They are padded with zeros to
    `(batch, max_boxes, 4)` and their labels with -1, and `boxes_length` counts the real ones. The arguments not listed
    are those of `train`.

    Args:
        size: The side of the output, or `(height, width)`. The crop is stretched to it.
        train: If false, the whole image is resized, and nothing is random.
        max_boxes: A record with more is a bad record.
        augment: As in `train`, less the choices that move pixels.
        field: The image's field.
        boxes: The field of boxes, of shape `(n, 4)`.
        labels: The field of integer labels, of shape `(n,)`.
        scale: The range of the crop's area, as a share of the image's. One image in four is left whole.
        ratio: The range of the crop's shape, relative to the image's own.
        flip: The probability of a flip.
        min_visible: A box is kept if this share of its area lies in the crop.
        upright: Turns a photo as its EXIF tag says. Pass false if the boxes describe the pixels as they are stored.
    """
    steps = checked_augment(augment, beside="boxes")
    if steps and not train:
        raise ValueError("augment is for training, and train=False was given")
    return Detection(
        (field, boxes, labels),
        checked_output(size, dtype, mean, std),
        checked_crop(scale, ratio, flip) if train else None,
        steps,
        whole_number("max_boxes", max_boxes, 1),
        number_in("min_visible", min_visible, 0, 1),
        upright,
    )


@dataclass(frozen=True)
class Detection(ImagePreset):
    names: tuple[str, str, str]
    output: Output
    crop: RandomCrop | None
    augment: tuple[Step, ...]
    max_boxes: int
    min_visible: float
    upright: bool

    @property
    def box_fields(self) -> tuple[str, str]:  # type: ignore[override]
        return self.names[1:]

    def __call__(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        image = decoded(field_of(fields, self.names[0]), upright=self.upright)
        window, boxes, labels = self._cropped_boxes(fields)
        if window:
            start, extent = (fn.stack(part[1], part[0]) for part in window)
            image = augmented(self.output.of_window(image, start, extent), self.augment, self.output)
        else:
            image = self.output.resized(image)
        flip = self.crop and self.crop.flips()
        return self._fields(fields, self.output.finished(image, flip), boxes, labels, flip)

    def on_cpu(self) -> Transform | None:
        return self._on_host if runs_on_host(self.augment) else None

    def _on_host(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        pictures, _ = pictures_of(field_of(fields, self.names[0]), upright=self.upright)
        window, boxes, labels = self._cropped_boxes(fields)
        renderer = Renderer(self.output, _corners if window else whole, self.augment)
        draws, flip = renderer.draws(), self.crop and self.crop.flips()
        image = renderer.finish(pictures, View(window, flip, draws))
        return self._fields(fields, image, boxes, labels, flip)

    def _cropped_boxes(self, fields: Mapping[str, Any]) -> tuple[tuple[Any, ...], Any, Any]:
        """The window, if there is one, as a start and an extent in fractions of the width and the height."""
        boxes = prepared(field_of(fields, self.names[1], "boxes"), self._checked_boxes, "number")
        labels = prepared(field_of(fields, self.names[2], "labels"), _checked_labels, "number")
        labels = fn.reshape(labels, shape=boxes.shape(dtype=dali.types.INT32)[:1])  # Fails if they differ.
        if self.crop is None:
            return (), boxes, labels
        start, extent, boxes, labels = fn.random_bbox_crop(
            boxes,
            labels,
            bbox_layout="xyXY",
            scaling=[share**0.5 for share in self.crop.scale],
            aspect_ratio=self.crop.ratio,
            thresholds=[0.0, 0.0, 0.0],  # It draws one of these, or no crop.
            allow_no_crop=True,
            bbox_prune_threshold=self.min_visible,
            total_num_attempts=200,
            quiet=True,
        )
        return (start, extent), boxes, labels

    def _fields(self, fields: Mapping[str, Any], image: Any, boxes: Any, labels: Any, flip: Any) -> dict[str, Any]:
        image_name, boxes_name, labels_name = self.names
        if flip is not None:
            boxes = fn.bb_flip(boxes, horizontal=flip, ltrb=True)
        made = {
            image_name: image,
            boxes_name: fn.pad(boxes, shape=(self.max_boxes, 4), axes=(0, 1)),
            labels_name: fn.pad(labels, shape=(self.max_boxes,), axes=(0,), fill_value=-1),
            boxes_name + "_length": boxes.shape(dtype=dali.types.INT32)[0],
        }
        return with_others(fields, made)

    def _checked_boxes(self, name: str, column: Column) -> Column:
        check_present(name, values := list(column))
        checked = []
        for value in values:
            boxes = numbers(name, value).astype(np.float32)
            if boxes.size and boxes.shape[1:] != (4,):
                raise FieldError(f"The field {name!r} must have the shape (n, 4), not {boxes.shape}. Use .map")
            boxes = boxes.reshape(-1, 4)
            if len(boxes) > self.max_boxes:
                raise BadRecord(f"it has {len(boxes)} boxes, past max_boxes={self.max_boxes}. Raise that")
            sound = (abs(boxes - 0.5) <= 0.5 + _SLACK).all(1) & (boxes[:, :2] <= boxes[:, 2:]).all(1)
            if not sound.all():
                raise BadRecord(
                    f"the box {boxes[sound.argmin()].tolist()} is not left, top, right and bottom as fractions of "
                    "the image. Convert the boxes with .map"
                )
            checked.append(boxes.clip(0, 1))
        return checked


def _corners(sides: np.ndarray, start: np.ndarray, extent: np.ndarray) -> np.ndarray:
    return from_start(sides, start[:, ::-1] * sides, extent[:, ::-1] * sides)


def _checked_labels(name: str, column: Column) -> Column:
    check_present(name, values := list(column))
    labels = [numbers(name, value).reshape(-1) for value in values]
    narrow = [array.astype(np.int32) for array in labels]
    if not all(map(np.array_equal, labels, narrow)):
        raise FieldError(f"The field {name!r} must hold 32-bit integers, one for each box. Convert it with .map")
    return narrow
