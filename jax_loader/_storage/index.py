"""Indexes: what a scan of a dataset found. They are kept in the cache folder, or published for the data."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.reporting import warn
from jax_loader._base.threads import run_all
from jax_loader._fingerprint.hashing import fingerprint
from jax_loader._storage.array_file import (
    Arrays,
    Found,
    Unjoined,
    concatenated,
    flatten,
    map_arrays,
    shards_of,
    values_of,
    write_arrays,
)
from jax_loader._storage.cache_folder import cache_folder, file_lock
from jax_loader._storage.files import FileSet
from jax_loader._storage.indexing.migrations import Address, restamped
from jax_loader._storage.indexing.parts import Parts
from jax_loader._storage.indexing.places import candidates
from jax_loader._storage.indexing.shared_scan import SharedScan
from jax_loader._storage.published import Published
from jax_loader._storage.scanning import Job, Spans, peek_each, scan_each, workers

__all__ = ["Found", "Index", "dataset_index", "fingerprint", "map_arrays", "shard_index", "write_arrays"]

_WORTH_SHARING = 256 << 20  # Bytes of local files. Fewer are scanned sooner than other hosts could help.
_RELATIVES = 4  # The latest indexes of a folder that are searched for shards which have been scanned already.
_publishing: ContextVar[list[Index] | None] = ContextVar("publishing", default=None)


class Index(Mapping[str, Any]):
    """Read-only arrays and `Strings` by name. It pickles as the way to find or build it again, so keep it whole."""

    def __init__(self, find: Callable[[], tuple[Arrays, Parts | None]]) -> None:
        self._find = find
        self._arrays, self._parts = find()
        self._values = values_of(self._arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self._find,)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def bounds(self, name: str) -> Indices:
        """File `i` gave rows `bounds[i]` up to `bounds[i + 1]` of this value."""
        return self._arrays[f"bounds:{name}"]

    def fetch(self, numbers: Indices) -> None:
        """Must come before any use of these files' rows of the values that are `by_record`."""
        if self._parts:
            self._parts.fetch(numbers)


def dataset_index(kind: str, version: int, files: FileSet, build: Callable[[FileSet], Found]) -> Index:
    """The result of `build(files)`, computed only if the cache lacks it for these very files.

    `kind` must hold every setting that changes the result, and `version` rise when the code does. `build` must pickle:
    pass a module's function or a `functools.partial` of one.
    """
    return Index(functools.partial(_whole, (kind, version, files), build))


def _whole(address: Address, build: Callable[[FileSet], Found]) -> tuple[Arrays, None]:
    return _stored(*address) or _build_once(*_address(*address), lambda: flatten([build(address[2])])), None


def shard_index(
    kind: str,
    version: int,
    files: FileSet,
    scan: Callable[..., Found],
    upgrade: Callable[[Found, int], Found | None] | None = None,
    *,
    by_record: tuple[str, ...] = (),
    spans: Spans | None = None,
    quick: bool = False,
    released: Sequence[Address] = (),
    spot_check: bool = False,
) -> Index:
    """As `dataset_index`, from `scan(files, number)` of each file, in parallel and with progress, joined end to end.

    A file is not scanned if a published index or an earlier one has it, so its result must not depend on the others.

    Args:
        upgrade: Given what the version before found in a file, and its number, carries that over, or gives `None`.
        by_record: How the names of the large values begin. Of a published index, these come only with `Index.fetch`.
        spans: How to scan a large file in parts.
        quick: Whether `scan` only reads a header or a footer.
        released: Indexes of an earlier release that together serve instead, if the cache has them.
        spot_check: Whether a few shards may vouch for a copy of the data, since another index checks every one.
    """
    recipe = _Recipe(kind, version, files, scan, upgrade, by_record, spans, quick, released, spot_check)
    index = Index(recipe)
    if (opened := _publishing.get()) is not None:
        opened.append(index)
    return index


def expects_index(kind: str, version: int, files: FileSet) -> bool:
    """Whether an index of these files is in the cache, is published, or is about to be."""
    cached = any(_address(kind, known, files)[0].exists() for known in (version, version - 1))
    return cached or _publishing.get() is not None or any(candidates(files, fingerprint(kind, version)))


@contextlib.contextmanager
def publishing() -> Iterator[list[FileSet]]:
    """Publishes the shard indexes that are opened in the block. The list then has the files that hold them."""
    written: list[FileSet] = []
    token = _publishing.set(opened := list[Index]())
    try:
        yield written
    finally:
        _publishing.reset(token)
    for index in opened:
        recipe = index._find
        assert isinstance(recipe, _Recipe)
        index.fetch(numbers := np.arange(len(recipe.files)))
        written.append(recipe.published().write(shards_of(index._arrays, numbers)))


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """The arguments of `shard_index`. Called, it finds or builds that index."""

    kind: str
    version: int
    files: FileSet
    scan: Callable[..., Found]
    upgrade: Callable[[Found, int], Found | None] | None
    by_record: tuple[str, ...]
    spans: Spans | None
    quick: bool
    released: Sequence[Address]
    spot_check: bool

    def __call__(self) -> tuple[Arrays, Parts | None]:
        path, stamp = _address(self.kind, self.version, self.files)
        if arrays := _stored(self.kind, self.version, self.files) or self._as_released():
            return arrays, None
        published = self.published()
        published.warn()
        if not published.covered.any():
            return self._indexed(np.arange(len(self.files))), None
        head, parts = published.open(lambda numbers: shards_of(self._indexed(numbers), range(len(numbers))))
        if parts is None:  # All of it is here, so the next start need not ask for it.
            return _build_once(path, stamp, lambda: {name: [array] for name, array in head.items()}), None
        return head, parts

    def published(self) -> Published:
        quiet = _publishing.get() is not None
        return Published(
            self.files, fingerprint(self.kind, self.version), self.by_record, quiet=quiet, spot_check=self.spot_check
        )

    def _as_released(self) -> Arrays | None:
        stored = [_stored(*address) for address in self.released]
        if _publishing.get() is not None or not all(stored):
            return None
        return {name: array for arrays in stored for name, array in (arrays or {}).items()}

    def _indexed(self, numbers: Indices) -> Arrays:
        """The index of some of the files, from the cache or else into it."""
        files = self.files if len(numbers) == len(self.files) else self.files.subset(numbers)
        path, stamp = _address(self.kind, self.version, files)
        if arrays := _stored(self.kind, self.version, files):
            return arrays
        keys, family = _keys(self.files), path.with_name(f"{fingerprint(self.kind, self.version, files.place)}.latest")
        found = self._upgraded() if self.upgrade and files is self.files else {}
        found = found or _from_relatives(family, keys)
        jobs = self._jobs([number for number in numbers.tolist() if number not in found])
        large = not files.local or files.sizes.sum() >= _WORTH_SHARING
        shared = None
        if large and len(jobs) > 1 and not self.quick and workers.get() is None:
            shared = SharedScan.begin(path, stamp, self.scan, self.files, keys, jobs)

        def build() -> Unjoined:
            each = peek_each if self.quick else scan_each
            results = shared.collect() if shared else each(self.scan, self.files, jobs) if jobs else []
            for number, own in itertools.groupby(zip(jobs, results, strict=True), lambda pair: pair[0][0]):
                parts = [result for _, result in own]
                found[number] = self.spans.join(parts) if self.spans and len(parts) > 1 else parts[0]
            return {**flatten([found[number] for number in numbers.tolist()]), "keys:": [keys[numbers]]}

        arrays = _build_once(path, stamp, build)
        if shared:
            shared.end()
        if len(files) > 1:  # A reader that indexes its shards one by one would crowd out the rest.
            with contextlib.suppress(OSError):
                family.write_text(" ".join(list(dict.fromkeys([path.stem, *_relatives(family)]))[:_RELATIVES]))
        return arrays

    def _jobs(self, numbers: list[int]) -> list[Job]:
        if self.spans is None:
            return [(number,) for number in numbers]
        return [job for number in numbers for job in self.spans.jobs(self.files, number)]

    def _upgraded(self) -> dict[int, Found]:
        old, upgrade = _stored(self.kind, self.version - 1, self.files), self.upgrade
        if not old or not upgrade:
            return {}
        shards = shards_of(old, numbers := range(len(self.files)))
        upgraded = run_all(lambda number: upgrade(shards[number], number), numbers)
        return {number: found for number, found in enumerate(upgraded) if found is not None}


def _keys(files: FileSet) -> Indices:
    """A number for each file, which changes with its name, size, stamp or change time."""
    facts = zip(files.names, files.sizes.tolist(), (files.stamps ^ files.change_times << 1).tolist(), strict=True)
    return np.frombuffer(b"".join(hashlib.sha256(ascii(own).encode()).digest()[:8] for own in facts), "<i8")


def _relatives(family: Path) -> list[str]:
    try:
        return [name for name in family.read_text("ascii").split() if name.isalnum()]
    except (OSError, ValueError):
        return []


def _from_relatives(family: Path, keys: Indices) -> dict[int, Found]:
    """What earlier indexes of the same kind and folder found in the files that are still as they were."""
    found: dict[int, Found] = {}
    for name in _relatives(family):
        if (arrays := map_arrays(family.with_name(f"{name}.index"), None)) and "keys:" in arrays:
            _, ours, theirs = np.intersect1d(keys, arrays["keys:"], return_indices=True)
            new = ~np.isin(ours, list(found))
            found.update(zip(ours[new].tolist(), shards_of(arrays, theirs[new]), strict=True))
    return found


def _address(kind: str, version: int, files: FileSet) -> tuple[Path, str]:
    """Data that changes in place keeps its path in the cache, so its old index is replaced."""
    name = fingerprint(kind, version, files.place, files.names.data, files.names.bounds)
    stamp = fingerprint(files.sizes, files.stamps, *([files.change_times] if files.local else []))
    return cache_folder("indexes") / f"{name}.index", stamp


def _stored(kind: str, version: int, files: FileSet) -> Arrays | None:
    path, stamp = _address(kind, version, files)
    return map_arrays(path, stamp) or restamped(path, stamp, files)


def _build_once(path: Path, stamp: str, build: Callable[[], Unjoined]) -> Arrays:
    """Other threads and processes that want this index wait for it."""
    with file_lock(path):
        if stored := map_arrays(path, stamp):
            return stored
        arrays = build()
        try:
            write_arrays(path, stamp, arrays)
        except OSError as error:
            warn(
                f"Cannot keep an index in {path.parent} ({error.strerror}), so it will be built again next time. "
                "Free some space, or set JAX_LOADER_CACHE to another folder"
            )
        return map_arrays(path, stamp) or concatenated(arrays)
