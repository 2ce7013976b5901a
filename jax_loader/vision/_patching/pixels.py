"""Decodes and resizes one image, to the pixels that torchvision gives, and cuts it into patches."""

import dataclasses
from typing import Any

import numpy as np

from jax_loader._base.limits import limits
from jax_loader._images.header import with_end_marker
from jax_loader._images.many_headers import plain_jpeg_headers
from jax_loader._images.pillow import Image
from jax_loader._images.recoding import decoded_whole
from jax_loader._native.library import decodes_jpegs, is_built, spans_of
from jax_loader.vision._output import Output
from jax_loader.vision._resample import jobs_of_jpegs, jobs_of_pixels, levels, resample
from jax_loader.vision._size import size


def upright_size(image: bytes | np.ndarray) -> tuple[int, int]:
    """From a file's header. It raises `BadRecord` for an image that is past the limit."""
    if (header := _plain_header(image)) is None:
        return size(image)
    height, width = header["sides"][0].tolist()
    return (width, height) if header["orientation"][0] > 4 else (height, width)


def resized(image: bytes | np.ndarray, output: Output, dtype: np.dtype[Any]) -> np.ndarray:
    """The upright image at the output's size, normalised."""
    if isinstance(image, bytes) and (header := _plain_header(image)) is not None and decodes_jpegs():
        image = image if header["ended"][0] else with_end_marker(image)
        jobs = jobs_of_jpegs(spans_of([image]), header)
    else:
        image = np.ascontiguousarray(decoded_whole(image, upright=True) if isinstance(image, bytes) else image)
        if not is_built():
            small = Image.fromarray(image).resize(output.size[::-1], Image.Resampling[output.interpolation.upper()])
            return levels(output)[np.asarray(small), np.arange(3)].view(dtype)
        jobs = jobs_of_pixels([image])
    height, width = jobs["sides"][0, 0].tolist()
    if height != output.size[0] and width != output.size[1]:
        # The kernel resizes the height first, and torchvision the width. A filter that overshoots tells them apart.
        narrow = np.empty((1, 1, height, output.size[1], 3), np.uint8)
        resample(jobs, dataclasses.replace(output, size=narrow.shape[2:4], dtype="uint8"), narrow, as_torch=True)
        jobs = jobs_of_pixels(narrow[0])
    resample(jobs, output, out := np.empty((1, 1, *output.size, 3), dtype), as_torch=True)
    return out[0, 0]  # type: ignore[no-any-return]


def cut(pixels: np.ndarray, side: int, merge: int, frames: int, channels_first: bool, out: np.ndarray) -> None:
    """Fills `out` with the patches: cell by cell, and within a cell row by row."""
    rows, columns = pixels.shape[0] // (side * merge), pixels.shape[1] // (side * merge)
    squares = pixels.reshape(rows, merge, side, columns, merge, side, 3).transpose(0, 3, 1, 4, 2, 5, 6)
    if channels_first:
        by_frame = np.moveaxis(out.reshape(*squares.shape[:4], 3, frames, side, side), (5, 4), (0, 7))
    else:
        by_frame = np.moveaxis(out.reshape(*squares.shape[:4], frames, side, side, 3), 4, 0)
    by_frame[:] = squares


def _plain_header(image: bytes | np.ndarray) -> np.ndarray | None:
    if not isinstance(image, bytes) or not is_built():
        return None
    header = plain_jpeg_headers(spans_of([image]))
    return header if 0 < header["sides"].prod() <= limits.image_pixels else None
