"""Calls `_native/render.c`. On a CPU, DALI's own resize takes as long as its decoder.

A *job* tells the kernel where an image's pixels or its JPEG file lie, and which window of it to resize. The kernel
trusts its jobs, so they are made and checked here.
"""

import ctypes
import functools
from collections.abc import Sequence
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
        *(("target", "u8"), ("out", "u8"), ("box", "i8", 4)),
    ]
)
_PLAIN = False  # Tests set it, to run the code for CPUs without AVX2.
_NO_PIXELS = "the part of the image to resize has no pixels"
_NO_MEMORY = 1


class Target(ctypes.Structure):
    """What the kernel makes of a job. It must outlive the jobs that are aimed at it."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("height", "width", "cubic", "cut", "may_reduce", "plain", "as_torch")),
        *(("item_size", ctypes.c_int64), ("table", ctypes.c_void_p), ("border", ctypes.c_void_p)),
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


def jobs_of_pixels(images: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """For the whole of each uint8 RGB image, with a row for each. Their lines may have gaps between them."""
    if isinstance(images, np.ndarray):
        addresses, each = images.ctypes.data + images.strides[0] * np.arange(len(images)), [images[0]]
    else:
        addresses, each = np.array([image.ctypes.data for image in images]), list(images)
    assert all(it.dtype == np.uint8 and it.shape[2:] == (3,) and has_packed_lines(it) for it in each)
    jobs = _jobs_at(addresses, np.array([image.shape[:2] for image in each]))
    jobs["stride"] = [image.strides[0] for image in each]
    return jobs[:, None]


def has_packed_lines(pixels: np.ndarray) -> bool:
    return pixels.flags.c_contiguous or pixels.strides[-2:] == (3, 1)


def within(jobs: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """The jobs for these tops, lefts, bottoms and rights."""
    jobs = jobs.copy()
    jobs["window"] = window = np.clip(corners, 0, np.tile(jobs["sides"], 2))
    if not (window[..., :2] < window[..., 2:]).all():
        raise BadRecord(_NO_PIXELS)
    return jobs


def aim(jobs: np.ndarray, target: Target, out: np.ndarray) -> np.ndarray:
    """Makes the jobs fill `out`. One with no `box` fills all of its result."""
    size, boxes = (target.height, target.width), jobs["box"]
    assert out.shape == (*jobs.shape, *size, 3) and out[:1].flags.c_contiguous and out.itemsize == target.item_size
    if not boxes.any():
        boxes[..., 2:] = size
    else:
        assert ((boxes[..., :2] >= 0) & (boxes[..., :2] < boxes[..., 2:]) & (boxes[..., 2:] <= size)).all()
    jobs["target"] = ctypes.addressof(target)
    jobs["out"] = (
        out.ctypes.data + np.arange(len(out))[:, None] * out.strides[0] + np.arange(out.shape[1]) * out.strides[1]
    )
    return jobs


def run_jobs(jobs: np.ndarray) -> None:
    """All jobs of a row must be of one image, which is decoded once. It releases the GIL."""
    assert jobs.flags.c_contiguous and jobs.dtype == _JOB
    failure = _Failure()
    if (status := library().render(jobs.ctypes.data, *jobs.shape, ctypes.byref(failure))) == _NO_MEMORY:
        raise MemoryError("There is no memory left to decode or resize an image")
    if status:
        with suspecting(failure.row):
            raise damaged("JPEG", failure.message.decode() or "it is not as large as its header says")


def resample(jobs: np.ndarray, output: Output, out: np.ndarray, *, as_torch: bool = False) -> None:
    """Fills `out`, with normalised values unless it is uint8. `as_torch` rounds the weights as PyTorch does."""
    target = _target(output, out.itemsize, False, _PLAIN, as_torch)
    run_jobs(aim(jobs, target, out))


def normalise(pixels: np.ndarray, target: Target, out: np.ndarray) -> None:
    """For one uint8 image. To float32, this is five times as fast as a lookup in `levels`."""
    assert pixels.flags.c_contiguous and out.flags.c_contiguous and out.itemsize == target.item_size
    assert pixels.shape == out.shape == (target.height, target.width, 3)
    library().normalise(pixels.ctypes.data, ctypes.addressof(target), out.ctypes.data)


@functools.lru_cache(maxsize=16)
def levels(output: Output) -> np.ndarray:
    """What each of the 256 levels becomes in each channel. Floats of 16 bits are given as their bits."""
    (mean, scale), raw = output.means_and_scales(), np.arange(256, dtype=np.float32)[:, None].repeat(3, 1)
    values = (raw if output.dtype == "uint8" else (raw - mean) * scale).astype(jnp.dtype(output.dtype))
    return values.view(np.uint16) if values.itemsize == 2 else values


def target_of(output: Output, item_size: int, *, cut: bool = False) -> Target:
    """Pixels around a window count towards its edge, unless it is whole pixels that are `cut` out first."""
    return _target(output, item_size, cut, _PLAIN)


@functools.lru_cache(maxsize=64)
def _target(output: Output, item_size: int, cut: bool, plain: bool, as_torch: bool = False) -> Target:
    table = np.tile(output.means_and_scales(), output.size[1]) if item_size == 4 else levels(output).T.copy()
    border = np.tile(np.array(output.fill, np.uint8), output.size[1])
    options = output.interpolation == "bicubic", cut, output.may_reduce, plain, as_torch, item_size
    target = Target(*output.size, *options, table.ctypes.data, border.ctypes.data)
    target.keeps_alive = table, border
    return target
