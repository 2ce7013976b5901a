"""One pass over an indexed source, for a node that needs a value from every record, and the stored result."""

import contextlib
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.processes import usable_cores
from jax_loader._base.reporting import progress_bar, warn
from jax_loader._fingerprint import released
from jax_loader._fingerprint.hashing import fingerprint
from jax_loader._fingerprint.steps import Fingerprint
from jax_loader._nodes.leaves.arrays import ArrayReader
from jax_loader._nodes.leaves.leaf import leaves_of
from jax_loader._nodes.leaves.reader import FileReader
from jax_loader._plan.graph import inputs, outline, steps, walk
from jax_loader._plan.indexed import fixed_length, locate_records
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._storage.array_file import Arrays
from jax_loader._storage.cache_folder import cache_folder, file_lock
from jax_loader._storage.index import map_arrays, write_arrays

Version = str | int | None
Measure = Callable[[Scope, Rows], np.ndarray]  # A value, or a row of values, for each record.

_FORMAT = 2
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


def fingerprint_of(node: Node, *more: Any) -> Fingerprint:
    """Of all that decides the node's records, and of `more`."""
    own = {name: (step.signature(), tuple(step.identity()), *step.user_code) for _, name, step in steps(node)}
    return Fingerprint({**own, "": more})


class PassStore:
    """Where the arrays that one pass gives are stored: if the fingerprint is complete, or under a `version`.

    Args:
        node: The source of the pass.
        what: Names the pass and its settings.
        version: The user's word for what no fingerprint can see.
        more: Functions and settings that decide the result too.
    """

    def __init__(self, node: Node, what: str, version: Version, *more: Any) -> None:
        self._node, self._what, self._version = node, what, version
        self.fingerprint = fingerprint_of(node, *more)

    @functools.cached_property
    def is_kept(self) -> bool:
        found = self.fingerprint
        # Without code to run, a pass over memory is as quick as its fingerprint.
        return self._version is not None or ((not found.is_in_memory or found.has_code) and found.is_complete)

    @property
    def needs_recheck(self) -> bool:
        """Whether the user's code has run, so that a few records should be measured again before reuse."""
        return bool(self.fingerprint.has_code or self.fingerprint.unknown)

    @property
    def path(self) -> Path:
        return self._address[0]

    def mapped(self) -> Arrays | None:
        """What is stored. Unless this graph has had a pass, that takes no fingerprint."""
        has_had_one = any(cache_folder("passes").glob(f"{self._graph}-*.index"))
        return map_arrays(*self._address) if has_had_one and self.is_kept else None

    def rechecked(self, arrays: Arrays | None, agrees: Callable[[Arrays], bool]) -> Arrays | None:
        if arrays is None or not self.needs_recheck or agrees(arrays):
            return arrays
        warn(
            f"The stored pass of {self._what} no longer agrees with the records, so it is made again. Other "
            f"changes may go unseen: change version={self._version!r} whenever the data or your functions change"
        )
        return None

    def keep(self, arrays: Arrays) -> Arrays:
        path, stamp = self._address
        try:
            write_arrays(path, stamp, {part: [array] for part, array in arrays.items()})
        except OSError as error:
            warn(
                f"Cannot keep the pass of {self._what} in {path.parent} ({error.strerror}). So the next run will make "
                "it again. Set JAX_LOADER_CACHE to a folder that can be written"
            )
        return arrays

    @functools.cached_property
    def _graph(self) -> str:
        signatures = [(name, step.signature()) for _, name, step in steps(self._node)]
        return fingerprint(_FORMAT, self._what, repr(self._version), signatures, self.fingerprint.places)

    @functools.cached_property
    def _address(self) -> tuple[Path, str]:
        found = self.fingerprint
        name = f"{self._graph}-{fingerprint(found.code, self._node.fields())}.index"
        return cache_folder("passes") / name, fingerprint(found.data, found.stamps)


class Pass:
    """`measure` of every record, from a `PassStore` if it is there.

    Args:
        node: Its records must not vary with the epoch or the seed.
        what: Names the pass and its settings, in errors, the progress bar and the stored name.
        measure: It may be called on several threads at once.
        version: The user's word for what no fingerprint can see.
        code: Users' functions that `measure` calls.
    """

    def __init__(self, node: Node, what: str, measure: Measure, version: Version, code: tuple[Any, ...] = ()) -> None:
        self._node, self._what, self._measure, self._version, self._code = node, what, measure, version, code
        self._total = fixed_length(node, what)
        if random := next((step for step in walk(node) if step.traits.randomises), None):
            raise ValueError(
                f"{what} cannot follow {random.label()}: its result would change with the seed. Move it before that "
                "step"
            )
        self._store = PassStore(node, what, version, *code)
        self._fingerprint = self._store.fingerprint

    @property
    def is_kept(self) -> bool:
        return bool(self._total) and self._store.is_kept

    @property
    def file_bytes(self) -> int:
        return sum(files.nbytes for files in self._fingerprint.files)

    def result(self) -> Runs:
        if not self.is_kept:
            return self._scan()
        with file_lock(self._store.path):
            return self.stored() or self._keep(self._scan())

    def stored(self) -> Runs | None:
        """The result, if that takes no pass."""
        if self._total and (arrays := self._store.mapped()):
            arrays = self._store.rechecked(arrays, lambda found: self._agrees(Runs(**found)))
            return Runs(**arrays) if arrays else None
        return self._from_second_release() if any(cache_folder("passes").glob("?" * 32 + ".index")) else None

    def _keep(self, runs: Runs) -> Runs:
        return Runs(**self._store.keep(runs._asdict()))

    def _agrees(self, runs: Runs) -> bool:
        sample = np.unique(np.linspace(0, self._total - 1, _RECHECKED, dtype=np.int64))
        with Runtime(usable_cores()) as runtime:
            return np.array_equal(runs.at(sample), self._at(runtime, sample))

    def _from_second_release(self) -> Runs | None:
        """Takes over its pass, unless something that it did not look at may have changed."""
        readers = [leaf.reader for leaf in leaves_of(self._node)]
        code = self._code + tuple(fn for step in walk(self._node) if inputs(step) for fn in step.user_code)
        if not (released.is_covered(code, set()) and all(isinstance(it, FileReader | ArrayReader) for it in readers)):
            return None
        places = [it.files.root if isinstance(it, FileReader) else it.location for it in readers]
        graph = released.outline_text(outline(self._node, "")), self._node.fields(), *places
        name = fingerprint(1, self._what, repr(self._version), *graph, *released.code_facts(code, set()))
        if not ((path := cache_folder("passes") / f"{name}.index").exists() and self.is_kept):
            return None
        if not (arrays := map_arrays(path, fingerprint(*map(_released_stamp, readers)))):
            return None
        with contextlib.suppress(OSError):  # Another process may be taking it over too.
            if are_untouched(self._node, self._fingerprint, path.stat().st_mtime_ns) and self._agrees(Runs(**arrays)):
                runs = self._keep(Runs(**arrays))
                with contextlib.suppress(OSError):
                    path.unlink()
                return runs
        return None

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


def _changes(records: Indices, values: np.ndarray) -> tuple[Indices, np.ndarray]:
    differs = np.append(True, (values[1:] != values[:-1]).any(tuple(range(1, values.ndim))))
    return records[differs], values[differs]


def _released_stamp(reader: Any) -> Any:
    if isinstance(reader, FileReader):
        return fingerprint(reader.files.sizes, reader.files.stamps)
    return None if reader.is_lazy else list(map(released.checksum_of, reader.arrays.values()))


def are_untouched(node: Node, found: Fingerprint, since_ns: int) -> bool:
    """For what earlier releases stored, which has the stamps of readers' own files alone. Those suffice if remote."""
    own = [leaf.reader.files for leaf in leaves_of(node) if isinstance(leaf.reader, FileReader)]
    remote = [files for files in own if not files.local]
    return not found.unknown and not any(it.may_have_changed(since_ns) for it in found.files if it not in remote)
