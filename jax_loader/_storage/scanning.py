"""Scans files side by side: on threads, and in processes once Python's own work is seen to hold them up."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, Generic, TypeVar

from jax_loader._base.cores import usable_cores
from jax_loader._base.locks import Lock
from jax_loader._base.progress import progress_bar
from jax_loader._storage.files import FileSet
from jax_loader._storage.parallel import run_all
from jax_loader._storage.scan_process import ScanFailed, ScanProcesses
from jax_loader._storage.scan_progress import listening

T = TypeVar("T")

_MOST_LANES = 8
_TRIAL = 0.5  # Seconds of CPU time that are spent on threads first.
_WORTH_PROCESSES = 2.0  # Seconds of CPU time that must be left. A process takes about 0.3 to start.


def scan_each(scan: Callable[[FileSet, int], T], files: FileSet) -> list[T]:
    """`scan(files, number)` of each file, with a progress bar. Only a scan that calls `report_progress` is moved."""
    lanes = min(len(files), _MOST_LANES, usable_cores() if files.local else _MOST_LANES)
    with (
        progress_bar(f"Indexing {files.location}", int(files.sizes.sum()), unit="B") as bar,
        ScanProcesses(scan, files) as processes,
    ):
        # Another process would lack a file system that was set up in this one.
        job = _Job(scan, files, bar, processes, may_move=files.local and lanes > 1)
        return run_all(job.scan, range(len(files)), lanes)


class _LeaveThread(BaseException):
    """Not an `Exception`, which a scan might take for a fault of its file."""


class _Job(Generic[T]):
    def __init__(
        self, scan: Callable[[FileSet, int], T], files: FileSet, bar: Any, processes: ScanProcesses[T], may_move: bool
    ) -> None:
        self._scan, self._files, self._bar, self._processes = scan, files, bar, processes
        self._may_move, self._slow = may_move, False
        self._began, self._total = time.process_time(), int(files.sizes.sum())
        self._reached, self._done = [0] * len(files), 0  # In bytes.
        self._lock = Lock()

    def scan(self, number: int) -> T:
        found = self._wherever_is_best(number)
        self._reach(number, 1)
        return found

    def _wherever_is_best(self, number: int) -> T:
        if not self._should_move():
            with contextlib.suppress(_LeaveThread):
                return self._on_thread(number, may_leave=True)
        with contextlib.suppress(ScanFailed):
            return self._processes.scan(number, lambda share: self._reach(number, share))
        found = self._on_thread(number, may_leave=False)  # If the file is at fault, this raises the error in full.
        self._may_move = False  # It was not, so the processes are.
        return found

    def _on_thread(self, number: int, *, may_leave: bool) -> T:
        def listener(share: float) -> None:
            if self._processes.closed:  # By Ctrl-C.
                raise CancelledError
            self._reach(number, share)
            if not self._slow:
                spent, left = time.process_time() - self._began, self._total - self._done
                self._slow |= spent >= _TRIAL and spent * left >= _WORTH_PROCESSES * self._done
            if may_leave and share < 0.5 and self._should_move():
                raise _LeaveThread

        with listening(listener):
            return self._scan(self._files, number)

    def _should_move(self) -> bool:
        return self._slow and self._may_move

    def _reach(self, number: int, share: float) -> None:
        with self._lock:
            if (step := round(min(share, 1) * self._files.size(number)) - self._reached[number]) > 0:
                self._reached[number] += step
                self._done += step
                self._bar.update(step)
