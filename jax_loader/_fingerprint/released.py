"""How the second release named its stored passes, and where that name missed nothing, so that they still serve."""

import contextlib
import functools
import types
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_loader._fingerprint import libraries
from jax_loader._fingerprint.bytecode import uses_of
from jax_loader._fingerprint.members import cells_of, from_a_library, only_writes
from jax_loader._state.cursor import Outline


def outline_text(row: Outline) -> str:
    children = ", ".join(map(outline_text, row.children)) + "," * (len(row.children) == 1)
    return f"Outline(name={row.name!r}, steps={row.steps!r}, identity={row.identity!r}, children=({children}))"


def checksum_of(array: Any) -> int:
    checksum, step = 0, max(1, len(array) * 2**24 // max(array.nbytes, 1))
    for first in range(0, len(array), step):
        part = np.asarray(array[first : first + step])
        checksum = zlib.crc32(repr(part.tolist()).encode() if part.dtype.kind in "OT" else part.tobytes(), checksum)
    return checksum


def code_facts(value: Any, seen: set[int]) -> Iterator[Any]:
    """A function's code, and the constants and functions that it names."""
    if isinstance(value, int | float | str | bytes | np.generic | None):
        yield repr(value)
    elif isinstance(value, np.ndarray) and value.ndim and not value.dtype.hasobject:
        yield checksum_of(value)
    elif isinstance(value, set | frozenset):
        yield sorted(str(list(code_facts(item, seen))) for item in value)
    elif isinstance(value, tuple):
        yield from (fact for item in value for fact in code_facts(item, seen))
    elif isinstance(value, types.CodeType):
        yield from code_facts((value.co_code, value.co_names, value.co_consts), seen)
    elif isinstance(value, functools.partial):
        yield from code_facts((value.func, value.args, tuple(value.keywords.items())), seen)
    elif isinstance(fn := getattr(value, "__func__", value), types.FunctionType) and id(fn) not in seen:
        seen.add(id(fn))
        named = [fn.__globals__.get(name) for name in fn.__code__.co_names]
        for cell in fn.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is not bound yet.
                named.append(cell.cell_contents)
        # Libraries' functions are left out: they reach far, and into state that changes.
        own = [it for it in named if not callable(it) or getattr(it, "__module__", None) == fn.__module__]
        yield from code_facts(
            (fn.__code__, fn.__defaults__, tuple((fn.__kwdefaults__ or {}).items()), tuple(own)), seen
        )
    else:
        yield getattr(value, "__qualname__", type(value).__qualname__)


def is_covered(value: Any, seen: set[int]) -> bool:
    """Whether `code_facts` tells of every change to it."""
    if isinstance(value, tuple | set | frozenset):
        return all(is_covered(item, seen) for item in value)
    if not isinstance(value, types.FunctionType):
        is_array = isinstance(value, np.ndarray) and bool(value.ndim) and not value.dtype.hasobject
        is_library = isinstance(value, types.ModuleType) and libraries.is_library(value.__name__)
        return is_array or is_library or isinstance(value, int | float | str | bytes | np.generic | None)
    if id(value) in seen:
        return True
    seen.add(id(value))
    uses, cells = uses_of(value.__code__), cells_of(value)
    used = [(name, value.__globals__.get(name), paths) for name, paths in uses.globals.items()]
    for name, it, paths in [*used, *((name, it, uses.variables.get(name, ())) for name, it in cells.items())]:
        if it is None or from_a_library(it) or all(only_writes(it, path) for path in paths):
            continue
        is_named = name in cells or name in value.__code__.co_names or isinstance(it, types.ModuleType)
        if not (is_named and is_covered(it, seen)) or (callable(it) and it.__module__ != value.__module__):
            return False
    return is_covered((value.__defaults__, *(value.__kwdefaults__ or {}).values()), seen)
