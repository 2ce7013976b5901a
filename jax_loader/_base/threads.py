"""Locks, latches and thread pools that Ctrl-C cannot leave broken.

The threads are daemons: `ThreadPoolExecutor` would make the interpreter wait at exit for work in flight.
"""

from __future__ import annotations

import _thread
import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_PROBE = 8
_SLOW = 100e-6  # Seconds that an item waits for a disk.
_LONGEST_TURN = 0.05
_turn = threading.RLock()


class Lock(_thread.RLock):  # type: ignore[misc]
    """Re-entrant, and meant for `with`.

    Python 3.14 handles signals after a built-in `__enter__` returns and before the block is protected. It does not do
    so after one written in Python. `__exit__` must stay built in, since signals are handled as any function starts.
    """

    def __enter__(self) -> bool:  # type: ignore[override]
        try:
            return self.acquire()
        except BaseException:
            try:  # noqa: SIM105  # `suppress` would run Python first.
                self.release()
            except RuntimeError:  # It was still waiting.
                pass
            raise


class Latch:
    """Opens once. Unlike `threading.Event`, it runs no Python while it waits, so Ctrl-C cannot leave it broken."""

    def __init__(self) -> None:
        self.is_open = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def open(self) -> None:
        self.is_open = True
        self._lock.release()

    def wait(self) -> None:
        # The timeout lets in a signal that the system handed to another thread.
        while not self.is_open and not self._lock.acquire(timeout=0.1):
            pass


class Workers:
    """Threads start with the first task and end with `close`."""

    def __init__(self, count: int, name: str) -> None:
        self.count = count
        self.closed = False
        self._name = name
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._starting = Lock()
        # With one thread, users' code that is not thread-safe must not meet itself through prefetch.
        self._turn = Lock() if count == 1 else contextlib.nullcontext()

    def submit(self, task: Callable[[], None]) -> None:
        """Runs `task`, which must not raise, on some thread: the caller's, once the pool is closed."""
        with self._starting:
            self._start_threads()
        self._tasks.put(task)
        # Checked last: `close` takes no lock, so the threads may have ended at any point above.
        if self.closed or not self._threads:
            _drain(self._tasks)

    def _start_threads(self) -> None:
        while len(self._threads) < self.count and not self.closed:
            thread = threading.Thread(target=_serve, args=(self._tasks,), name=self._name, daemon=True)
            try:
                thread.start()
            except RuntimeError:  # The interpreter is exiting, or has no threads to spare.
                return
            self._threads.append(thread)

    def map(self, fn: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """`fn` of each item. The caller works too, so nested calls cannot starve. Raises the first item's failure."""
        results: list[Any] = [None] * len(items)
        failures: dict[int, BaseException] = {}
        tickets = itertools.count()
        abandoned = False

        def work() -> None:
            while not (failures or abandoned) and (at := next(tickets)) < len(items):
                try:
                    if self.closed:
                        raise CancelledError
                    results[at] = fn(items[at])
                except KeyboardInterrupt:
                    raise
                except BaseException as error:
                    failures[at] = error

        def assist(busy: Lock) -> None:
            with busy:
                try:
                    work()
                except KeyboardInterrupt as error:
                    failures[-1] = error

        helpers = [Lock() for _ in range(min(self.count, len(items)) - 1)]
        try:
            for busy in helpers:
                self.submit(lambda busy=busy: assist(busy))  # type: ignore[misc]
            with self._turn:
                work()
            for busy in helpers:
                with busy:
                    pass
            if failures:
                raise failures[min(failures)]
        finally:
            abandoned = True
            failures.clear()  # Their tracebacks hold this frame, and the cycle would keep a whole batch alive.
        return results

    def close(self, wait: float = 0) -> None:
        """Ends the threads once their tasks are done. Without `wait` it never blocks, so a finaliser may call it."""
        self.closed = True
        self._tasks.put(None)
        deadline = time.monotonic() + wait
        for thread in self._threads if wait else ():
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))


def _serve(tasks: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while (task := tasks.get()) is not None:
        task()
        del task  # An idle thread must not keep a batch alive.
    tasks.put(None)  # For the next thread.


def _drain(tasks: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    """A task that raced with `close` still has someone waiting for it."""
    late = []
    try:
        while True:
            late.append(tasks.get_nowait())
    except queue.Empty:
        pass
    finally:
        tasks.put(None)
    for task in filter(None, late):
        task()


def run_all(work: Callable[[T], R], items: Sequence[T], threads: int = 16) -> list[R]:
    """`Workers.map` on threads that end with the call."""
    workers = Workers(max(1, min(threads, len(items))), "jax_loader io")
    try:
        results = workers.map(work, items)
        workers.close(wait=1)
        return results
    finally:
        workers.close()


def run_io(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """As `run_all`, but threads start only once the work is seen to wait, so a warm page cache pays nothing."""
    if len(items) == 1:
        return [work(items[0])]
    # Threads that make quick system calls side by side spend their time handing the GIL back and forth.
    try:
        _turn.acquire(timeout=_LONGEST_TURN)
        results = _while_quick(work, items)  # Python 3.13 would leave part of a loop here outside the `try`.
    finally:
        try:  # noqa: SIM105  # Ctrl-C could land in `suppress`, before the release.
            _turn.release()
        except RuntimeError:  # It never got its turn.
            pass
    return results + run_all(work, items[len(results) :]) if len(results) < len(items) else results


def _while_quick(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The results of the first items, until they are seen to wait."""
    results: list[R] = []
    while len(results) < len(items):
        slow = 0
        for item in items[len(results) : len(results) + _PROBE]:
            wall, busy = time.perf_counter(), time.thread_time()
            results.append(work(item))
            slow += time.perf_counter() - wall - (time.thread_time() - busy) > _SLOW
        if 2 * slow >= _PROBE:  # One or two may only have lost the core to a decoder.
            break
        results += map(work, items[len(results) : len(results) + 3 * _PROBE])
    return results
