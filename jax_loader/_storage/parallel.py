"""Maps on threads that end with the call."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

WAITING_THREADS = 16
_PROBE = 8
_SLOW = 100e-6  # Seconds that an item waits for a disk.
_LONGEST_TURN = 0.05
_turn = threading.RLock()


def run_all(work: Callable[[T], R], items: Sequence[T], threads: int = WAITING_THREADS) -> list[R]:
    """`work` of each item, in order. After a failure no more are started, and the earliest item's error is raised."""
    results: list[Any] = [None] * len(items)
    errors: dict[int, Exception] = {}
    tickets = itertools.count()
    stopped = False

    def drain() -> None:
        while not (errors or stopped) and (ticket := next(tickets)) < len(items):
            try:
                results[ticket] = work(items[ticket])
            except Exception as error:
                errors[ticket] = error

    helpers = []
    try:
        for _ in range(min(threads, len(items)) - 1):
            helper = threading.Thread(target=drain, name="jax_loader-io", daemon=True)
            try:
                helper.start()
            except RuntimeError:  # The interpreter is leaving, or has no threads to spare.
                break
            helpers.append(helper)
        drain()
        for helper in helpers:
            helper.join()
        if errors:
            raise errors[min(errors)]
        return results
    finally:
        stopped = True
        errors.clear()  # They refer to this frame.


def run_io(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """As `run_all`, but threads start only once the work is seen to wait, so a warm page cache pays nothing."""
    results: list[R] = []
    # Threads that make quick system calls side by side spend their time handing the GIL back and forth.
    try:
        _turn.acquire(timeout=_LONGEST_TURN)
        while len(results) < len(items):
            slow = 0
            for item in items[len(results) : len(results) + _PROBE]:
                wall, busy = time.perf_counter(), time.thread_time()
                results.append(work(item))
                slow += time.perf_counter() - wall - (time.thread_time() - busy) > _SLOW
            if 2 * slow >= _PROBE:  # One or two may only have lost the core to a decoder.
                break
            results += map(work, items[len(results) : len(results) + 3 * _PROBE])
    finally:
        try:  # noqa: SIM105  # Ctrl-C could land in `suppress`, before the release.
            _turn.release()
        except RuntimeError:  # It never got its turn.
            pass
    return results + run_all(work, items[len(results) :])
