"""Loads the compiled library. Its functions release the GIL, but for `locate_buffers`."""

import ctypes
import functools
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.reporting import warn
from jax_loader._base.threads import Lock
from jax_loader._native.paths import library_path

_LIBJPEG = (
    *("std_error", "CreateDecompress", "mem_src", "read_header", "start_decompress"),
    *("crop_scanline", "skip_scanlines", "read_scanlines", "destroy_decompress"),
)
_linking = Lock()


@functools.cache
def library() -> Any:
    loaded: Any = ctypes.CDLL(str(library_path()))
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    loaded.render.argtypes = pointer, number, number, pointer
    loaded.normalise.argtypes = pointer, pointer, pointer
    loaded.mel_power.argtypes = pointer, pointer, number, number, number, pointer
    loaded.mean_square.argtypes, loaded.mean_square.restype = (pointer, number), ctypes.c_double
    loaded.add_noise.argtypes = pointer, number, pointer, number, ctypes.c_float, pointer
    loaded.read_jpeg_headers.argtypes = pointer, number, pointer
    loaded.locate_buffers = ctypes.PYFUNCTYPE(None, ctypes.py_object, number, pointer)(("locate_buffers", loaded))
    return loaded


@functools.cache
def is_built() -> bool:
    """It warns once. DALI resets Python's own record of warnings as it traces."""
    try:
        library()
    except OSError as error:
        warn(
            f"jax_loader's C library cannot be loaded ({error}), so images and sounds load more slowly and round "
            "differently. Install jax_loader again with pip, which compiles it"
        )
        return False
    return True


def decodes_jpegs() -> bool:
    with _linking:
        linked = _link_libjpeg()
    if not linked:
        warn(
            "This Pillow does not use libjpeg-turbo as a shared library, so DALI decodes JPEGs, more slowly and never "
            "reduced. Run: pip install --force-reinstall --only-binary pillow pillow"
        )
    return linked


@functools.cache
def _link_libjpeg() -> bool:
    from PIL import _imaging

    pillow = ctypes.CDLL(_imaging.__file__)  # A name is also looked for in the libraries that it needs.
    found = [ctypes.cast(getattr(pillow, f"jpeg_{name}", 0), ctypes.c_void_p) for name in _LIBJPEG]
    return all(found) and bool(library().use_libjpeg((ctypes.c_void_p * len(found))(*found)))


def spans_of(buffers: list[Any]) -> Indices:
    """A row for each buffer, with its address and its size. They hold for as long as the caller keeps the buffers."""
    spans = np.empty((len(buffers), 2), np.int64)
    library().locate_buffers(buffers, len(buffers), spans.ctypes.data)
    return spans
