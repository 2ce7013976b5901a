"""Prefetch: batches are made speculatively on a thread pool, ahead of the newest state, and looked up by place.

A miss costs time and nothing else. Batches that are too cheap to be worth a thread are made by the caller.
"""

from collections import deque
from concurrent.futures import CancelledError
from time import perf_counter, thread_time

from jax_loader._base.limits import limits
from jax_loader._base.threads import Latch, Lock, Workers
from jax_loader._loader.delivery import Delivered, Delivery
from jax_loader._state.cursor import Place

# Handing a batch between threads costs about a tenth of this, so quicker batches are made by the caller.
_WORTH_A_THREAD = 1e-3
# So are batches of pure computation up to this long, if the caller comes straight back, as it does while JAX's dispatch
# runs ahead of the device. There is then nothing to overlap, and threads would only fight over the GIL.
_WORTH_A_THREAD_FOR_AN_IDLE_CALLER = 6e-3
_MOSTLY_COPYING = 4 << 20  # Bytes. That does not hold for so large a batch, since NumPy copies without the GIL.


class _Job:
    def __init__(self, place: Place) -> None:
        self.place = place
        self.after: Place | None = None
        self.outcome: Delivered | BaseException | None = None
        self.cancelled = False
        self.done = Latch()


class Prefetcher:
    def __init__(self, delivery: Delivery, depth: int, always_threaded: bool) -> None:
        self.delivery, self._depth = delivery, depth
        # Ctrl-C in the middle of a DALI call would lose its batch, so DALI never runs on the caller's thread.
        self._always_threaded = always_threaded
        self._background = delivery.work.runtime.background
        self._background.enabled = depth > 0
        self._workers = Workers(depth + 1, "jax_loader prefetch")
        self._lock = Lock()
        self._queue: deque[_Job] = deque()
        self._prepared: dict[Place, _Job] = {}  # Jobs that the user asked for, oldest first.
        self._newest: _Job | None = None  # The next speculative job follows this one.
        self._allowed = 0  # Speculative jobs at once: none after a miss, and at most `depth`.
        self._cheap_streak = 0  # Rises with each cheap batch. Above 2, the caller makes batches itself.
        self._returned_at = 0.0  # When the caller last had a batch.
        self._caller_time = 0.0  # How long it then took to come back.

    def get(self, place: Place) -> Delivered:
        """Each batch goes to exactly one caller, who may then donate it."""
        self._caller_time = perf_counter() - self._returned_at
        made = self._get(place)
        self._returned_at = perf_counter()
        return made

    def prepare(self, place: Place) -> None:
        """Starts a batch that could not be guessed."""
        with self._lock:
            if place not in self._prepared:
                self._submit(job := _Job(place))
                self._prepared[place] = job
            if len(self._prepared) > self._depth + 1:
                self._prepared.pop(next(iter(self._prepared))).cancelled = True

    def _get(self, place: Place) -> Delivered:
        with self._lock:
            job = self._prepared.pop(place, None) if place.chosen else None
            job = job or self._claim(place)
            direct = job is None and not self._always_threaded and (self._is_cheap() or not self._depth)
            if job is None and not direct:
                # Speculation waits for this batch: they would only slow it down.
                job = self._newest = _Job(place)
                self._submit(job)
            self._speculate()
        if job is None:
            began = perf_counter(), thread_time()
            made = self.delivery.make(self.delivery.plan(place))
            self._note_cost(began, made.size)
            return made
        try:
            job.done.wait()
        except BaseException:
            self._queue.appendleft(job)  # After Ctrl-C, the same state finds its batch still on the way.
            raise
        outcome, job.outcome = job.outcome, None
        if not isinstance(outcome, Delivered):
            assert outcome is not None
            try:
                raise outcome
            finally:
                del outcome  # The traceback holds this frame.
        with self._lock:
            quick = self._is_cheap() and not self._always_threaded
            self._allowed = 0 if quick else min(self._depth, max(1, limits.prefetch_bytes // max(1, outcome.size)))
            self._speculate()
        return outcome

    def _is_cheap(self) -> bool:
        # A caller that is away between steps would find the GIL taken by the background, and wait for it many times.
        return self._cheap_streak > 2 and not (self._background.is_busy and self._caller_time > _WORTH_A_THREAD)

    def _claim(self, place: Place) -> _Job | None:
        """Takes the job for `place` from the queue, and cancels those before it."""
        queue = self._queue  # `close` may replace it at any moment.
        while queue:
            job = queue.popleft()
            if job.place == place:
                return job
            job.cancelled = True
        self._newest, self._allowed = None, 0
        return None

    def _speculate(self) -> None:
        newest = self._newest
        if newest and newest.after and len(self._queue) < self._allowed and not self._workers.closed:
            job = self._newest = _Job(newest.after)
            self._submit(job)  # First, so that an interrupt cannot leave a job that nobody runs.
            self._queue.append(job)

    def _submit(self, job: _Job) -> None:
        self._workers.submit(lambda: self._work(job))

    def _work(self, job: _Job) -> None:
        began = perf_counter(), thread_time()
        try:
            if self._workers.closed:
                raise CancelledError
            if not job.cancelled:
                planned = self.delivery.plan(job.place)
                job.after = None if job.place.chosen else planned.plan.after
                if not self._workers.closed:
                    with self._lock:
                        self._speculate()
                if not job.cancelled:
                    job.outcome = self.delivery.make(planned)
                    self._note_cost(began, job.outcome.size)
        except BaseException as error:
            job.outcome = error
        finally:
            job.done.open()
            del job  # A failure's traceback holds this frame.

    def _note_cost(self, began: tuple[float, float], size: int) -> None:
        """Notes whether a batch was cheap, from its wall-clock and CPU times and its bytes."""
        wall = perf_counter() - began[0]
        if wall < _WORTH_A_THREAD or (size < _MOSTLY_COPYING and self._contends(wall, thread_time() - began[1])):
            self._cheap_streak = min(self._cheap_streak + 1, 5)
        else:
            self._cheap_streak = max(self._cheap_streak - 2, 0)  # One hiccup does not start the threads.

    def _contends(self, wall: float, busy: float) -> bool:
        return max(wall / 4, 4 * self._caller_time) < busy < _WORTH_A_THREAD_FOR_AN_IDLE_CALLER

    def close(self, wait: float = 0) -> None:
        """Takes no lock, since the garbage collector may call it on any thread. `wait` is for all threads together."""
        deadline = perf_counter() + wait
        self.delivery.close()
        self._workers.close()
        self._queue, self._prepared, self._newest = deque(), {}, None
        if wait:
            self._workers.close(wait)
            self.delivery.close(max(0, deadline - perf_counter()))
