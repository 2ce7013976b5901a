"""Whether a cache holds what its source gives now.

Each shard notes the fingerprint of the source that wrote it. One with another fingerprint is compared with the source,
record by record. So an edit that changes no value keeps the cache, and one that changes any value is refused.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jax_loader._base.columns import MISSING, Column, Columns
from jax_loader._base.errors import BadRecord
from jax_loader._base.processes import usable_cores
from jax_loader._base.reporting import progress_bar, warn
from jax_loader._cache.manifest import MANIFEST, Manifest, released_stamps
from jax_loader._cache.models import rounding
from jax_loader._cache.reader import CacheReader, Listing, list_cache
from jax_loader._cache.values import is_flat, to_bytes
from jax_loader._cache.writing import Shards
from jax_loader._fingerprint.hashing import fingerprint
from jax_loader._nodes.passes import Version, are_untouched, fingerprint_of
from jax_loader._plan.graph import inputs, walk
from jax_loader._plan.node import Node
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._storage.cache_folder import cache_folder

_ALWAYS_HASHED = 1 << 30  # Bytes of source files.
_SLOW = 5.0  # Seconds.


class Freshness:
    """Make it before any record is read, since a function may change its own objects as it runs.

    Args:
        share: `(i, n)` if this machine sees only to every `n`-th shard.
    """

    def __init__(self, node: Node, folder: Path, version: Version, share: tuple[int, int] | None) -> None:
        self._node, self._folder, self._version, self._share = node, folder, version, share
        self._found = found = fingerprint_of(node)
        self._program, self._stamps = fingerprint(found.code, found.data), found.stamps
        self._unknown = found.unknown if version is None else None
        self._compared: set[str] = set()
        self.listing: Listing | None = None  # The folder, if its latest check found nothing stale.

    def stamped(self, manifest: Manifest) -> Manifest:
        """With what lets a copy of the source be recognised, unless hashing would read far more than caching does."""
        small = sum(files.nbytes for files in self._found.files) <= _ALWAYS_HASHED
        hashed = small or not (self._share or any(map(_keeps_few, walk(self._node))))
        return dataclasses.replace(manifest, stamp=self._stamps, content=self._found.content if hashed else None)

    def key(self, manifest: Manifest) -> str:
        """What a shard notes of its source."""
        return fingerprint(self._program, manifest.content or self._stamps)

    def difference(self, manifest: Manifest, *, just_written: bool = False) -> str | None:
        """Why the shards in the folder do not hold the source's records."""
        self.listing = None
        if manifest.content and manifest.stamp != self._stamps:
            copies = _Memo("copies", manifest.content)
            if self._stamps not in copies.seen:
                if self._found.content != manifest.content:
                    return "the content of the source's files has changed"
                copies.add(self._stamps)
        if not (reason := self._difference_in(listing := list_cache(self._folder), just_written)):
            self.listing = listing
        return reason

    def _difference_in(self, listing: Listing, just_written: bool) -> str | None:
        manifest = listing.manifest
        key, (part, parts) = self.key(manifest), self._share or (0, 1)
        doubts_all = self._unknown and not just_written
        doubted = [
            at
            for at, header in enumerate(listing.headers)
            if (doubts_all or header.get("source") != key) and header["number"] % parts == part
        ]
        if not doubted or self._holds_as_released(manifest):
            return None
        memo = _Memo(key, listing.files.place)
        known = self._compared | (set() if self._unknown else memo.seen)
        doubted = [at for at in doubted if fingerprint(listing.files.file(at)) not in known]
        return self._compare(listing.subset(doubted), memo) if doubted else None

    def _holds_as_released(self, manifest: Manifest) -> bool:
        """Format 1 has no fingerprint, but files and our own steps need none, and a `version` stands for code."""
        if manifest.format_version > 1 or not self._found.is_in_files:
            return False
        has_code = self._found.has_code or any(step.user_code for step in walk(self._node) if inputs(step))
        written = (self._folder / MANIFEST).stat().st_mtime_ns
        untouched = manifest.stamps == released_stamps(self._node) and are_untouched(self._node, self._found, written)
        return untouched and (self._version is not None or not has_code)

    def _compare(self, listing: Listing, memo: "_Memo") -> str | None:
        reader, began, warned = CacheReader(listing), time.monotonic(), False
        with Runtime(usable_cores()) as runtime, progress_bar(f"Checking {self._folder}", len(reader)) as bar:
            shards = Shards(self._node, Scope(runtime), listing.manifest)
            for at, header in enumerate(listing.headers):
                row, end = reader.bounds[at : at + 2].tolist()
                same = functools.partial(_same_result, _tolerance(header)) if "accelerator" in header else _same
                for rows, columns, marks in shards.chunks(header["number"]):
                    if row + len(rows) > end:
                        return "the source gives another number of records"
                    own = np.arange(row, row := row + len(rows))
                    if any(
                        _differing({name: it[own] for name, it in reader.marks.items()}, dict(marks), len(rows), _same)
                    ):
                        return "the source's episodes or sequences have changed"
                    try:
                        stored = reader.read(own, None)
                    except BadRecord:
                        return f"{listing.files.names[at]} is damaged"
                    if field := next(iter(_differing(stored, columns, len(rows), same)), None):
                        return f"the source now gives other values in the field {field!r}"
                    bar.update(len(rows))
                    if not warned and (warned := time.monotonic() - began > _SLOW):
                        self._warn()
                if row != end or shards.ended != header["last"]:
                    return "the source gives another number of records"
                self._compared.add(shard := fingerprint(listing.files.file(at)))
                if not self._unknown:
                    memo.add(shard)
        return None

    def _warn(self) -> None:
        why = "once, since its code, data or libraries may have changed."
        if self._unknown:
            why = (
                f"on every call, since it uses {self._unknown}, which cannot be fingerprinted. To avoid that, write "
                "the cache with version=, and change the version whenever what it reads changes."
            )
        warn(
            f"The source is compared with all of the cache in {self._folder} {why} "
            "jl.read_cache(folder) reads a cache without looking at its source"
        )


class _Memo:
    """Digests that have passed one slow check. They go in the user's cache folder: a cache may be read-only."""

    def __init__(self, *check: str) -> None:
        self._path, self.seen = cache_folder("checked") / fingerprint(*check), set[str]()
        with contextlib.suppress(OSError, ValueError):
            self.seen = set(self._path.read_text("ascii").split())

    def add(self, digest: str) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write(f"{digest}\n")


def _keeps_few(step: Node) -> bool:
    before, after = step.upstream.length() if step.upstream else 0, step.length()
    return bool(step.traits.selects and after and (before is None or 4 * after < before))


def _differing(
    stored: Columns, fresh: Columns, rows: int, same: Callable[[str, Column, Column], bool]
) -> Iterable[str]:
    absent = [MISSING] * rows
    return (name for name in {**stored, **fresh} if not same(name, stored.get(name, absent), fresh.get(name, absent)))


def _tolerance(header: dict[str, Any]) -> float:
    moved = header["accelerator"] != rounding.accelerator()
    return rounding.BETWEEN_ACCELERATORS if moved else rounding.ON_ONE_ACCELERATOR


def _same_result(tolerance: float, field: str, stored: Column, fresh: Column) -> bool:
    """Whether a model's results differ by no more than rounding."""
    if isinstance(stored, np.ndarray) and isinstance(fresh, np.ndarray):
        return _same(field, stored, fresh) or rounding.agree(stored, fresh, tolerance)
    return all(
        _same_value(field, old, new)
        or (hasattr(old, "dtype") and hasattr(new, "dtype") and rounding.agree(old[None], new[None], tolerance))
        for old, new in zip(stored, fresh, strict=True)
    )


def _same(field: str, stored: Column, fresh: Column) -> bool:
    if isinstance(stored, np.ndarray) and isinstance(fresh, np.ndarray) and is_flat(fresh):
        return _same_value(field, stored, fresh)
    return all(_same_value(field, *pair) for pair in zip(stored, fresh, strict=True))


def _same_value(field: str, stored: Any, fresh: Any) -> bool:
    (form, shape, data), now = to_bytes(field, stored), to_bytes(field, fresh)
    if (form, shape) != now[:2] or form.dtype not in ("float32", "float64"):
        return (form, shape, data) == now
    old, new = (np.frombuffer(it, form.dtype) for it in (data, now[2]))
    tolerance = 8 * np.finfo(form.dtype).eps  # Another processor rounds a `map`'s arithmetic differently.
    return data == now[2] or np.allclose(old, new, tolerance, atol=0, equal_nan=True)
