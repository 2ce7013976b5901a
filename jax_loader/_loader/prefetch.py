"""Prefetch: a cache of guesses, keyed by place. A wrong guess costs time and nothing else."""

from __future__ import annotations

from collections import deque
from concurrent.futures import CancelledError
from time import perf_counter, thread_time

from jax_loader._base.limits import limits
from jax_loader._base.locks import Lock
from jax_loader._base.workers import Latch, Workers
from jax_loader._loader.producer import Made, Producer
from jax_loader._state.cursor import Place

# Handing a batch between threads costs about a tenth of this, so quicker batches are made by the caller.
_WORTH_A_THREAD = 1e-3
# So are batches of pure computation up to this long, if the caller comes straight back, as it does while JAX's dispatch
# runs ahead of the device. There is then nothing to overlap, and threads would only fight over the GIL.
_WORTH_A_THREAD_FOR_AN_IDLE_CALLER = 6e-3


class _Job:
    def __init__(self, place: Place) -> None:
        self.place = place
        self.after: Place | None = None
        self.outcome: Made | BaseException | None = None
        self.unwanted = False
        self.done = Latch()


class Prefetcher:
    def __init__(self, producer: Producer, depth: int, *, always_threaded: bool) -> None:
        self._producer, self._depth = producer, depth
        # Ctrl-C in the middle of a DALI call would lose its batch, so DALI never runs on the caller's thread.
        self._always_threaded = always_threaded
        self._workers = Workers(depth + 1, "jax_loader prefetch")
        self._lock = Lock()
        self._guesses: deque[_Job] = deque()
        self._newest: _Job | None = None  # The next guess follows this job.
        self._allowed = 0
        self._quick_streak = 0
        self._left = self._away = 0.0  # When the caller last had a batch, and how long it then took to come back.

    def get(self, place: Place) -> Made:
        """Each batch goes to exactly one caller, who may then donate it."""
        self._away = perf_counter() - self._left
        made = self._get(place)
        self._left = perf_counter()
        return made

    def _get(self, place: Place) -> Made:
        with self._lock:
            job = self._claim(place)
            direct = job is None and not self._always_threaded and (self._quick_streak > 2 or not self._depth)
            if job is None and not direct:
                # Guesses wait for this batch: they would only slow it down.
                job = self._newest = _Job(place)
                self._submit(job)
            self._guess()
        if job is None:
            began = perf_counter(), thread_time()
            made = self._producer.make(self._producer.plan(place))
            self._clock(began)
            return made
        try:
            job.done.wait()
        except BaseException:
            self._guesses.appendleft(job)  # After Ctrl-C, the same state finds its batch still on the way.
            raise
        outcome, job.outcome = job.outcome, None
        if not isinstance(outcome, Made):
            assert outcome is not None
            try:
                raise outcome
            finally:
                del outcome  # The traceback holds this frame.
        with self._lock:
            quick = self._quick_streak > 2 and not self._always_threaded
            self._allowed = 0 if quick else min(self._depth, max(1, limits.prefetch_bytes // max(1, outcome.size)))
            self._guess()
        return outcome

    def _claim(self, place: Place) -> _Job | None:
        guesses = self._guesses  # `close` may replace it at any moment.
        while guesses:
            job = guesses.popleft()
            if job.place == place:
                return job
            job.unwanted = True
        self._newest, self._allowed = None, 0
        return None

    def _guess(self) -> None:
        newest = self._newest
        if newest and newest.after and len(self._guesses) < self._allowed and not self._workers.closed:
            job = self._newest = _Job(newest.after)
            self._submit(job)  # First, so that an interrupt cannot leave a guess that nobody runs.
            self._guesses.append(job)

    def _submit(self, job: _Job) -> None:
        self._workers.submit(lambda: self._work(job))

    def _work(self, job: _Job) -> None:
        began = perf_counter(), thread_time()
        try:
            if self._workers.closed:
                raise CancelledError
            if not job.unwanted:
                planned = self._producer.plan(job.place)
                job.after = planned.after
                if not self._workers.closed:
                    with self._lock:
                        self._guess()
                if not job.unwanted:
                    job.outcome = self._producer.make(planned)
                    self._clock(began)
        except BaseException as error:
            job.outcome = error
        finally:
            job.done.open()
            del job  # A failure's traceback holds this frame.

    def _clock(self, began: tuple[float, float]) -> None:
        wall, busy = perf_counter() - began[0], thread_time() - began[1]
        if wall < _WORTH_A_THREAD or max(wall / 4, 4 * self._away) < busy < _WORTH_A_THREAD_FOR_AN_IDLE_CALLER:
            self._quick_streak = min(self._quick_streak + 1, 5)
        else:
            self._quick_streak = max(self._quick_streak - 2, 0)  # One hiccup does not start the threads.

    def close(self, wait: float = 0) -> None:
        """Takes no lock, since the garbage collector may call it on any thread. `wait` is for all threads together."""
        deadline = perf_counter() + wait
        self._producer.close()
        self._workers.close()
        self._guesses, self._newest = deque(), None
        if wait:
            self._workers.close(wait)
            self._producer.close(max(0, deadline - perf_counter()))
