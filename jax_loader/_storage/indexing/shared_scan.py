"""One scan, divided among the hosts and processes that have the same cache folder. They never talk to each other.

Each job has a file, which is locked while someone scans it and then holds the result. A lock ends with its process, so
a host that dies delays nobody, and a scan that is interrupted goes on from where it was.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from jax_loader._base.columns import Indices
from jax_loader._base.threads import run_all
from jax_loader._storage.array_file import Found, dump_arrays, flatten, map_arrays, values_of
from jax_loader._storage.files import FileSet
from jax_loader._storage.scanning import MOST_AT_ONCE, Job, scan_each


class SharedScan:
    def __init__(self, folder: Path, scan: Callable[..., Found], files: FileSet, keys: Indices, jobs: list[Job]):
        self._folder, self._files, self._jobs = folder, files, jobs
        self._take = functools.partial(_take, folder, scan, keys)
        self._own: list[Found | None] = [None] * len(jobs)

    @classmethod
    def begin(
        cls, index: Path, stamp: str, scan: Callable[..., Found], files: FileSet, keys: Indices, jobs: list[Job]
    ) -> SharedScan | None:
        """Does the jobs that nobody else has taken. `None` if the cache folder cannot be written."""
        shared = cls(index.with_suffix(".scan"), scan, files, keys, jobs)
        try:
            shared._folder.mkdir(parents=True, exist_ok=True)
        except OSError:
            return None
        if not map_arrays(index, stamp):  # The others may have just finished, and removed the folder.
            shared._own = scan_each(functools.partial(shared._take, False), files, jobs)
        return shared

    def collect(self) -> list[Found]:
        """Every job's result. It waits for those in progress, and does any that were given up."""

        def result(at: int) -> Found:
            return self._own[at] or self._take(True, self._files, *self._jobs[at]) or {}

        return run_all(result, range(len(self._jobs)), MOST_AT_ONCE)

    def end(self) -> None:
        """Once the index is stored. The folder goes in one step, so that nobody takes its jobs for undone."""
        with contextlib.suppress(OSError):
            shutil.rmtree(self._folder.rename(self._folder.with_suffix(f".{os.urandom(8).hex()}")))


def _take(
    folder: Path, scan: Callable[..., Found], keys: Indices, wait: bool, files: FileSet, *job: int
) -> Found | None:
    """The job's result. Without `wait`, `None` if it is someone else's."""
    path = folder / "_".join(map(str, (keys[job[0]], *job[1:])))
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        return None if isinstance(error, FileNotFoundError) and not wait else scan(files, *job)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return None
        except OSError:  # With no locks some work is repeated, and still safe.
            pass
        if not wait and os.fstat(descriptor).st_size:
            return None
        if stored := map_arrays(path, None, copy=True):
            return values_of(stored)
        found = scan(files, *job)
        with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as file:
            file.truncate()
            dump_arrays(file, "", flatten([found]))
        return found
    finally:
        os.close(descriptor)
