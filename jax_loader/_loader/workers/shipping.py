"""Pickles the source for its one trip to the workers, where cloudpickle alone would send too little or too much."""

import functools
import linecache
import marshal
import mmap
import os
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_loader._loader.workers.messages import Frames, dumps


def shipped(setup: Any) -> Frames:
    try:
        return dumps(setup, functools.partial(_reduced, functools.cache(linecache.getlines)))
    except Exception as error:
        raise TypeError(
            f"workers= sends the source and the transform to other processes, and they cannot be pickled: {error}. "
            "Leave open files, connections and locks out in __getstate__, and open them on first use"
        ) from error


def _reduced(lines_of: Callable[[str], list[str]], value: Any) -> Any:
    if isinstance(value, types.CodeType):
        return _code, (marshal.dumps(value), lines_of(value.co_filename))
    if type(value) in (np.ndarray, np.memmap) and (whole := _mapping_of(value)) is not None:
        start = whole.offset + value.ctypes.data - whole.ctypes.data
        return _mapped, (whole.filename, value.shape, value.dtype, start, value.strides)
    return None


def _code(data: bytes, lines: list[str]) -> types.CodeType:
    """With its file's name and text, which tracebacks and DALI's conversion of `if` need. A notebook has no file."""
    code: types.CodeType = marshal.loads(data)
    if lines:
        linecache.cache[code.co_filename] = 0, None, lines, code.co_filename
    return code


def _mapping_of(array: Any) -> Any:
    """The `np.memmap` that the array is a view of, if a worker can map it too. It may be far larger than memory."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    mapped = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) and array.mode != "c"
    return array if mapped and array.filename and os.path.exists(array.filename) else None


def _mapped(path: str, shape: tuple[int, ...], dtype: Any, start: int, strides: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), start, strides)
