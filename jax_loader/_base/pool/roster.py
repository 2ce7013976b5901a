"""Decides when a pool starts a worker and when it kills one.

A hang cannot be told from slow work, so a stalled task is copied to a second worker, and its first worker is killed
only once the copy has finished. If every worker has stalled, one spare starts, to run the copies.
"""

from __future__ import annotations

import queue
from dataclasses import dataclass, field
from time import monotonic

from jax_loader._base.pool.messages import Frames
from jax_loader._base.threads import Lock

_SLOWER = 4  # Work is late when it takes this many times as long as earlier work did, and at least these seconds:
_COPY_AFTER, _STALL_AFTER, _COLD_STALL_AFTER, _START_STALL_AFTER = 1.0, 2.0, 5.0, 30.0
_KILLS_TO_DOUBLE = 5  # A task's time doubles after this many killed attempts, so any task that can finish does.
_LONGEST_TICK = 1.0  # A longer gap between polls means that this process was stopped, which is no worker's fault.


@dataclass(eq=False)
class Task:
    request: Frames
    rank: tuple[int, ...]  # The lowest goes first.
    suspect: bool = False  # Its rows were in a worker that died.
    wanted: bool = True
    copied: bool = False
    kills: int = 0
    outcomes: queue.SimpleQueue[Frames | Exception] = field(default_factory=queue.SimpleQueue)

    def __lt__(self, other: Task) -> bool:
        return self.rank < other.rank


@dataclass(eq=False)
class Slot:
    """One worker, from its launch to its end."""

    ready: bool = False
    warm: bool = False  # It has finished a task. The first also pays for imports and caches.
    task: Task | None = None
    seconds: float = 0.0  # Spent on that task, or on starting.
    ticked: float = field(default_factory=monotonic)

    def tick(self) -> None:
        before, self.ticked = self.ticked, monotonic()
        self.seconds += min(self.ticked - before, _LONGEST_TICK)


class Roster:
    """The slots of a pool of `count` workers. Without `watch_stalls`, no task is ever copied or killed."""

    def __init__(self, count: int, watch_stalls: bool) -> None:
        self._count, self._watch_stalls, self._lock = count, watch_stalls, Lock()
        self._slots: list[Slot] = []  # Oldest first.
        self._longest_start = self._longest_cold = self._longest_warm = self._recent = 0.0

    def join(self) -> Slot | None:
        """A slot for another worker, if one is needed."""
        with self._lock:
            if len(self._slots) < self._count or (len(self._slots) == self._count and self._all_stalled()):
                self._slots.append(Slot())
                return self._slots[-1]
            return None

    def leave(self, slot: Slot) -> None:
        with self._lock:
            self._slots = [other for other in self._slots if other is not slot]

    def has_spare(self) -> bool:
        return len(self._slots) > self._count

    def busy(self) -> int:
        return sum(slot.task is not None for slot in self._slots)

    def assign(self, slot: Slot, task: Task) -> None:
        with self._lock:
            slot.task, slot.seconds, slot.ticked = task, 0.0, monotonic()

    def finish(self, slot: Slot) -> None:
        """Notes that the worker has started, or has done its task, and learns how long that may take."""
        with self._lock:
            slot.tick()
            if not slot.ready:
                self._longest_start = max(self._longest_start, slot.seconds)
            elif slot.warm:
                self._longest_warm = max(self._longest_warm, slot.seconds)
            else:
                self._longest_cold = max(self._longest_cold, slot.seconds)
            if slot.task and slot.task.wanted:
                self._recent = max(slot.seconds, 0.9 * self._recent)
            slot.ready, slot.warm, slot.task, slot.seconds = True, slot.ready, None, 0.0

    def needs_copy(self, slot: Slot) -> bool:
        if not self._watch_stalls or not slot.task or slot.task.copied:
            return False
        return slot.seconds > max(_COPY_AFTER, _SLOWER * self._recent) if self._recent else self.is_stalled(slot)

    def is_stalled(self, slot: Slot) -> bool:
        if not self._watch_stalls or slot.seconds <= _STALL_AFTER:
            return False
        with self._lock:
            if not slot.task:
                return not slot.ready and slot.seconds > max(_START_STALL_AFTER, _SLOWER * self._longest_start)
            if slot.warm and not self._is_copy(slot):
                least, longest = _STALL_AFTER, self._longest_warm or self._longest_cold
            else:
                least, longest = _COLD_STALL_AFTER, max(self._longest_warm, self._longest_cold)
            return slot.seconds > max(least, _SLOWER * longest) * 2 ** (slot.task.kills // _KILLS_TO_DOUBLE)

    def dismiss(self, slot: Slot) -> bool:
        """Whether this worker must be killed now. If so, its slot is given up."""
        if not self.has_spare() and not self.is_stalled(slot):
            return False
        with self._lock:
            task = slot.task
            if task and self.is_stalled(slot) and (not task.wanted or self._is_copy(slot)):
                task.kills += task.wanted
            elif not self.has_spare() or slot is not self._least_useful():
                return False
            elif task and task.wanted:
                # No spare had room, or it stalled on another task. This may be healthy work, so it gets twice the time.
                task.kills += _KILLS_TO_DOUBLE
            self.leave(slot)
            return True

    def _least_useful(self) -> Slot | None:
        """The worker to kill while there is one too many."""
        if self._all_stalled():  # The one that loses the least work makes room for a new spare.
            return min(self._slots, key=lambda slot: (slot.task is None, slot.seconds))
        working = [slot for slot in self._slots if slot.ready and not self.is_stalled(slot)]
        free = [slot for slot in self._slots if not (slot.task and slot.task.wanted) and working not in ([], [slot])]
        return min(reversed(free), key=lambda slot: (slot.ready, slot.task is None), default=None)

    def _all_stalled(self) -> bool:
        return all(map(self.is_stalled, self._slots))

    def _is_copy(self, slot: Slot) -> bool:
        return any(other.task is slot.task and other.seconds > slot.seconds for other in self._slots)
