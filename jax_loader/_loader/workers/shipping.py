"""Pickles the source for its one trip to the workers, where cloudpickle alone would send too little or too much."""

import functools
import linecache
import marshal
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_loader._base.meter import Meter
from jax_loader._base.pool.messages import Frames, dumps
from jax_loader._loader.workers.mapped_files import MappedFiles
from jax_loader._loader.workers.registrations import registrations, repeat


def shipped(load: Callable[[Meter], Any]) -> Frames:
    """The source for a `Server`."""
    load = functools.partial(_loaded, registrations(), load)
    try:
        return dumps(load, functools.partial(_reduced, functools.cache(linecache.getlines), MappedFiles()))
    except Exception as error:
        raise TypeError(
            f"workers= sends the source and the transform to other processes, and they cannot be pickled: {error}. "
            "Leave open files, connections and locks out in __getstate__, and open them on first use"
        ) from error


def _loaded(registered: list[Frames], load: Callable[[Meter], Any], meter: Meter) -> Any:
    repeat(registered)
    return load(meter)


def _reduced(lines_of: Callable[[str], list[str]], files: MappedFiles, value: Any) -> Any:
    if isinstance(value, types.CodeType):
        return _code, (marshal.dumps(value), lines_of(value.co_filename))
    return files.reduced(value) if type(value) in (np.ndarray, np.memmap) else None


def _code(data: bytes, lines: list[str]) -> types.CodeType:
    """With its file's name and text, which tracebacks and DALI's conversion of `if` need. A notebook has no file."""
    code: types.CodeType = marshal.loads(data)
    if lines:
        linecache.cache[code.co_filename] = 0, None, lines, code.co_filename
    return code
