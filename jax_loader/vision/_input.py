"""The first step of every image preset: encoded bytes or arrays become RGB on the loader's device."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_loader._base.columns import Column, kind_of
from jax_loader._base.conversion import check_present
from jax_loader._base.errors import suspecting
from jax_loader._images import recoding
from jax_loader._images.arrays import rgb_pixels, three_channels
from jax_loader._transform.dali import dali, fn
from jax_loader._transform.presets import interval, number_in, on_device
from jax_loader._transform.recording import as_picture, decoder_device, field_kind, prepared, unconverted
from jax_loader.vision._geometry import Fit, Window

_SQUARE = 1 << 12  # The side of the square on which a window is drawn whose shape is relative to its image's.


@unconverted
def decoded(node: Any, *, upright: bool = True) -> Any:
    if field_kind(node) == "bytes":
        return fn.decoders.image(node, device=decoder_device(), adjust_orientation=upright)
    return on_device(
        fn.reshape(prepared(as_picture(node), functools.partial(_as_rgb, upright), "number"), layout="HWC")
    )


@dataclass(frozen=True)
class RandomCrop:
    """A window of random area and shape, and whether to mirror it."""

    scale: tuple[float, float]
    ratio: tuple[float, float]
    flip: float

    def decoded(self, encoded: Any) -> Any:
        """Decodes only the window, which is the one that `window` would draw."""
        return fn.decoders.image_random_crop(encoded, device=decoder_device(), **self._arguments())

    @unconverted
    def drawn(self, shape: Any, fit: Fit, *, cut: bool = False) -> Window | None:
        """Unless the window is to be stretched, `ratio` is relative to the image's own shape."""
        if fit.only_stretches:
            start, extent = self.window(shape)
            return Window(start, extent, "cut" if cut else "pixels")
        if self.scale == (1, 1):
            return None
        start, extent = self.window(dali.types.Constant([_SQUARE, _SQUARE, 3], device="cpu"))
        return Window(start / _SQUARE, extent / _SQUARE, "fractions")

    def window(self, shape: Any) -> Any:
        return tuple(fn.random_crop_generator(shape, **self._arguments()))

    def flips(self) -> Any:
        return fn.random.coin_flip(probability=self.flip)

    def _arguments(self) -> dict[str, Any]:
        return {"random_area": self.scale, "random_aspect_ratio": self.ratio}


def checked_crop(scale: Any, ratio: Any, flip: Any) -> RandomCrop:
    if isinstance(flip, bool | np.bool_) and flip:
        raise TypeError(
            "flip is a probability, so True is unclear. Pass flip=0.5 to flip half of the images, as flip=True did "
            "until now, or flip=1 to flip them all"
        )
    return RandomCrop(interval("scale", scale, 1), interval("ratio", ratio, 1000), number_in("flip", flip, 0, 1))


def _as_rgb(upright: bool, name: str, column: Column) -> Column:
    """For a field of arrays. Pillow decodes any files among them."""
    if not isinstance(column, list):
        return three_channels(name, np.asarray(column), 1)
    check_present(name, column)
    images = []
    for row, image in enumerate(column):
        with suspecting(row):
            images.append(
                recoding.decoded_whole(image, upright) if kind_of(image) == "bytes" else rgb_pixels(name, image)
            )
    return images
