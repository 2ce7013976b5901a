"""One row's arrays as a Pillow image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_loader._base.markup import printable

_SIDE = 160
_MOST_FRAMES = 4
_STRIP = (960, 18)
# Paul Tol's bright scheme, which colour-blind readers can tell apart.
_COLOURS = np.array(
    [(68, 119, 170), (238, 102, 119), (34, 136, 51), (204, 187, 68), (102, 204, 238), (170, 51, 119)], np.uint8
)


def photo(pixels: np.ndarray, mask: np.ndarray | None = None, *, large: bool = False) -> Any:
    """`pixels` is uint8, with channels last. Views and video frames are put side by side."""
    from PIL import Image

    frames = pixels.reshape(-1, *pixels.shape[-3:])
    frames = frames[np.unique(np.linspace(0, len(frames) - 1, _MOST_FRAMES).round().astype(int))]
    frames = frames[..., :3] if frames.shape[-1] >= 3 else frames[..., :1].repeat(3, -1)
    if mask is not None:
        frames = np.where((mask != 0)[..., None], frames // 2 + _COLOURS[mask % len(_COLOURS)] // 2, frames)
    scale = _SIDE * (1.5 if large else 1) / max(frames.shape[1:3])
    joined = Image.fromarray(np.concatenate(list(frames), axis=1))
    method = Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.BICUBIC
    return joined.resize((max(1, round(joined.width * scale)), max(1, round(joined.height * scale))), method)


def with_boxes(image: Any, boxes: np.ndarray, labels: Sequence[int], names: Sequence[str]) -> Any:
    """Boxes are left, top, right and bottom, as fractions of the image."""
    from PIL import ImageDraw

    pen = ImageDraw.Draw(image)
    for box, label, name in zip(np.nan_to_num(boxes).clip(0, 1), labels, names, strict=True):
        (left, right), (top, bottom) = sorted(box[::2] * (image.width - 1)), sorted(box[1::2] * (image.height - 1))
        colour = tuple(_COLOURS[label % len(_COLOURS)].tolist())
        pen.rectangle((left, top, right, bottom), outline=colour, width=2)
        pen.rectangle(pen.textbbox((left + 2, top), printable(name)), fill=colour)
        pen.text((left + 2, top), printable(name), fill="white")
    return image


def spectrogram(features: np.ndarray) -> Any:
    """Time runs to the right, and pitch upwards."""
    from PIL import Image, ImageOps

    levels = Image.fromarray(stretched(features).T[::-1]).resize((240, 100), Image.Resampling.NEAREST)
    return ImageOps.colorize(levels, "#000004", "#fcfdbf", "#b73779")


def segments(ids: np.ndarray) -> Any:
    from PIL import Image

    colours = np.where((ids > 0)[:, None], _COLOURS[(ids - 1) % len(_COLOURS)], np.uint8(221))
    return Image.fromarray(colours[None]).resize(_STRIP, Image.Resampling.NEAREST)


def stretched(values: np.ndarray) -> np.ndarray:
    """uint8 that spans the range of the finite values."""
    values = values.astype(np.float32)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    return (np.nan_to_num((values - low) / (high - low or 1)).clip(0, 1) * 255).round().astype(np.uint8)
