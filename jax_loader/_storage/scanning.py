"""Scans files in parallel: on threads, or in processes where Python's own work would take long."""

import contextlib
import contextvars
import functools
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from jax_loader._base.processes import process_pool, usable_cores
from jax_loader._base.reporting import on_progress, progress_bar
from jax_loader._base.threads import run_all
from jax_loader._storage.files import FileSet

T = TypeVar("T")

_MOST_AT_ONCE = 8
_TRIAL_BYTES = 64 << 20  # A larger file takes too long to time by itself.
_WORTH_PROCESSES = 5.0  # Seconds of CPU time. A process takes about one to start.


def scan_each(scan: Callable[[FileSet, int], T], files: FileSet) -> list[T]:
    """`scan(files, number)` of each file, with a progress bar.

    The smallest file is scanned first, and its CPU time tells whether the rest are worth processes.
    """
    lanes, total = min(_MOST_AT_ONCE, usable_cores() if files.local else _MOST_AT_ONCE), int(files.sizes.sum())
    found: dict[int, T] = {}
    reached = [0] * len(files)
    with progress_bar(f"Indexing {files.location}", total, unit="B") as bar:

        def advance(number: int, share: float) -> None:
            bar.update(more := max(0, round(share * files.size(number)) - reached[number]))
            reached[number] += more

        def keep(number: int, result: T) -> None:
            found[number] = result
            advance(number, 1)

        def scan_here(number: int) -> None:
            (context := contextvars.copy_context()).run(on_progress.set, functools.partial(advance, number))
            keep(number, context.run(scan, files, number))

        # Another process would lack a file system that was set up in this one.
        slow = files.local and lanes > 1 and len(files) > 1
        trial = int(np.where(files.sizes, files.sizes, total).argmin())
        if slow and (size := files.size(trial)) < _TRIAL_BYTES:
            began = time.thread_time()
            scan_here(trial)
            slow = (time.thread_time() - began) * min((total - size) / max(size, 1), 4 * len(files)) >= _WORTH_PROCESSES
        if slow:
            _in_processes(scan, files, [number for number in range(len(files)) if number not in found], lanes, keep)
        run_all(scan_here, [number for number in range(len(files)) if number not in found], lanes)
    return [found[number] for number in range(len(files))]


def _in_processes(
    scan: Callable[[FileSet, int], T], files: FileSet, numbers: list[int], lanes: int, keep: Callable[[int, T], None]
) -> None:
    """Stops at any failure. Threads then scan what is left, and raise the error in full if a file is at fault."""
    pool, share = process_pool(min(lanes, len(numbers))), -(-len(numbers) // (16 * lanes))
    try:
        with contextlib.suppress(Exception):
            results = pool.map(functools.partial(scan, files), numbers, chunksize=share)
            for number, result in zip(numbers, results, strict=True):
                keep(number, result)
    finally:
        pool.shutdown(kill_workers=True)
