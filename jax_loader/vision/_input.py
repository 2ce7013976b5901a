"""The first step of every image preset: encoded bytes or arrays become RGB on the loader's device."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_loader._base.columns import Column
from jax_loader._base.conversion import check_present, numbers
from jax_loader._base.errors import BadRecord, FieldError
from jax_loader._images.pillow import as_rgb
from jax_loader._transform.dali import fn
from jax_loader._transform.presets import interval, number_in, on_device
from jax_loader._transform.tracing import as_picture, decoder_device, field_kind, prepared


def decoded(node: Any, *, upright: bool = True) -> Any:
    if field_kind(node) == "bytes":
        return fn.decoders.image(node, device=decoder_device(), adjust_orientation=upright)
    return on_device(fn.reshape(prepared(as_picture(node), _as_rgb, "number"), layout="HWC"))


@dataclass(frozen=True)
class RandomCrop:
    """A window of random area and shape, and whether to mirror it."""

    scale: tuple[float, float]
    ratio: tuple[float, float]
    flip: float

    def of(self, node: Any) -> Any:
        if field_kind(node) != "bytes":
            return self.of_decoded(decoded(node))
        # Only the window is decoded.
        return fn.decoders.image_random_crop(node, device=decoder_device(), **self._arguments())

    def of_decoded(self, image: Any) -> Any:
        start, shape = self.window(image.shape())
        return fn.slice(image, start=start, shape=shape, axes=(0, 1))

    def window(self, shape: Any) -> Any:
        return tuple(fn.random_crop_generator(shape, **self._arguments()))

    def flips(self) -> Any:
        return fn.random.coin_flip(probability=self.flip)

    def _arguments(self) -> dict[str, Any]:
        return {"random_area": self.scale, "random_aspect_ratio": self.ratio}


def checked_crop(scale: Any, ratio: Any, flip: Any) -> RandomCrop:
    return RandomCrop(interval("scale", scale, 1), interval("ratio", ratio, 1000), chance_of_flip(flip))


def chance_of_flip(flip: Any) -> float:
    return 0.5 if flip is True else number_in("flip", flip, 0, 1)


def _as_rgb(name: str, column: Column) -> Column:
    if not isinstance(column, list):
        return _three_channels(name, np.asarray(column), 1)
    check_present(name, column)
    # A Pillow image, as Hugging Face and torchvision datasets give, may hold palette indices or CMYK.
    images = [as_rgb(image) if hasattr(image, "getbands") else image for image in column]
    return [_three_channels(name, numbers(name, image), 0) for image in images]


def _three_channels(name: str, pixels: np.ndarray, leading: int) -> np.ndarray:
    shape = pixels.shape[leading:]
    if pixels.dtype != np.uint8 or len(shape) not in (2, 3) or shape[2:] not in ((), (1,), (2,), (3,), (4,)):
        raise FieldError(
            f"The field {name!r} holds {pixels.dtype} arrays of shape {shape}. An image must be encoded bytes, or "
            "uint8 of shape (height, width) or (height, width, 1 to 4 channels). Convert it with .map"
        )
    if 0 in shape:
        raise BadRecord(f"its {name!r} has the shape {shape}, so it has no pixels")
    pixels = pixels if shape[2:] else pixels[..., None]
    return pixels[..., :3] if pixels.shape[-1] >= 3 else np.concatenate([pixels[..., :1]] * 3, axis=-1)
