"""Looks inside functions, classes and objects without running them."""

import argparse
import collections
import contextlib
import functools
import inspect
import types
from typing import Any

from jax_loader._fingerprint import libraries
from jax_loader._fingerprint.bytecode import APPENDED, ASSIGNED, Path, uses_of

_COLLECTORS, _ADDERS = (list, set, collections.deque), ("append", "extend", "add", "update", "appendleft")
NOT_FOR_RESULTS = ("__init__", "__new__", "__post_init__", "__repr__", "__del__", "__getstate__", "__setstate__")


def cells_of(fn: types.FunctionType) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not bound yet.
            cells[name] = cell.cell_contents
    return cells


def from_a_library(value: Any) -> bool:
    """Of functions and classes."""
    if type(value) is types.FunctionType:
        return libraries.is_library_file(value.__code__.co_filename)
    return isinstance(value, type | types.BuiltinFunctionType) and libraries.is_library(value.__module__)


def is_plain(value: Any) -> bool:
    """Whether its attributes are all in sight: it is a namespace, or a module, class or object of the user's."""
    if isinstance(value, types.ModuleType | types.SimpleNamespace | argparse.Namespace):
        return True
    return not libraries.is_library_class(value if isinstance(value, type) else type(value))


def only_writes(value: Any, path: Path) -> bool:
    """Whether this use is a counter's or a log's, and so decides no result."""
    if path[-1:] == (ASSIGNED,) or (value is open and path == (APPENDED,)):
        return True
    return isinstance(value, _COLLECTORS) and bool(path) and path[0] in _ADDERS


def function_in(member: Any) -> Any:
    """The code of a method or a property."""
    if isinstance(member, property | functools.cached_property):
        return member.fget if isinstance(member, property) else member.func
    return member if callable(member) and hasattr(type(member), "__get__") else None


def methods_of(kind: type) -> set[types.CodeType]:
    """Of the methods that the user wrote for it, less its constructor."""
    bases = [base for base in kind.__mro__ if not libraries.is_library_class(base)]
    members = [member for base in bases for name, member in vars(base).items() if name not in NOT_FOR_RESULTS]
    functions = [inspect.unwrap(function_in(member)) for member in members]
    return {fn.__code__ for fn in functions if type(fn) is types.FunctionType}


def paths_from_self(kind: type) -> list[Path]:
    methods = [code for code in methods_of(kind) if code.co_argcount]
    return [path for code in methods for path in uses_of(code).variables.get(code.co_varnames[0], ())]
