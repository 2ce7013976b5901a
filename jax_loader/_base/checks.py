"""Checks on users' arguments, and that an optional dependency is installed."""

import functools
import importlib
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def whole_number(name: str, value: Any, least: int = 0, most: int = 2**62) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    if number > most:
        raise ValueError(f"{name} must be at most {most:,}, not {number:,}")
    return number


def one_of(name: str, value: Any, choices: Collection[str], hint: str = "") -> str:
    if not isinstance(value, str) or value not in choices:
        message = f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}"
        raise ValueError(f"{message}. {hint}" if hint else message)
    return value


def skips_bad_records(on_error: Any) -> bool:
    """Checks the `on_error` of a pass over the records, whose choices are not those of `compiled`."""
    hint = f'To leave bad records out, pass "skip". {on_error!r} belongs to compiled(on_error=)'
    return one_of("on_error", on_error, ("raise", "skip"), hint if on_error in ("mask", "replace") else "") == "skip"


def field_names(name: str, value: Any) -> tuple[str, ...]:
    """From one name, or several."""
    names = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(item, str) for item in names):
        raise TypeError(f"{name} takes field names as strings, not {value!r}")
    return names


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}")
    return value


def name_of(fn: Any) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Imports `module`, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module}, which comes with the '{extra}' extra. "
            f'In the jax_loader folder, run: pip install ".[{extra}]"'
        ) from error


class LazyModule:
    """Stands for a module, and imports it with `importer` only when an attribute is needed."""

    def __init__(self, name: str, importer: Callable[[str], Any] = importlib.import_module) -> None:
        self.load = functools.partial(importer, name)
        self._loaded = functools.cache(self.load)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that inspect a module's globals ask for these.
            raise AttributeError(name)
        return getattr(self._loaded(), name)


def record_numbers(name: str, value: Any, length: int, *, from_end: bool = False) -> NDArray[np.int64]:
    """A new array of indices into `length` records. With `from_end`, negative ones count back, as in NumPy."""
    array = np.asarray(value)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a flat array or list of integers, not {array.dtype} of shape {array.shape}")
    if (outside := np.flatnonzero((array < -length * from_end) | (array >= length))).size:
        at = outside[0]
        raise IndexError(f"{name}[{at}] is {array[at]}, and the source has the records 0 to {length - 1:,}")
    return array.astype(np.int64) % max(length, 1)
