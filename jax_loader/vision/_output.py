"""The last steps of every image preset: resize, flip, normalise."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from jax_loader._base.checks import one_of, whole_number
from jax_loader._transform.dali import dali, fn
from jax_loader._transform.graph import Normalisation
from jax_loader._transform.presets import number_in
from jax_loader._transform.recording import delivered_as
from jax_loader.vision._geometry import FITS, Fit

Size: TypeAlias = int | tuple[int, int]
Channels: TypeAlias = float | Sequence[float]

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)

_DALI_TYPES = {"float32": "FLOAT", "float16": "FLOAT16", "bfloat16": "FLOAT", "uint8": "UINT8"}
_DALI_FILTERS = {"bilinear": "INTERP_LINEAR", "bicubic": "INTERP_CUBIC"}


@dataclass(frozen=True)
class Output:
    size: tuple[int, int]
    dtype: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str
    fit: Fit = dataclasses.field(default_factory=Fit)
    fill: tuple[int, ...] = (0, 0, 0)  # The colour around a letterboxed image.
    may_reduce: bool = True  # Whether the host may decode a large JPEG at a fraction of its size.

    def resized(self, image: Any, **where: Any) -> Any:
        interpolation = getattr(dali.types, _DALI_FILTERS[self.interpolation])
        return fn.resize(image, **{"size": self.size, **where}, interp_type=interpolation, antialias=True)

    def finished(self, image: Any, flip: Any = None, layout: str = "HWC") -> Any:
        if self.dtype == "uint8":
            return image if flip is None else fn.flip(image, horizontal=flip)
        image = fn.crop_mirror_normalize(
            image,
            mirror=flip,
            mean=[255 * value for value in self.mean],
            std=[255 * value for value in self.std],
            dtype=getattr(dali.types, _DALI_TYPES[self.dtype]),
            output_layout=layout,
        )
        return delivered_as(image, jnp.bfloat16) if self.dtype == "bfloat16" else image

    @property
    def blank(self) -> list[float]:
        """The colour that normalises to zero."""
        return [float(min(255, max(0, round(255 * value)))) for value in self.mean]

    def means_and_scales(self) -> tuple[np.ndarray, np.ndarray]:
        mean, std = ((255 * np.array(values)).astype(np.float32) for values in (self.mean, self.std))
        return mean, 1 / std

    @property
    def normalisation(self) -> Normalisation | None:
        mean, scale = (tuple(values.tolist()) for values in self.means_and_scales())
        return None if self.dtype == "uint8" else Normalisation(mean, scale, self.dtype)

    def fitted(self, fit: str, fill: Channels = 0, resize: Size | None = None) -> "Output":
        """With the user's `fit=`, `fill=` and `resize=`."""
        frame = self.size if resize is None else height_and_width("resize", resize)
        if frame[0] < self.size[0] or frame[1] < self.size[1]:
            raise ValueError(f"resize must be at least as large as size, {self.size}, not {resize!r}")
        colour = tuple(round(number_in("fill", level, 0, 255)) for level in _per_channel("fill", fill))
        return dataclasses.replace(
            self, fit=Fit(one_of("fit", fit, FITS), None if frame == self.size else frame), fill=colour
        )

    def centre_cropped(self) -> "Output":
        """With the usual margin of evaluation: 224 pixels of 256."""
        return self.fitted("crop", resize=(round(self.size[0] * 256 / 224), round(self.size[1] * 256 / 224)))


def checked_output(size: Size, dtype: Any, mean: Channels, std: Channels, interpolation: str = "bilinear") -> Output:
    try:
        name = dtype if dtype is None else jnp.dtype(dtype).name
    except TypeError:
        name = dtype
    means, deviations = _per_channel("mean", mean), _per_channel("std", std)
    if not all(abs(value) <= 1 for value in means):
        raise ValueError(f"mean is on a scale from 0 to 1, so {mean!r} is too large. Divide it and std by 255")
    if not all(0 < value < np.inf for value in deviations):
        raise ValueError(f"std must be positive, not {std!r}")
    return Output(
        height_and_width("size", size),
        one_of("dtype", name, _DALI_TYPES),
        means,
        deviations,
        one_of("interpolation", interpolation, _DALI_FILTERS),
    )


def height_and_width(name: str, size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"{name} must be an integer or (height, width), not {size!r}")
    return whole_number(name, sides[0], 1, 2**15), whole_number(name, sides[1], 1, 2**15)


def _per_channel(name: str, value: Channels) -> tuple[float, ...]:
    try:
        return tuple(np.broadcast_to(np.asarray(value, float), 3).tolist())
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be one number, or three for red, green and blue, not {value!r}") from None
