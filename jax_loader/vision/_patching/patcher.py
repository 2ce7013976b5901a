"""The settings of `jl.vision.patches`, and the patches that they give."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jax_loader._base.checks import whole_number
from jax_loader._base.columns import MISSING, kind_of
from jax_loader._base.deferred import Block, DeferredArray
from jax_loader._base.errors import BadRecord, FieldError, Origin
from jax_loader._images.arrays import is_pixels, rgb_pixels
from jax_loader._nodes.chat.images import Patcher
from jax_loader._nodes.chat.patched import Patched
from jax_loader._plan.facts import ImageFacts
from jax_loader._plan.node import Node
from jax_loader.vision._output import MEAN, STD, Channels, Output, checked_output
from jax_loader.vision._patching.grids import largest_grid, nearest_grid
from jax_loader.vision._patching.pixels import cut, resized, upright_size


def patches(
    size: int,
    *,
    max_patches: int = 256,
    min_patches: int | None = None,
    upscale: bool = False,
    merge: int = 1,
    frames: int = 1,
    channels_first: bool = False,
    interpolation: Literal["bilinear", "bicubic"] = "bicubic",
    mean: Channels = MEAN,
    std: Channels = STD,
    dtype: Any = "float32",
    field: str = "image",
) -> Patcher:
    """Cuts each image into square patches at its own aspect ratio. Pass it to `Source.map`, or to `Source.chat`.

    It gives `patches`, with one flat row for each patch, and `grid`, with each image's height and width in patches.
    `pack` and `pad` plan from the images' headers, and a host decodes only the images of its own rows.

    To crop one part out of a large array, use `Source.patches` instead.

    Args:
        size: The side of a patch, in pixels.
        max_patches: A larger image is shrunk to at most so many patches.
        min_patches: A smaller image is enlarged to at least so many. By default, those of one token.
        upscale: Scales every image to as many patches as `max_patches` allows, as SigLIP 2 does.
        merge: One token stands for a square of `merge` by `merge` patches, which follow each other in `patches`.
        frames: Repeats each patch so many times, for an encoder that also takes video.
        channels_first: A patch is ordered by channel, frame, row and column. Otherwise the channel comes last.
        interpolation: The filter, which is antialiased.
        mean: For each channel, on a scale from 0 to 1.
        std: Likewise.
        dtype: `"float32"`, `"bfloat16"` or `"float16"`; or `"uint8"`, which is not normalised.
        field: The image that `map` replaces. `chat` has `images=` instead.

    Example:
        >>> photos = jl.read_images("data/train").map(jl.vision.patches(16, max_patches=64))
        >>> row = photos.pack(256, max_segments=8)[0]
        >>> row["patches"].shape, row["grid"].shape
        ((256, 768), (8, 2))
    """
    size, merge = whole_number("size", size, 1, 2**10), whole_number("merge", merge, 1, 2**5)
    most = whole_number("max_patches", max_patches, merge**2, 2**24)
    fewest = merge**2 if min_patches is None else whole_number("min_patches", min_patches, merge**2, most)
    if upscale and min_patches is not None:
        raise ValueError("upscale=True scales every image to max_patches, so it takes no min_patches")
    output = dataclasses.replace(checked_output(size, dtype, mean, std, interpolation), may_reduce=False)
    cells = -(-fewest // merge**2), most // merge**2
    return _Patcher(size, merge, *cells, upscale, whole_number("frames", frames, 1, 64), channels_first, output, field)


@dataclasses.dataclass(frozen=True)
class _Patcher(Patcher):
    side: int
    merge: int
    fewest_cells: int
    most_cells: int
    upscale: bool
    frames: int
    channels_first: bool
    output: Output
    field: str

    def as_step(self, upstream: Node) -> Node:
        return Patched(upstream, self, self.field)

    def facts(self) -> ImageFacts:
        return ImageFacts("patches", self.merge**2)

    def signature(self) -> str:
        cells = f"{'upscaled' if self.upscale else self.fewest_cells} to {self.most_cells}"
        return f"patches({self.side}, merge={self.merge}, {cells})"

    def planned(self, images: Sequence[Any], origin: Origin) -> tuple[DeferredArray, np.ndarray]:
        images = list(map(_checked, images))
        grids = [self._grid(*upright_size(image)) for image in images]
        blocks = [
            Block(rows * columns, functools.partial(self._write, image, rows, columns))
            for image, (rows, columns) in zip(images, grids, strict=True)
        ]
        made = DeferredArray(blocks, (self.frames * self.side**2 * 3,), jnp.dtype(self.output.dtype), origin)
        return made, np.array(grids, np.int32).reshape(-1, 2)

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        cell = self.side * self.merge
        if self.upscale:
            rows, columns = largest_grid(height, width, cell, self.most_cells)
        else:
            rows, columns = nearest_grid(height, width, cell, self.fewest_cells, self.most_cells)
        return rows * self.merge, columns * self.merge

    def _write(self, image: bytes | np.ndarray, rows: int, columns: int, out: np.ndarray) -> None:
        output = dataclasses.replace(self.output, size=(rows * self.side, columns * self.side))
        cut(resized(image, output, out.dtype), self.side, self.merge, self.frames, self.channels_first, out)


def _checked(image: Any) -> bytes | np.ndarray:
    """A file's bytes, or RGB pixels."""
    if image is None or image is MISSING:
        raise BadRecord("its image is missing or null. Drop it with .filter")
    if isinstance(image, str | os.PathLike):
        raise FieldError(
            f"An image must be a file's bytes or an array of pixels, not the name {image!r:.80}. "
            "Have the reader fetch the files, as with read_manifest(files=), or read them in .map"
        )
    if kind_of(image) == "bytes":
        return bytes(image)
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and not is_pixels(image):
        return image.tobytes()
    return rgb_pixels("image", image)
