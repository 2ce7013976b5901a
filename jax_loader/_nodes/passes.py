"""One pass over an indexed source, for a node that needs a value from every record, and the stored result."""

import contextlib
import functools
import time
import types
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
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
from jax_loader._state.cursor import Outline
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


class Pass:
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

    def __init__(self, node: Node, what: str, measure: Measure, version: Version, code: tuple[Any, ...] = ()) -> None:
        self._node, self._what, self._measure, self._version = node, what, measure, version
        self._total, steps = fixed_length(node, what), list(walk(node))
        if any(step.traits.randomises for step in steps):
            raise ValueError(f"{what} cannot follow random_map: its result would change with the seed. Do it first")
        self._code = code + tuple(fn for step in steps if not isinstance(step, Leaf) for fn in step.user_code)
        self._readers = [step.reader for step in steps if isinstance(step, Leaf)]
        files = [reader.files for reader in self._readers if isinstance(reader, FileReader)]
        self._opaque = any(map(callable, self._code)) or len(files) < len(self._readers)
        self.is_kept = bool(self._total) and (version is not None or not self._opaque)
        self.file_bytes = sum(int(own.sizes.sum()) for own in files)

    def result(self) -> Runs:
        if not self.is_kept:
            return self._scan()
        path, stamp = self._address
        with file_lock(path):
            if stored := self.stored():
                return stored
            runs = self._scan()
            try:
                write_arrays(path, stamp, {part: [array] for part, array in runs._asdict().items()})
            except OSError as error:
                warn(f"Cannot keep the pass of {self._what} in {path.parent} ({error.strerror}). Set JAX_LOADER_CACHE")
            return runs

    def stored(self) -> Runs | None:
        """The result, if that takes no pass."""
        if not (arrays := self.is_kept and map_arrays(*self._address)):
            return None
        runs, sample = Runs(**arrays), np.unique(np.linspace(0, self._total - 1, _RECHECKED, dtype=np.int64))
        with Runtime(usable_cores()) as runtime:
            if not self._opaque or np.array_equal(runs.at(sample), self._at(runtime, sample)):
                return runs
        warn(
            f"The stored pass of {self._what} no longer agrees with the records, so it is made again. Other changes "
            f"may go unseen: change version={self._version!r} whenever the data or your functions change"
        )
        return None

    @functools.cached_property
    def _address(self) -> tuple[Path, str]:
        places = [it.files.root if isinstance(it, FileReader) else it.location for it in self._readers]
        graph = _as_released(outline(self._node, "")), self._node.fields(), *places, *_facts(self._code, set())
        name = fingerprint(_FORMAT, self._what, repr(self._version), *graph)
        return cache_folder("passes") / f"{name}.index", fingerprint(*map(_stamp, self._readers))

    def _at(self, runtime: Runtime, records: Indices) -> np.ndarray:
        return self._measure(Scope(runtime), locate_records(self._node, Scope(runtime), records))

    def _scan(self) -> Runs:
        def chunk(first: int) -> tuple[Indices, np.ndarray]:
            records = np.arange(first, min(first + size, total))
            return _changes(records, self._at(runtime, records))

        parts, total, done, size = [], self._total, 0, _FIRST_CHUNK
        with Runtime(usable_cores()) as runtime, progress_bar(self._what, total) as bar:
            while done < total:
                began, stop = time.perf_counter(), min(total, done + size * runtime.workers.count)
                parts += runtime.workers.map(chunk, range(done, stop, size))
                bar.update(stop - done)
                done, size = stop, min(size * (1 + (time.perf_counter() - began < _QUICK)), _LARGEST_CHUNK)
        starts, values = _changes(*map(np.concatenate, zip(*parts, strict=True))) if parts else (np.arange(0),) * 2
        return Runs(np.append(starts, total), values)


def _as_released(row: Outline) -> str:
    children = ", ".join(map(_as_released, row.children)) + "," * (len(row.children) == 1)
    return f"Outline(name={row.name!r}, steps={row.steps!r}, identity={row.identity!r}, children=({children}))"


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
