"""One pass over an indexed source, for a node that needs a value from every record, and the stored result."""

import contextlib
import functools
import time
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.processes import usable_cores
from jax_loader._base.reporting import progress_bar, warn
from jax_loader._nodes.leaves.arrays import ArrayReader
from jax_loader._nodes.leaves.leaf import Leaf
from jax_loader._nodes.leaves.reader import FileReader
from jax_loader._plan.graph import outline, walk
from jax_loader._plan.indexed import fixed_length, locate_records
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._storage.cache_folder import cache_folder, file_lock
from jax_loader._storage.index import fingerprint, map_arrays, write_arrays

Version = str | int | None
Measure = Callable[[Scope, Rows], np.ndarray]  # A value, or a row of values, for each record.

_FORMAT = 1
_RECHECKED = 16
_FIRST_CHUNK, _LARGEST_CHUNK, _QUICK = 64, 1 << 18, 0.02  # A chunk doubles while it takes fewer seconds than this.


class Runs(NamedTuple):
    """A value for each record, held once for each run of equal neighbours."""

    bounds: Indices
    values: np.ndarray

    def at(self, records: Indices) -> np.ndarray:
        return self.values[self.bounds.searchsorted(records, "right") - 1]

    def each(self) -> np.ndarray:
        return self.values.repeat(np.diff(self.bounds), axis=0)


def checked_version(version: Any) -> Version:
    if not isinstance(version, Version):
        raise TypeError(f"version must be text or an integer, not {version!r}")
    return version


def measured(node: Node, what: str, measure: Measure, version: Version, code: tuple[Any, ...] = ()) -> Runs:
    """`measure` of every record.

    Files and our own steps are fingerprinted in full, so a pass over those is always stored. Users' functions and
    objects are not, so a pass through them is stored only under a `version`, and checked on a few records when reused.

    Args:
        node: Its records must not vary with the epoch or the seed.
        what: Names the pass and its settings, in errors, the progress bar and the stored name.
        measure: It may be called on several threads at once.
        version: The user's word for what no fingerprint can see.
        code: Users' functions that `measure` calls.
    """
    total, steps = fixed_length(node, what), list(walk(node))
    if any(step.randomises for step in steps):
        raise ValueError(f"{what} cannot follow random_map: its result would change with the seed. Do it first")
    code += tuple(fn for step in steps for fn in step.user_code)
    readers = [step.reader for step in steps if isinstance(step, Leaf)]
    opaque = bool(code) or not all(isinstance(reader, FileReader) for reader in readers)
    with Runtime(usable_cores()) as runtime:

        def at(records: Indices) -> np.ndarray:
            return measure(Scope(runtime), locate_records(node, Scope(runtime), records))

        if not total or (opaque and version is None):
            return _scan(runtime, what, at, total)
        places = [reader.files.root if isinstance(reader, FileReader) else reader.location for reader in readers]
        name = fingerprint(
            _FORMAT, what, repr(version), outline(node, ""), node.fields(), *places, *_facts(code, set())
        )
        path, stamp = cache_folder("passes") / f"{name}.index", fingerprint(*map(_stamp, readers))
        with file_lock(path):
            if stored := map_arrays(path, stamp):
                sample = np.unique(np.linspace(0, total - 1, _RECHECKED, dtype=np.int64))
                if not opaque or np.array_equal(Runs(**stored).at(sample), at(sample)):
                    return Runs(**stored)
                warn(
                    f"The stored pass of {what} no longer agrees with the records, so it is made again. Other changes "
                    f"may go unseen: change version={version!r} whenever the data or your functions change"
                )
            runs = _scan(runtime, what, at, total)
            try:
                write_arrays(path, stamp, {part: [array] for part, array in runs._asdict().items()})
            except OSError as error:
                warn(f"Cannot keep the pass of {what} in {path.parent} ({error.strerror}). Set JAX_LOADER_CACHE")
            return runs


def _scan(runtime: Runtime, what: str, at: Callable[[Indices], np.ndarray], total: int) -> Runs:
    def chunk(first: int) -> tuple[Indices, np.ndarray]:
        records = np.arange(first, min(first + size, total))
        return _changes(records, at(records))

    parts, done, size = [], 0, _FIRST_CHUNK
    with progress_bar(what, total) as bar:
        while done < total:
            began, stop = time.perf_counter(), min(total, done + size * runtime.workers.count)
            parts += runtime.workers.map(chunk, range(done, stop, size))
            bar.update(stop - done)
            done, size = stop, min(size * (1 + (time.perf_counter() - began < _QUICK)), _LARGEST_CHUNK)
    starts, values = _changes(*map(np.concatenate, zip(*parts, strict=True))) if parts else (np.arange(0),) * 2
    return Runs(np.append(starts, total), values)


def _changes(records: Indices, values: np.ndarray) -> tuple[Indices, np.ndarray]:
    differs = np.append(True, (values[1:] != values[:-1]).any(tuple(range(1, values.ndim))))
    return records[differs], values[differs]


def _stamp(reader: Any) -> Any:
    """Changes when the data does, where that can be told without the pass."""
    if isinstance(reader, FileReader):
        return fingerprint(reader.files.sizes, reader.files.stamps)
    return list(map(_checksum, reader.arrays.values())) if isinstance(reader, ArrayReader) else None


def _checksum(array: Any) -> int:
    checksum, step = 0, max(1, len(array) * 2**24 // max(array.nbytes, 1))
    for first in range(0, len(array), step):
        part = np.asarray(array[first : first + step])
        checksum = zlib.crc32(repr(part.tolist()).encode() if part.dtype.kind in "OT" else part.tobytes(), checksum)
    return checksum


def _facts(value: Any, seen: set[int]) -> Iterator[Any]:
    """What tells one function from another in any process: its code, and the constants and functions that it names."""
    if isinstance(value, int | float | str | bytes | np.generic | None):
        yield repr(value)
    elif isinstance(value, np.ndarray) and value.ndim and not value.dtype.hasobject:
        yield _checksum(value)
    elif isinstance(value, set | frozenset):
        yield sorted(str(list(_facts(item, seen))) for item in value)
    elif isinstance(value, tuple):
        yield from (fact for item in value for fact in _facts(item, seen))
    elif isinstance(value, types.CodeType):
        yield from _facts((value.co_code, value.co_names, value.co_consts), seen)
    elif isinstance(value, functools.partial):
        yield from _facts((value.func, value.args, tuple(value.keywords.items())), seen)
    elif isinstance(fn := getattr(value, "__func__", value), types.FunctionType) and id(fn) not in seen:
        seen.add(id(fn))
        named = [fn.__globals__.get(name) for name in fn.__code__.co_names]
        for cell in fn.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is not bound yet.
                named.append(cell.cell_contents)
        # Libraries' functions are left out: they reach far, and into state that changes.
        own = [it for it in named if not callable(it) or getattr(it, "__module__", None) == fn.__module__]
        yield from _facts((fn.__code__, fn.__defaults__, tuple((fn.__kwdefaults__ or {}).items()), tuple(own)), seen)
    else:
        yield getattr(value, "__qualname__", type(value).__qualname__)
