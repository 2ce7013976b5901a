"""Files on a mounted disk."""

from __future__ import annotations

import errno
import functools
import itertools
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import LoaderError
from jax_loader._base.retry import is_transient, retrying
from jax_loader._base.threads import run_io
from jax_loader._storage.arrays import decode
from jax_loader._storage.cache_folder import atomic_write
from jax_loader._storage.store import ABSENT, FOLDER, Data, File, changed, is_system_file

T = TypeVar("T")
_NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_REMEMBERED = 1 << 15
_TICK = 0.01  # Seconds. The clock that stamps files advances at least this often.


class LocalStore:
    """Holds no file open between calls."""

    local = True

    def __init__(self) -> None:
        self._change_times: dict[bytes, int] = {}  # Of the first files that it looked at, to spare a second `stat`.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LocalStore, ()

    def shown(self, path: bytes) -> str:
        return decode(path)

    def look(self, paths: Sequence[bytes]) -> list[File]:
        has_room = len(self._change_times) + len(paths) <= _REMEMBERED
        return run_io(functools.partial(_look, self._change_times if has_room else None), paths)

    def change_times(self, paths: Sequence[bytes], *, as_listed: bool) -> Indices:
        """Each file's `ctime`. It returns once the clock has passed them all, so a later change gives another."""
        known = list(map(self._change_times.get, paths)) if as_listed else [None]
        times = np.array(run_io(_change_time, paths) if None in known else known, np.int64)
        if abs(age := time.time() - times.max(initial=0) / 1e9) < _TICK:
            time.sleep(_TICK - age)
        return times

    def walk(self, folder: bytes, enter: Callable[[bytes], bool], keep: Callable[[bytes], bool]) -> Iterator[File]:
        # A link to a folder on the way here, or above the top, is a loop.
        pending = [(b"", frozenset(_ancestors(folder)))]
        while pending:
            prefix, above = pending.pop()
            names = []
            for entry in _entries(os.path.join(folder, prefix)):
                name = prefix + entry.name
                if is_system_file(entry.name):
                    continue
                if not (os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()):
                    if keep(name):
                        names.append(name)
                elif enter(name) and (real := os.path.realpath(entry.path)) not in above:
                    pending.append((name + b"/", above | {real}))
            top = os.path.join(folder, b"")
            for name, found in zip(names, self.look([top + name for name in names]), strict=True):
                yield File(name, found.size, found.stamp)

    def read_spans(self, spans: Sequence[tuple[File, int, int]]) -> Sequence[Data]:
        """Into one buffer, which gets huge pages. A buffer for each file costs more in page faults than the read."""
        bounds = [0, *itertools.accumulate(stop - start for _, start, stop in spans)]
        whole = np.empty(bounds[-1], np.uint8).data
        views = [whole[start:stop] for start, stop in itertools.pairwise(bounds)]
        run_io(_read_into, [(file, start, view) for (file, start, _), view in zip(spans, views, strict=True)])
        return views

    def write(self, path: bytes, data: bytes) -> None:
        target = Path(os.fsdecode(path))
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(target) as file:
                file.write(data)
        except OSError as error:
            raise LoaderError(f"Cannot write {decode(path)}: {error.strerror}") from error


def _change_time(path: bytes) -> int:
    try:
        return os.stat(path).st_ctime_ns
    except (OSError, ValueError):  # Reading the file says what is wrong.
        return 0


def guarded(action: Callable[[], T], file: File) -> T:
    """Runs `action` on a listed file, with retries, and says in our words what went wrong."""
    try:
        return retrying(action, f"Reading {decode(file.path)}")
    except OSError as error:
        if error.errno in _NOTHING_THERE:
            raise changed(decode(file.path), file, ABSENT) from None
        raise LoaderError(f"Cannot read {decode(file.path)}: {error.strerror}") from error


def confirm(file: File, now: os.stat_result) -> None:
    if now.st_size != file.size or now.st_mtime_ns != file.stamp:
        raise changed(decode(file.path), file, now.st_size)


def confirm_now(file: File) -> None:
    try:
        now = os.stat(file.path)
    except OSError:  # The first try is bare, since retrying costs a call for each file.
        now = guarded(lambda: os.stat(file.path), file)
    confirm(file, now)


def _read_into(job: tuple[File, int, memoryview]) -> None:
    try:
        _copy(*job)
    except OSError:  # The first try is bare, since retrying costs a call for each file.
        guarded(lambda: _copy(*job), job[0])


def _copy(file: File, start: int, view: memoryview) -> None:
    descriptor = os.open(file.path, os.O_RDONLY)
    try:
        done = os.preadv(descriptor, (view,), start)
        while done < len(view) and (more := os.preadv(descriptor, (view[done:],), start + done)):
            done += more
        confirm(file, os.fstat(descriptor))  # Afterwards, so that a write during the read is caught too.
    finally:
        os.close(descriptor)
    if done < len(view):
        raise OSError(errno.EIO, "The read came back short")


def _look(change_times: dict[bytes, int] | None, path: bytes) -> File:
    try:
        found = os.stat(path)
    except ValueError:  # A NUL in the name.
        return File(path, ABSENT, 0)
    except OSError as error:
        if error.errno in _NOTHING_THERE:
            return File(path, ABSENT, 0)
        if not is_transient(error):
            raise
        found = retrying(lambda: os.stat(path), f"Looking at {decode(path)}")
    if stat.S_ISREG(found.st_mode):
        if change_times is not None:
            change_times[path] = found.st_ctime_ns
        return File(path, found.st_size, found.st_mtime_ns)
    return File(path, FOLDER if stat.S_ISDIR(found.st_mode) else ABSENT, 0)


def _entries(folder: bytes) -> list[os.DirEntry[bytes]]:
    return retrying(lambda: list(os.scandir(folder)), f"Listing {decode(folder)}")


def _ancestors(folder: bytes) -> Iterator[bytes]:
    for path in (folder, os.path.realpath(folder)):
        yield os.path.realpath(path)
        while (parent := os.path.dirname(path)) != path:
            yield os.path.realpath(path := parent)
