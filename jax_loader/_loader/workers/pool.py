"""Hands tasks to workers, replaces those that are lost, and repeats the tasks of those that stall."""

from __future__ import annotations

import abc
import contextlib
import itertools
import math
import queue
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from threading import get_ident
from time import monotonic
from typing import Any, Protocol

from jax_loader._base.errors import LoaderError
from jax_loader._base.meter import LOST_WORKERS, Meter
from jax_loader._base.reporting import warn
from jax_loader._base.threads import Workers
from jax_loader._loader.workers.messages import Frames

_POLL = 0.05  # Seconds. Closing takes no lock, so all waits look for it this often.
_LEAST_PATIENCE = 1.0
_STARTING_FOR = 30.0  # Seconds after which workers that keep dying as they start are given up.
_LONG_START = 60.0
# `(future, check=None)`: its result, or `CancelledError` once the pool is closed. `check()` is called while it waits.
ResultOf = Callable[..., Any]


class WorkerLost(Exception):
    """A worker died, or its machine did. The message says how."""


class Worker(Protocol):
    def call(self, request: Frames, result_of: ResultOf) -> Frames:
        """`Server.__call__` in the worker, or `WorkerLost`."""

    def kill(self) -> None: ...


class Backend(abc.ABC):
    """Where workers run."""

    count: int

    @abc.abstractmethod
    def threads(self) -> int:
        """For each worker, unless the user chooses."""

    @abc.abstractmethod
    def launcher(self, source: Frames) -> Callable[[], Worker]:
        """A function that starts a worker with a `Server` of `source`."""


class Task:
    def __init__(self, request: Frames, rank: tuple[int, ...], suspect: bool) -> None:
        self.request, self.rank = request, rank  # The lowest rank goes first.
        self.outcomes: queue.SimpleQueue[Frames | Exception] = queue.SimpleQueue()
        self.began = math.inf  # When a worker last took it.
        self.wanted = True
        self.suspect = suspect  # Its rows were in a worker that was lost.

    def __lt__(self, other: Task) -> bool:
        return self.rank < other.rank


class Pool:
    """A thread for each worker takes the next task whenever that worker is free, so a slow one just gets fewer."""

    def __init__(self, launch: Callable[[], Worker], count: int, meter: Meter) -> None:
        self.count, self.tickets = count, itertools.count()
        self._launch, self._meter = launch, meter
        self._tasks: queue.PriorityQueue[Task] = queue.PriorityQueue()
        self._busy: set[int] = set()  # The threads whose workers have a task.
        self._slowest = 0.0  # Of recent tasks, in seconds.
        self._overdue_at = monotonic() + _LONG_START  # Until a worker has started.
        self._threads = Workers(count, "jax_loader worker")
        for _ in range(count):
            self._threads.submit(self._supervise)

    def submit(self, task: Task) -> None:
        self._tasks.put(task)

    def idle(self) -> int:
        """About how many workers have nothing to do."""
        return self.count - len(self._busy) - self._tasks.qsize()

    def result(self, task: Task) -> Frames:
        """The first reply. A task that takes far longer than others did goes to another worker as well."""
        patience = 1
        while True:
            self._check_open()
            try:
                outcome = task.outcomes.get(timeout=_POLL)
            except queue.Empty:
                if monotonic() > self._overdue_at:
                    self._overdue_at = math.inf
                    warn(f"No worker has started in {_LONG_START:.0f} s. On Ray, `ray status` shows what they wait for")
                if self._slowest and monotonic() - task.began > patience * max(_LEAST_PATIENCE, 4 * self._slowest):
                    task.began, patience = math.inf, 2 * patience
                    self.submit(task)
                continue
            if not isinstance(outcome, Exception):
                return outcome
            try:
                raise outcome
            finally:
                del outcome  # The traceback holds this frame.

    def _supervise(self) -> None:
        with contextlib.suppress(CancelledError):
            while True:
                try:
                    worker = self._started()
                except CancelledError:
                    raise
                except Exception as error:
                    self._next_task().outcomes.put(error)
                    continue
                try:
                    while True:
                        self._run(worker, self._next_task())
                except WorkerLost:
                    self._meter.add(LOST_WORKERS, 1, 0)
                finally:
                    worker.kill()

    def _started(self) -> Worker:
        deadline = monotonic() + _STARTING_FOR
        while True:
            self._check_open()
            with contextlib.ExitStack() as unless_ready:
                unless_ready.callback((worker := self._launch()).kill)
                try:
                    worker.call([], self._result_of)
                except WorkerLost as loss:
                    if monotonic() > deadline:
                        raise LoaderError(
                            f"Workers keep dying as they start: {loss}. Each loads the source, so check that there "
                            "is memory for all, and see what they printed"
                        ) from None
                else:
                    unless_ready.pop_all()
                    self._overdue_at = math.inf
                    return worker

    def _next_task(self) -> Task:
        self._busy.discard(get_ident())
        while True:
            self._check_open()
            with contextlib.suppress(queue.Empty):
                if (task := self._tasks.get(timeout=_POLL)).wanted:
                    self._busy.add(get_ident())
                    return task

    def _run(self, worker: Worker, task: Task) -> None:
        began = task.began = monotonic()
        if task.suspect:  # It must not be blamed for a worker that died while idle.
            try:
                worker.call([], self._result_of)
            except WorkerLost:
                self.submit(task)
                raise
        try:
            reply = worker.call(task.request, self._result_of)
        except Exception as error:
            task.outcomes.put(error)
            if isinstance(error, WorkerLost):
                raise WorkerLost from None
        else:
            if task.wanted:
                task.wanted, self._slowest = False, max(monotonic() - began, 0.9 * self._slowest)
                task.outcomes.put(reply)

    def _result_of(self, future: Future[Any], check: Callable[[], None] = lambda: None) -> Any:
        while not wait([future], _POLL).done:
            self._check_open()
            check()
        return future.result()

    def _check_open(self) -> None:
        if self._threads.closed:
            raise CancelledError

    def close(self, wait: float = 0) -> None:
        """Each thread then kills its worker. Without `wait` it never blocks, so a finaliser may call it."""
        self._threads.close(wait)
