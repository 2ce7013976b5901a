"""A preset that moves boxes with the pixels."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_loader._base.checks import one_of, whole_number
from jax_loader._base.columns import Column
from jax_loader._base.conversion import check_present, numbers
from jax_loader._base.errors import BadRecord, FieldError
from jax_loader._transform.dali import dali, fn
from jax_loader._transform.graph import Transform
from jax_loader._transform.presets import field_of, number_in
from jax_loader._transform.recording import padded_with, prepared, unconverted
from jax_loader.vision._augment.steps import Augment, Step, checked_augment
from jax_loader.vision._geometry import IN_DALI, Layout, Window
from jax_loader.vision._input import RandomCrop, checked_crop
from jax_loader.vision._output import MEAN, STD, Channels, Output, Size, checked_output
from jax_loader.vision._painting import Painter
from jax_loader.vision._preset import ImagePreset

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
    interpolation: str = "bilinear",
    fit: str = "stretch",
    fill: Channels = 0,
    box_format: str | None = None,
) -> Transform:
    """A random crop that keeps an object in view, a resize and a flip, applied to an image and its boxes alike.

    Boxes come and go as left, top, right and bottom, in fractions of the image. They are padded with zeros to
    `(batch, max_boxes, 4)` and their labels with -1, and `boxes_length` counts the real ones. The arguments not listed
    are those of `train`.

    Args:
        size: The side of the output, or `(height, width)`.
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
        fit: As in `train`. The boxes become fractions of the output, padding included.
        box_format: The order in the records: `"xyxy"` for left, top, right and bottom, or `"yxyx"` for top, left,
            bottom and right. The default is the first, or the second for boxes from `read_tfds`.
    """
    steps = checked_augment(augment, beside="boxes")
    if steps and not train:
        raise ValueError("augment is for training, and train=False was given. Leave one of them out")
    return Detection(
        field,
        boxes,
        labels,
        checked_output(size, dtype, mean, std, interpolation).fitted(fit, fill),
        checked_crop(scale, ratio, flip) if train else None,
        steps,
        whole_number("max_boxes", max_boxes, 1),
        number_in("min_visible", min_visible, 0, 1),
        upright,
        None if box_format is None else one_of("box_format", box_format, ("xyxy", "yxyx")),
    )


@dataclass(frozen=True)
class Detection(ImagePreset):
    field: str
    boxes: str
    labels: str
    output: Output
    crop: RandomCrop | None
    augment: tuple[Step, ...]
    max_boxes: int
    min_visible: float
    upright: bool
    box_format: str | None

    @property
    def box_fields(self) -> tuple[str, str]:  # type: ignore[override]
        return self.boxes, self.labels

    def steps(self) -> Sequence[Step]:
        return self.augment

    def made(self, fields: Mapping[str, Any], painter: Painter) -> dict[str, Any]:
        image = painter.open(field_of(fields, self.field), upright=self.upright)
        window, boxes, labels = self._cropped_boxes(fields)
        view = painter.augmented(painter.resized(image, self.output, window), self.output, self.augment)
        flip = None if self.crop is None else self.crop.flips()
        layout = self.output.fit.layout(IN_DALI, self.output.size, image.shape[:2], window)
        return {self.field: painter.finished(view, self.output, flip), **self._placed(boxes, labels, layout, flip)}

    @unconverted
    def _cropped_boxes(self, fields: Mapping[str, Any]) -> tuple[Window | None, Any, Any]:
        """The window, and the boxes that are left, as fractions of it."""
        boxes = prepared(field_of(fields, self.boxes, "boxes"), self._checked_boxes, "number")
        labels = prepared(field_of(fields, self.labels, "labels"), _checked_labels, "number")
        labels = fn.reshape(labels, shape=boxes.shape(dtype=dali.types.INT32)[:1])  # Fails if they differ.
        if self.crop is None:
            return None, boxes, labels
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
        return Window(start[::-1], extent[::-1], "fractions"), boxes, labels

    @unconverted
    def _placed(self, boxes: Any, labels: Any, layout: Layout | None, flip: Any) -> dict[str, Any]:
        if layout:
            resized, shift = (fn.cat(pair[::-1], pair[::-1]) for pair in (layout.resized, layout.offset - layout.start))
            boxes = (boxes * resized + shift) / dali.types.Constant([*self.output.size[::-1]] * 2, device="cpu")
        if self.output.fit.mode == "crop":  # A turn by nothing is DALI's way to clip boxes and drop the hidden ones.
            visible = max(self.min_visible, 1e-6)
            boxes, labels = fn.bbox_rotate(
                boxes, labels, angle=0.0, input_shape=self.output.size, keep_size=True, remove_threshold=visible
            )
        if flip is not None:
            boxes = fn.bb_flip(boxes, horizontal=flip, ltrb=True)
        return {
            self.boxes: fn.pad(boxes, shape=(self.max_boxes, 4), axes=(0, 1)),
            self.labels: padded_with(fn.pad(labels, shape=(self.max_boxes,), axes=(0,), fill_value=-1), -1),
            self.boxes + "_length": boxes.shape(dtype=dali.types.INT32)[0],
        }

    def _checked_boxes(self, name: str, column: Column) -> Column:
        check_present(name, values := list(column))
        checked = []
        for value in values:
            boxes = numbers(name, value).astype(np.float32)
            if boxes.size and boxes.shape[1:] != (4,):
                raise FieldError(f"The field {name!r} must have the shape (n, 4), not {boxes.shape}. Use .map")
            boxes = boxes.reshape(-1, 4)
            boxes = boxes[:, [1, 0, 3, 2]] if (self.box_format or _marked_format(name, value)) == "yxyx" else boxes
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


def _marked_format(name: str, boxes: Any) -> str:
    """`read_tfds` marks its boxes' dtype with their order and a checksum, since the mark outlasts a swap of columns."""
    first = boxes[0] if isinstance(boxes, list) and boxes else boxes
    if not isinstance(first, np.ndarray) or not first.size or "box_format" not in (mark := first.dtype.metadata or {}):
        return "xyxy"
    if zlib.crc32(np.ascontiguousarray(boxes).data) != mark.get("as_read"):
        raise FieldError(
            f"The field {name!r} comes from TFDS, whose boxes are top, left, bottom and right, and a later step has "
            'changed it. Pass box_format="yxyx" to jl.vision.detection if the boxes are still in that order, or '
            'box_format="xyxy" if they are now left, top, right and bottom'
        )
    return str(mark["box_format"])


def _checked_labels(name: str, column: Column) -> Column:
    check_present(name, values := list(column))
    labels = [numbers(name, value).reshape(-1) for value in values]
    narrow = [array.astype(np.int32) for array in labels]
    if not all(map(np.array_equal, labels, narrow)):
        raise FieldError(f"The field {name!r} must hold 32-bit integers, one for each box. Convert it with .map")
    return narrow
