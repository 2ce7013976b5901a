"""Several views of one image, for contrastive training."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax_loader._base.arguments import whole_number
from jax_loader._transform.dali import import_dali
from jax_loader._transform.presets import field_of, with_others
from jax_loader._transform.tracing import Transform
from jax_loader.vision._augment import Augment, Step, augmented, checked_augment
from jax_loader.vision._input import RandomCrop, checked_crop, decoded
from jax_loader.vision._output import MEAN, STD, Channels, Output, Size, checked_output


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
class Views:
    field: str
    output: Output
    crop: RandomCrop
    augment: tuple[Step, ...]
    count: int

    def __call__(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        image = decoded(field_of(fields, self.field))
        stacked = import_dali().fn.stack(*[self._view(image) for _ in range(self.count)], axis_name="F")
        return with_others(fields, {self.field: self.output.finished(stacked, layout="FHWC")})

    def _view(self, image: Any) -> Any:
        view = augmented(self.output.resized(self.crop.of_decoded(image)), self.augment, self.output)
        return import_dali().fn.flip(view, horizontal=self.crop.flips())
