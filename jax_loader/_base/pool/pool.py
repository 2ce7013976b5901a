"""Hands tasks to workers, and replaces workers that die or hang."""

from __future__ import annotations

import contextlib
import math
import queue
from collections.abc import Callable
from concurrent.futures import CancelledError
from time import monotonic, sleep
from typing import Any

from jax_loader._base.errors import LoaderError
from jax_loader._base.meter import LOST_WORKERS, Meter
from jax_loader._base.pool.backend import POLL, Worker, WorkerLost
from jax_loader._base.pool.messages import Frames, loads
from jax_loader._base.pool.roster import Roster, Slot, Task
from jax_loader._base.pool.server import Failure, with_limits
from jax_loader._base.reporting import warn
from jax_loader._base.threads import Workers

TRIES = 3  # Workers that one item may kill by itself.
_STARTING_FOR = 30.0  # Seconds after which workers that keep dying as they start are given up.
_LONG_START = 60.0
_LONG_STALL = 120.0


class _Dismissed(Exception):
    """The roster wants this worker killed."""


class Pool:
    """A thread for each worker takes the next task whenever that worker is free, so a slow one just gets fewer.

    Args:
        launch: From `Backend.launcher`.
        count: How many workers.
        meter: Receives the workers' totals.
        watch_stalls: Whether tasks are of a like size and may run twice at once, so that hangs can be found.
    """

    def __init__(self, launch: Callable[[], Worker], count: int, meter: Meter, *, watch_stalls: bool) -> None:
        self.count, self._launch, self._meter = count, launch, meter
        self._tasks: queue.PriorityQueue[Task] = queue.PriorityQueue()
        self._roster = Roster(count, watch_stalls)
        self._registry: dict[Any, Any] = {}  # Of the warnings that have been shown.
        self._overdue_at = monotonic() + _LONG_START  # Until a worker has started.
        self._threads = Workers(count + watch_stalls, "jax_loader worker")  # One is for the spare.
        for _ in range(self._threads.count):
            self._threads.submit(self._supervise)

    def submit(self, task: Task) -> None:
        self._tasks.put(task)

    def idle(self) -> int:
        """About how many workers have nothing to do."""
        return self.count - self._roster.busy() - self._tasks.qsize()

    def result(self, task: Task, describe: Callable[[], str] = lambda: "one task") -> Any:
        """The task's value. Raises its error, or `WorkerLost`. `describe` names its input, should it seem to hang."""
        value, warnings, totals = loads(self._reply(task, describe))
        for node_id, (records, seconds) in totals.items():
            self._meter.add(node_id, records, seconds)
        for warning in warnings:
            warning.repeat(self._registry)
        if not isinstance(value, Failure):
            return value
        try:
            raise value.rebuilt()
        finally:
            del value  # The traceback holds this frame.

    def _reply(self, task: Task, describe: Callable[[], str]) -> Frames:
        warn_at = monotonic() + _LONG_STALL
        while True:
            self._check_open()
            try:
                outcome = task.outcomes.get(timeout=POLL)
            except queue.Empty:
                if monotonic() > self._overdue_at:
                    self._overdue_at = math.inf
                    warn(f"No worker has started in {_LONG_START:.0f} s. On Ray, `ray status` shows what they wait for")
                if task.kills and monotonic() > warn_at:
                    warn_at = math.inf
                    warn(
                        f"Workers have spent {_LONG_STALL:.0f} s on {describe()}, and the loader is still waiting. "
                        "If the code that reads or maps them can hang, give it a timeout"
                    )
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
                self._check_open()
                if not (slot := self._roster.join()):
                    sleep(POLL)
                    continue
                try:
                    self._keep_worker(slot)
                except WorkerLost:
                    self._meter.add(LOST_WORKERS, 1, 0)
                except _Dismissed:
                    if slot.task and slot.task.wanted:
                        self.submit(slot.task)
                    elif slot.task and self._roster.is_stalled(slot):
                        self._meter.add(LOST_WORKERS, 1 + slot.task.kills, 0)
                finally:
                    self._roster.leave(slot)

    def _keep_worker(self, slot: Slot) -> None:
        try:
            worker = self._started(slot)
        except (CancelledError, _Dismissed):
            raise
        except Exception as error:
            while self._roster.has_spare():  # The run can go on without it.
                sleep(POLL)
                self._check(slot)
            self._next_task(slot).outcomes.put(error)
            return
        try:
            while True:
                self._run(slot, worker, self._next_task(slot))
        finally:
            worker.kill()

    def _started(self, slot: Slot) -> Worker:
        deadline = monotonic() + _STARTING_FOR
        while True:
            self._check_open()
            with contextlib.ExitStack() as unless_ready:
                unless_ready.callback((worker := self._launch()).kill)
                try:
                    self._call(slot, worker, [])
                except WorkerLost as loss:
                    if monotonic() > deadline:
                        raise LoaderError(
                            f"Workers keep dying as they start: {loss}. Each loads the source, so check that there "
                            "is memory for all, and see what they printed"
                        ) from None
                else:
                    unless_ready.pop_all()
                    self._roster.finish(slot)
                    self._overdue_at = math.inf
                    return worker

    def _next_task(self, slot: Slot) -> Task:
        while True:
            self._check(slot)
            with contextlib.suppress(queue.Empty):
                if (task := self._tasks.get(timeout=POLL)).wanted:
                    return task

    def _run(self, slot: Slot, worker: Worker, task: Task) -> None:
        self._roster.assign(slot, task)
        if task.suspect:  # It must not be blamed for a worker that died while idle.
            try:
                self._call(slot, worker, [])
            except WorkerLost:
                self.submit(task)
                raise
        outcome: Frames | Exception
        try:
            outcome = self._call(slot, worker, task.request)
        except _Dismissed:
            raise
        except WorkerLost as loss:
            task.outcomes.put(loss)
            raise WorkerLost from None
        except Exception as error:
            outcome = error
        self._roster.finish(slot)
        if task.wanted:
            task.wanted = False
            task.outcomes.put(outcome)

    def _call(self, slot: Slot, worker: Worker, request: Frames) -> Frames:
        return worker.call(with_limits(request), lambda: self._check(slot))

    def _check(self, slot: Slot) -> None:
        """Raises if the slot's worker must end, and copies its task if that is late."""
        self._check_open()
        slot.tick()
        if self._roster.dismiss(slot):
            raise _Dismissed
        if slot.task and self._roster.needs_copy(slot):
            slot.task.copied = True
            self.submit(slot.task)

    def _check_open(self) -> None:
        if self._threads.closed:
            raise CancelledError

    def close(self, wait: float = 0) -> None:
        """Each thread then kills its worker. Without `wait` it never blocks, so a finaliser may call it."""
        self._threads.close(wait)
