"""Claims a folder for a cache, and writes the shards that it lacks. Processes that share the folder share the work."""

import contextlib
import copy
import errno
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import jax

from jax_loader._base.columns import Columns, kind_of
from jax_loader._base.errors import BadRecord, LoaderError, RecordError, isolate_bad_rows
from jax_loader._base.jax_settings import jax_settings
from jax_loader._base.reporting import progress_bar, warn
from jax_loader._base.threads import run_all
from jax_loader._cache.facts import Marks, marks_of
from jax_loader._cache.manifest import MANIFEST, Manifest, model_rows, parse_manifest
from jax_loader._cache.models.rounding import accelerator
from jax_loader._cache.reader import SHARD, read_header
from jax_loader._cache.shard import ShardWriter, encode_origins, shard_name
from jax_loader._images.recoding import Sides, shrunk
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Scope
from jax_loader._plan.user_code import origin_of, record_error
from jax_loader._storage.cache_folder import atomic_write, file_lock
from jax_loader._storage.store import is_system_file

_OURS = re.compile(rf"{Path(MANIFEST).stem}\.(lock|\w+\.partial)|lost\+found")
_CHUNKS_IN_A_SHARD = 64
# Each writes a shard, so that loading, the model and writing overlap. With fewer, the model often finds no batch ready.
_MODEL_THREADS = 6


def claim(
    folder: Path, wanted: Callable[[], Manifest], staleness: Callable[[Manifest], str | None], rebuild: bool
) -> Manifest:
    """The folder's manifest, which is `wanted()` unless an earlier call has written one for the same records."""
    if not (rebuild and (folder / MANIFEST).exists()) and (found := _usable(folder, staleness, rebuild)):
        return found
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with file_lock(folder / MANIFEST):
            if found := _usable(folder, staleness, rebuild):
                return found
            manifest = wanted()
            for name in filter(SHARD.fullmatch, os.listdir(folder)):
                (folder / name).unlink()
            with atomic_write(folder / MANIFEST) as file:
                file.write(manifest.encode())
                file.flush()
                os.fsync(file.fileno())
    return manifest


def _usable(folder: Path, staleness: Callable[[Manifest], str | None], rebuild: bool) -> Manifest | None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. Give the cache a new or empty folder")
    names = sorted(os.listdir(folder)) if folder.exists() else []  # First, since shards follow their manifest.
    if not (folder / MANIFEST).exists():
        if foreign := [name for name in names if not (_OURS.fullmatch(name) or is_system_file(os.fsencode(name)))]:
            raise FileExistsError(
                f"{folder} is not a cache, and holds other files, such as {foreign[0]!r}. "
                "Give the cache a new or empty folder"
            )
        return None
    found = parse_manifest((folder / MANIFEST).read_bytes(), str(folder / MANIFEST))
    if not (reason := staleness(found)):
        return found
    if rebuild or _is_abandoned(folder):
        return None
    raise stale(folder, reason)


def stale(folder: Path, reason: str) -> LoaderError:
    return LoaderError(
        f"The cache in {folder} is stale: {reason}. Use another folder, or pass rebuild=True to replace it"
    )


def _is_abandoned(folder: Path) -> bool:
    """A run failed before it finished a shard, so there is nothing to lose."""
    return not any(map(is_busy, folder.glob("shard-*.lock"))) and not any(folder.glob("shard-*.npz"))


def is_busy(path: Path) -> bool:
    """Whether another thread or process is writing this file."""
    try:
        with filelock.FileLock(path.with_suffix(".lock"), timeout=0):
            return False
    except filelock.Timeout:
        return True
    except (OSError, NotImplementedError):  # No locks here, so the work may be done twice.
        return False


def tidy(folder: Path) -> None:
    """Removes the locks of files that are finished. Whoever waits on one finds its file there."""
    for lock in [*folder.glob("shard-*.lock"), (folder / MANIFEST).with_suffix(".lock")]:
        if lock.with_suffix(".npz" if SHARD.fullmatch(f"{lock.stem}.npz") else ".json").exists():
            with contextlib.suppress(OSError):
                lock.unlink()


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except FileExistsError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space and run it again; finished shards are kept" if full else "Choose another folder"
        raise LoaderError(f"Cannot write the cache in {folder}: {error.strerror or error}. {fix}") from error


class Shards:
    """The records of each shard, from the source."""

    def __init__(self, node: Node, scope: Scope, manifest: Manifest) -> None:
        self.node, self.scope, self.manifest = node, scope, manifest
        self._cursor = node.start(scope)
        self.passed = 0  # Of the latest shard's records, with the bad ones.

    @property
    def ended(self) -> bool:
        return bool(self._cursor.epoch)

    @functools.cached_property
    def _marks(self) -> Marks:
        skips = self.manifest.recipe["on_error"] == "skip"
        return marks_of(self.node, skips=skips) if self.manifest.format_version > 1 else {}

    def for_a_thread(self) -> "Shards":
        self._marks  # noqa: B018  # The copy shares them.
        return copy.copy(self)

    def chunks(self, number: int) -> Iterator[tuple[Rows, Columns, Marks]]:
        size, self.passed = self.manifest.shard_records, 0
        chunk = model_rows(self.node) or max(64, min(4096, size // _CHUNKS_IN_A_SHARD))
        cursor = self.node.start(self.scope) if self.ended else self._cursor
        self._cursor = self.node.skip(self.scope, cursor, number * size - cursor.offset)
        while self.passed < size and not self.ended:
            count = min(size - self.passed, chunk)
            span, self._cursor = self.node.take(self.scope, self._cursor, count)
            first, whole = number * size + self.passed, span.whole()
            for own, columns in self._readable(whole):
                marks = {member: values[first:][own] for member, values in self._marks.items()}
                yield (rows := whole.pick(own)), self._with_smaller_images(rows, columns), marks
            self.passed += span.size

    def _readable(self, rows: Rows) -> Iterator[tuple[slice, Columns]]:
        for own, result in isolate_bad_rows(lambda own: rows.pick(own).read(None), len(rows), (RecordError,)):
            if not isinstance(result, Exception):
                yield own, result
            elif self.manifest.recipe["on_error"] == "skip":
                warn(f"Left a bad record out of the cache. {result}")
            else:
                result.add_note('To leave such records out of the cache, pass on_error="skip"')
                raise result

    def _with_smaller_images(self, rows: Rows, columns: Columns) -> Columns:
        sides = Sides(self.manifest.recipe.get("min_side"), self.manifest.recipe["max_side"])

        def smaller(entry: tuple[int, Any]) -> Any:
            row, data = entry
            try:
                return shrunk(data, sides) if kind_of(data) == "bytes" else data
            except BadRecord as error:
                # It keeps its place, so that the loader's `on_error` treats it as it would in the source.
                problem = record_error(origin_of(rows, row), str(error))
                warn(f"Cached a bad image as it is. {problem}")
                return data

        names = [name for name in self.manifest.recipe["images"] if name in columns]
        workers = self.scope.runtime.workers
        return columns | {name: workers.map(smaller, list(enumerate(columns[name]))) for name in names}


@dataclass
class Writer:
    shards: Shards
    folder: Path
    source: str  # Its fingerprint.

    def write(self, part: int, parts: int) -> None:
        """Every `parts`-th shard, from number `part`."""
        size, total = (manifest := self.shards.manifest).shard_records, manifest.shards
        if total is None:
            with progress_bar(f"Caching in {self.folder}", self.shards.node.length()) as bar:
                self._write_stream(bar)
        elif lacking := [number for number in range(part, total, parts) if not self._path(number).exists()]:
            rows = sum(min(size, (manifest.records or 0) - number * size) for number in lacking)
            with progress_bar(f"Caching in {self.folder}", rows) as bar:
                self._write_indexed(lacking, bar)
        tidy(self.folder)

    def _write_indexed(self, lacking: list[int], bar: Any) -> None:
        """First those that no other process is writing. For a model, each host begins at a place of its own."""

        def unless_busy(number: int) -> None:
            if not is_busy(self._path(number)):
                with jax_settings(x64):
                    self._write_shard(self.shards.for_a_thread(), number, bar)

        x64 = jax.enable_x64.value
        if model_rows(self.shards.node):
            first = len(lacking) * jax.process_index() // jax.process_count()
            run_all(unless_busy, lacking[first:] + lacking[:first], _MODEL_THREADS)
        else:
            for number in lacking:
                unless_busy(number)
        for number in lacking:
            self._write_shard(self.shards, number, bar)

    def _path(self, number: int) -> Path:
        return self.folder / shard_name(number)

    def _write_stream(self, bar: Any) -> None:
        for number in itertools.count():
            self._write_shard(self.shards, number, bar)
            if read_header(self._path(number).open("rb"), str(self._path(number)))["last"]:
                return

    def _write_shard(self, shards: Shards, number: int, bar: Any) -> None:
        if (path := self._path(number)).exists():
            return
        with file_lock(path), ShardWriter(path) as shard:
            if path.exists():
                return
            sources: dict[str, int] = {}
            for rows, columns, marks in shards.chunks(number):
                origins = [encode_origins(origin, sources) for origin in rows.origins()]
                with writing_to(self.folder):
                    shard.add(columns, origins, marks)
                bar.update(len(rows))
            bar.update(skipped := shards.passed - shard.rows)
            header = {"cache": self.shards.manifest.id, "source": self.source, "number": number}
            header |= {"accelerator": accelerator()} if model_rows(shards.node) else {}
            with writing_to(self.folder):
                shard.finish(header | {"last": shards.ended, "skipped": skipped, "sources": list(sources)})
