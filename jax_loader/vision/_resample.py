"""Runs `_resample.c` on host threads. On a CPU, DALI's own resize takes as long as its decoder."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_loader._base.columns import empty_aligned
from jax_loader._base.errors import BadRecord
from jax_loader._base.reporting import warn
from jax_loader._base.threads import Workers
from jax_loader.vision._output import Output
from jax_loader.vision._resample_files import library_path

_IMAGE = np.dtype([("pixels", np.uint64), ("sides", np.int64, 2), ("mirror", np.int64), ("window", np.float64, 4)])
_PLAIN = False  # Tests set it, to run the code for CPUs without AVX2.
_PIXELS_PER_TASK = 1 << 19  # Of output. It is about a millisecond's work.


class _Target(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("height", "width", "cubic", "plain", "item_size")),
        ("table", ctypes.c_void_p),
    )


def is_built() -> bool:
    try:
        _kernel()
    except OSError as error:
        warn(
            f"jax_loader's resampler cannot be loaded ({error}), so DALI resizes, which is slower and rounds "
            "differently. Install jax_loader again with pip, which compiles it"
        )
        return False
    return True


def resampled(output: Output, images: Any, workers: Workers, *, flips: Any = None, windows: Any = None) -> np.ndarray:
    """One batch from DALI's ragged uint8 `images`. `windows` holds the top, left, bottom and right to keep of each."""
    jobs = _jobs(images, flips, windows)
    batch = empty_aligned((len(jobs), *output.size, 3), jnp.dtype(output.dtype))
    table = _table(output)
    target = _Target(*output.size, output.interpolation == "bicubic", _PLAIN, batch.itemsize, table.ctypes.data)
    rows = max(1, _PIXELS_PER_TASK // (output.size[0] * output.size[1]))

    def work(first: int) -> None:
        # Through this closure, a thread keeps every buffer alive even if its caller is interrupted.
        _ = images, table
        own = jobs[first : first + rows]
        if not _kernel()(own.ctypes.data, len(own), ctypes.addressof(target), batch[first:].ctypes.data):
            raise MemoryError("There is no memory left to resize an image")

    workers.map(work, range(0, len(jobs), rows))
    return batch


def _jobs(images: Any, flips: Any, windows: Any) -> np.ndarray:
    """The kernel trusts these, so they are checked here."""
    shapes = np.array(images.shape())
    assert images.dtype.name == "UINT8" and shapes.shape[1] == 3 and (shapes[:, 2] == 3).all()
    jobs = np.zeros(len(shapes), _IMAGE)
    jobs["pixels"] = [image.data_ptr() for image in images]
    jobs["sides"] = sides = shapes[:, :2]
    jobs["mirror"] = 0 if flips is None else flips.as_array()
    window = jobs["window"]
    if windows is None:
        window[:, 2:] = sides
    else:
        window[:] = windows.as_array().clip(0, np.tile(sides, 2))
    if not (window[:, :2] < window[:, 2:]).all():
        raise BadRecord("the part of the image to resize has no pixels")
    return jobs


@functools.cache
def _kernel() -> Callable[..., int]:
    kernel = ctypes.CDLL(str(library_path())).resample  # Its calls release the GIL.
    kernel.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p
    return kernel


@functools.lru_cache(maxsize=16)
def _table(output: Output) -> np.ndarray:
    """How to normalise, in the form that the kernel's `Target` describes."""
    mean, std = ((255 * np.array(values)).astype(np.float32) for values in (output.mean, output.std))
    if output.dtype in ("float32", "uint8"):
        return np.tile([mean, 1 / std], output.size[1])
    return ((np.arange(256, dtype=np.float32) - mean[:, None]) * (1 / std[:, None])).astype(jnp.dtype(output.dtype))
