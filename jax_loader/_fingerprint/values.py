"""Digests of functions and objects, equal in any process for the same program.

The user's code is followed to all that it uses: globals, closures, defaults, methods and its other modules. Where it
uses only some attributes of an object, only those count. An installed library goes by its name and version.
"""

import collections
import functools
import hashlib
import importlib
import importlib.util
import inspect
import pathlib
import re
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jax_loader._base.errors import LoaderError
from jax_loader._fingerprint import libraries
from jax_loader._fingerprint.arrays import array_digest, as_mapped
from jax_loader._fingerprint.bytecode import APPENDED, Item, Path, uses_of
from jax_loader._fingerprint.data import Data, Files, Unknown
from jax_loader._fingerprint.hashing import fingerprint
from jax_loader._fingerprint.members import (
    NOT_FOR_RESULTS,
    cells_of,
    from_a_library,
    function_in,
    is_plain,
    methods_of,
    only_writes,
    paths_from_self,
)

_ATOMS = frozenset([type(None), bool, int, float, complex, str, range, slice, type(...)])
_ABSENT = object()
_ITEMS_AT_ONCE, _FIELDS, _SMALL_BYTES = 4096, 64, 1 << 20


class Walker:
    """Makes digests, and notes what it met on the way.

    Attributes:
        files: Those whose names and sizes are in the digests. Their stamps and content are not.
        unknown: What may change a result without changing a digest, for people to read.
        has_code: Whether any of the user's functions was met.
        is_pure: Whether that code changes nothing, and uses only libraries that are known to read nothing.
    """

    def __init__(self) -> None:
        self.files: list[Files] = []
        self.unknown: list[str] = []
        self.has_code, self.is_pure = False, True
        self._mentions: dict[str, set[types.CodeType]] = collections.defaultdict(set)  # The users of each attribute.
        self._left_out: list[tuple[type, str, Any]] = []  # Attributes that their own class does not read.
        self._done: dict[Any, tuple[str, Any]] = {}  # It holds each value too, so that no id is used twice.

    def digest(self, value: Any) -> str:
        try:
            parts = [self._whole(value)]
            while used := [it for it in self._left_out if self._mentions[it[1]] - methods_of(it[0])]:
                self._left_out = [it for it in self._left_out if not any(it is own for own in used)]
                parts += [self._whole(member) for *_, member in used]
            return fingerprint(*parts)
        except RecursionError:
            return self._unknown("an object that is nested too deeply")
        except (LoaderError, MemoryError):
            raise
        except Exception as error:  # A proxy may fail at a mere look.
            return self._unknown(f"an object that cannot be inspected ({type(error).__name__})")

    def _unknown(self, what: str) -> str:
        self.unknown.append(what)
        return what

    def _whole(self, value: Any) -> str:
        if (text := _simple(value)) is not None:
            return text
        if type(value) in (list, tuple, dict) and len(value) <= _ITEMS_AT_ONCE and _is_flat(value):
            return _text(value)
        is_record = type(value) is dict and len(value) <= _FIELDS and _is_flat(tuple(value))  # There may be millions.
        if is_record and None not in (texts := list(map(_simple, value.values()))):
            return _text((*value, texts))
        return self._once(id(value), value, lambda: self._parts(value))

    def _once(self, key: Any, value: Any, parts: Any) -> str:
        if key not in self._done:
            self._done[key] = "a cycle", value
            self._done[key] = fingerprint(*parts()), value
        return self._done[key][0]

    def _items(self, items: Iterable[Any]) -> Iterator[str]:
        items = items if isinstance(items, list | tuple) else list(items)
        for first in range(0, len(items), _ITEMS_AT_ONCE):
            some = items[first : first + _ITEMS_AT_ONCE]
            yield _text(some) if _is_flat(some) else fingerprint(list(map(self._whole, some)))

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind in (list, tuple, collections.deque):
            return kind.__name__, *self._items(value)
        if kind in (dict, types.MappingProxyType):
            return "dict", *self._items(value.keys()), *self._items(value.values())
        if kind in (set, frozenset):
            return "set", sorted(map(self._whole, value))
        if kind is Unknown:
            return [self._unknown(value.what)]
        if isinstance(value, Files):
            self.files.append(value)
            return [value.names_and_sizes()]
        if isinstance(value, Data):
            return self._items(value.parts())
        if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic | jax.Array):
            return self._array(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.MethodType:
            return self._method(value.__self__, value.__func__)
        if isinstance(value, types.ModuleType):
            return self._module(value)
        if isinstance(value, type):
            return self._class(value)
        return self._object(value)

    def _array(self, value: Any) -> Iterable[Any]:
        if isinstance(value, jax.Array):
            if not (value.is_fully_addressable or value.is_fully_replicated):
                return [self._unknown("an array that is split over hosts")]
            with jax.transfer_guard("allow"):
                is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
                value = np.asarray(jax.random.key_data(value) if is_key else value)
        if (array := np.asarray(value)).dtype.hasobject or array.dtype.kind == "T":
            return array.shape, *self._items(array.reshape(-1).tolist())
        return [self._whole(mapped) if (mapped := as_mapped(array)) else array_digest(array)]

    def _library(self, module: str, name: str) -> str:
        if libraries.reads_outside(module, name):
            self._unknown(f"{module.lstrip('_')}.{name}".removeprefix("builtins.").removeprefix("io."))
        self.is_pure &= libraries.is_pure(module) and name != "print"
        return f"{module}.{name} {libraries.release_of(module)}"

    def _function(self, fn: types.FunctionType) -> Iterator[Any]:
        code, cells = fn.__code__, cells_of(fn)
        if libraries.is_library_file(code.co_filename):
            yield self._library(fn.__globals__.get("__name__", ""), code.co_qualname), uses_of(code).digest
            if hasattr(fn, "__wrapped__") and from_a_library(inspect.unwrap(fn)):
                yield self._whole(inspect.unwrap(fn))
            else:  # It may have been made around the user's function or settings.
                yield from self._items(cells.values())
            return
        self.has_code, uses = True, uses_of(code)
        for name in uses.attributes:
            self._mentions[name].add(code)
        yield uses.digest, self._whole(fn.__defaults__), self._whole(fn.__kwdefaults__)
        named = {name: fn.__globals__.get(name, fn.__builtins__.get(name, _ABSENT)) for name in uses.globals}  # type: ignore[attr-defined]
        # A library's function counts under its own name too, as after `from numpy import load as fetch`.
        used: list[Any] = [*named.values(), *cells.values()]
        aliases = {it.__name__ for it in used if from_a_library(it) and it is not open}
        self.unknown += sorted(libraries.reading_names(uses.attributes | aliases))
        for values, paths in (named, uses.globals), (cells, uses.variables):
            for name, value in values.items():
                yield [self._follow(value, path) for path in paths.get(name, ())] if value is not _ABSENT else name
        for module, dots in uses.imports:
            yield self._import("." * dots + module, fn.__globals__.get("__package__"), uses.attributes)

    def _import(self, name: str, package: str | None, names: frozenset[str]) -> str:
        """An import inside a function. A library's is not run, since it may be slow."""
        try:
            name = importlib.util.resolve_name(name, package)
            spec = importlib.util.find_spec(name.partition(".")[0])
            file = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
            if file in ("built-in", "frozen") or libraries.is_library_file(file or ""):
                self._library(name, "")
                return name
            module = importlib.import_module(name)
        except (ImportError, ValueError):
            return self._unknown(f"the module {name}")
        return fingerprint(*(self._whole(it) for own, it in sorted(vars(module).items()) if own in names))

    def _method(self, owner: Any, fn: Any) -> Iterator[str]:
        """The function, and as much of its object as it uses."""
        yield self._whole(fn)
        is_users = type(fn) is types.FunctionType and fn.__code__.co_argcount and not from_a_library(fn)
        if not is_users or "super" in (uses := uses_of(fn.__code__)).globals:
            yield self._whole(owner)
        else:
            yield from (self._follow(owner, path) for path in uses.variables.get(fn.__code__.co_varnames[0], ()))

    def _follow(self, value: Any, path: Path) -> str:
        """What the path leads to, or as near to that as is sure to hold all that it can see."""
        if not path:
            return self._whole(value)
        step, rest = path[0], path[1:]
        if only_writes(value, path):
            self.is_pure = False
            return "written"
        if step == APPENDED:
            return self._whole(value)
        if isinstance(step, Item):
            known = type(value) is dict and step.key in value
            return self._follow(value[step.key], rest) if known else self._whole(value)
        if isinstance(value, types.ModuleType) and libraries.is_library(value.__name__):
            inner = getattr(value, step, None)
            if isinstance(inner, types.ModuleType):
                return self._follow(inner, rest)
            return self._library(value.__name__, step)
        if type(value) is types.FunctionType and step in vars(value):
            return self._follow(vars(value)[step], rest)
        if not is_plain(value) or (found := inspect.getattr_static(value, step, _ABSENT)) is _ABSENT:
            return self._whole(value)
        if isinstance(found, types.MemberDescriptorType) and not isinstance(value, type):
            return self._follow(getattr(value, step, None), rest)
        if isinstance(lazy := inspect.getattr_static(type(value), step, None), functools.cached_property):
            found = lazy  # The same before and after its first use.
        elif isinstance(found, staticmethod) or not hasattr(type(found), "__get__"):
            return self._follow(found, rest)
        elif step in getattr(value, "__dict__", ()) and not isinstance(found, classmethod):
            return self._whole(found)  # A function that is not bound to it.
        if not (fn := found.__func__ if isinstance(found, classmethod) else function_in(found)):
            return self._whole(value)
        return self._once((id(value), step), value, lambda: self._method(value, fn))

    def _module(self, module: types.ModuleType) -> Iterable[Any]:
        if libraries.is_library(module.__name__):
            return [self._library(module.__name__, "")]
        return self._items((name, it) for name, it in vars(module).items() if not name.startswith("__"))

    def _class(self, kind: type) -> Iterator[Any]:
        """A class that is used as a value may be called, so its constructor counts."""
        yield from self._members(kind)
        if not libraries.is_library_class(kind):
            yield from (self._whole(inspect.getattr_static(kind, name, None)) for name in NOT_FOR_RESULTS[:3])

    def _members(self, kind: type) -> Iterator[Any]:
        """The code and the constants that an instance takes from its class."""
        used = {path[:1] for path in paths_from_self(kind)}
        for base in kind.__mro__:
            if libraries.is_library_class(base):
                yield self._library(base.__module__, base.__qualname__)
                continue
            yield base.__name__
            for name, member in vars(base).items():
                if name in NOT_FOR_RESULTS or name.startswith(("_abc_", "_value2", "__dataclass", "__annot")):
                    continue
                if isinstance(member, classmethod | staticmethod) and (name,) not in used:
                    self._left_out.append((kind, name, member))  # Most are constructors, which may read a file.
                elif fn := function_in(member):
                    yield name, self._whole(fn)
                elif not (
                    name.startswith("__") or inspect.isdatadescriptor(member) or self._is_tally(kind, name, member)
                ):
                    yield name, self._whole(member)

    def _is_tally(self, kind: type, name: str, value: Any) -> bool:
        """Whether methods only count or collect in this attribute."""
        paths = [path[1:] for path in paths_from_self(kind) if path[:1] in ((), (name,))]
        if tally := bool(paths) and all(only_writes(value, path) for path in paths):
            self._left_out.append((kind, name, value))
            self.is_pure = False
        return tally

    def _object(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if libraries.decides_nothing(value):
            return
        if isinstance(value, pathlib.PurePath | re.Pattern | np.dtype):
            yield (value.pattern, value.flags) if isinstance(value, re.Pattern) else str(value)
            return
        if isinstance(value, types.BuiltinFunctionType | np.ufunc):
            owner = getattr(value, "__self__", None)
            yield self._library(getattr(value, "__module__", None) or type(owner).__module__, value.__name__)
            yield isinstance(owner, types.ModuleType) or self._whole(owner)
            return
        wraps = "__wrapped__" in getattr(value, "__dict__", ()) and libraries.is_library_class(kind)
        if (wraps and kind is not functools.partial) or isinstance(value, staticmethod | classmethod):
            yield self._whole(value.__wrapped__)  # As under `functools.cache` or `jax.jit`.
            return
        yield self._once((id(kind), "members"), kind, lambda: self._members(kind))
        if hasattr(kind, "__array__") and hasattr(kind, "chunks"):
            yield self._unknown(f"a {kind.__name__} in storage")
            return
        if hasattr(kind, "__dlpack__") and hasattr(kind, "detach"):  # Its pickle holds addresses.
            tensor = value.detach().cpu()
            yield self._whole((tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy())
            return
        try:
            reduced: Any = value.__reduce_ex__(4)
        except Exception:
            yield self._unknown(f"a {kind.__name__}")
            return
        if isinstance(reduced, str):
            yield reduced
            return
        arguments, state, items, pairs = [*reduced, None, None, None][1:5]
        if is_plain(value):  # What it leaves out of its pickle may still decide its results.
            slots = state[1] if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict) else {}
            own = sorted({**getattr(value, "__dict__", {}), **slots}.items(), key=lambda pair: pair[0])
            state = {name: it for name, it in own if not self._is_tally(kind, name, it)}
        yield from self._items(
            [[it for it in arguments or () if it is not kind], state, list(items or ()), list(pairs or ())]
        )


def _simple(value: Any) -> str | None:
    """The digest of a value that holds no others, and is quick to make."""
    if (kind := type(value)) in _ATOMS:
        return _text(value)
    if kind is bytes:
        return hashlib.sha256(value).hexdigest()
    is_small = (kind is np.ndarray or isinstance(value, np.generic)) and value.nbytes <= _SMALL_BYTES
    if is_small and value.dtype.kind in "biuf":
        return f"{value.dtype.str}{value.shape}{zlib.crc32(value.tobytes())}"
    return None


def _text(value: Any) -> str:
    try:
        return ascii(value)
    except ValueError:  # Python refuses to write a very long integer in decimal.
        if isinstance(value, int):
            return hex(value)
        return str(list(map(_text, value.items() if isinstance(value, dict) else value)))


def _is_flat(items: Any) -> bool:
    return set(map(type, items)) <= _ATOMS and (type(items) is not dict or set(map(type, items.values())) <= _ATOMS)
