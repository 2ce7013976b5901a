"""Calls `_native/render.c`. On a CPU, DALI's own resize takes as long as its decoder.

A *job* tells the kernel where an image's pixels or its JPEG file lie, and which window of it to resize. The kernel
trusts its jobs, so they are made and checked here.
"""

import ctypes
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import BadRecord, FieldError, damaged, suspecting
from jax_loader._native.library import library
from jax_loader.vision._output import Output

_JOB = np.dtype(
    [
        *(("address", "u8"), ("file_size", "i8"), ("orientation", "i8")),
        *(("sides", "i8", 2), ("stride", "i8"), ("mirror", "i8"), ("window", "f8", 4)),
    ]
)
_PLAIN = False  # Tests set it, to run the code for CPUs without AVX2.
_NO_PIXELS = "the part of the image to resize has no pixels"
_NO_MEMORY = 1


class _Target(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("height", "width", "cubic", "cut", "plain", "item_size")),
        ("table", ctypes.c_void_p),
    )


class _Failure(ctypes.Structure):
    _fields_ = ("row", ctypes.c_int64), ("message", ctypes.c_char * 200)


def _jobs_at(addresses: np.ndarray, sides: np.ndarray) -> np.ndarray:
    jobs = np.zeros(addresses.shape, _JOB)
    jobs["address"], jobs["sides"], jobs["stride"], jobs["window"][..., 2:] = addresses, sides, 3 * sides[..., 1], sides
    return jobs


def jobs_of_jpegs(spans: Indices, headers: np.ndarray) -> np.ndarray:
    """For the whole of each plain JPEG, upright, with a row for each."""
    sides = np.where(headers["orientation"][:, None] > 4, headers["sides"][:, ::-1], headers["sides"])
    jobs = _jobs_at(spans[:, 0], sides)
    jobs["file_size"], jobs["orientation"] = spans[:, 1], headers["orientation"]
    return jobs[:, None]


def jobs_of(images: Any) -> np.ndarray:
    """For the whole of each of DALI's ragged images, with a row for each and a column for each frame."""
    shapes = np.array(images.shape())
    if images.dtype.name != "UINT8" or shapes.shape[1] not in (3, 4) or (shapes[:, -1] != 3).any():
        found = f"{images.dtype.name.lower()} of shape {tuple(shapes[(shapes[:, -1] != 3).argmax()].tolist())}"
        raise FieldError(f"An image to resize must be uint8 RGB, of shape (height, width, 3), not {found}")
    sides = shapes[:, None, -3:-1]
    if not sides.all():
        raise BadRecord(_NO_PIXELS)
    frames = np.arange(shapes[:, 0].min() if shapes.shape[1] == 4 else 1)
    return _jobs_at(np.array([[image.data_ptr()] for image in images]) + frames * 3 * sides.prod(2), sides)


def job_of_pixels(pixels: np.ndarray) -> np.ndarray:
    """For the whole of one uint8 RGB image, whose rows may have gaps between them."""
    assert pixels.dtype == np.uint8 and pixels.shape[2:] == (3,) and pixels.strides[1:] == (3, 1)
    job = _jobs_at(np.array([[pixels.ctypes.data]]), np.array(pixels.shape[:2]))
    job["stride"] = pixels.strides[0]
    return job


def within(jobs: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """The jobs for these tops, lefts, bottoms and rights."""
    jobs = jobs.copy()
    jobs["window"] = window = np.clip(corners, 0, np.tile(jobs["sides"], 2))
    if not (window[..., :2] < window[..., 2:]).all():
        raise BadRecord(_NO_PIXELS)
    return jobs


def resample(jobs: np.ndarray, output: Output, out: np.ndarray, *, cut: bool = False) -> None:
    """Fills `out`, with normalised values unless it is uint8. It releases the GIL.

    Pixels around a window count towards its edge, unless it is whole pixels that are `cut` out first.
    """
    assert jobs.flags.c_contiguous and out[:1].flags.c_contiguous and out.shape == (*jobs.shape, *output.size, 3)
    target, failure = ctypes.byref(_target(output, out.itemsize, cut, _PLAIN)), _Failure()
    rows = out.ctypes.data, out.strides[0]
    if (status := library().render(jobs.ctypes.data, *jobs.shape, target, *rows, ctypes.byref(failure))) == _NO_MEMORY:
        raise MemoryError("There is no memory left to decode or resize an image")
    if status:
        with suspecting(failure.row):
            raise damaged("JPEG", failure.message.decode() or "it is not as large as its header says")


def normalise(pixels: np.ndarray, output: Output, out: np.ndarray) -> None:
    """For one uint8 image. To float32, this is five times as fast as a lookup in `levels`."""
    assert pixels.flags.c_contiguous and out.flags.c_contiguous and pixels.shape == out.shape == (*output.size, 3)
    target = _target(output, out.itemsize, False, _PLAIN)
    library().normalise(pixels.ctypes.data, ctypes.addressof(target), out.ctypes.data)


def _means_and_scales(output: Output) -> tuple[np.ndarray, np.ndarray]:
    mean, std = ((255 * np.array(values)).astype(np.float32) for values in (output.mean, output.std))
    return mean, 1 / std


@functools.lru_cache(maxsize=16)
def levels(output: Output) -> np.ndarray:
    """What each of the 256 levels becomes in each channel. Floats of 16 bits are given as their bits."""
    (mean, scale), raw = _means_and_scales(output), np.arange(256, dtype=np.float32)[:, None].repeat(3, 1)
    values = (raw if output.dtype == "uint8" else (raw - mean) * scale).astype(jnp.dtype(output.dtype))
    return values.view(np.uint16) if values.itemsize == 2 else values


@functools.lru_cache(maxsize=16)
def _target(output: Output, item_size: int, cut: bool, plain: bool) -> _Target:
    """The size, and how to normalise, as the kernel's `Target` describes."""
    table = np.tile(_means_and_scales(output), output.size[1]) if item_size == 4 else levels(output).T.copy()
    target = _Target(*output.size, output.interpolation == "bicubic", cut, plain, item_size, table.ctypes.data)
    target.keeps_alive = table
    return target
