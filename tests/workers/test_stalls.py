"""Hung workers are replaced, and slow ones are not. Threads stand in for workers here, and time is scaled down."""

import itertools
import threading
import time

import pytest

from jax_loader._base.errors import LoaderError
from jax_loader._base.meter import LOST_WORKERS, Meter
from jax_loader._base.pool import pool as pools
from jax_loader._base.pool import roster
from jax_loader._base.pool.messages import dumps, loads
from jax_loader._base.pool.pool import Pool
from jax_loader._base.pool.roster import Task
from jax_loader._base.pool.server import Reply
from tests.processes import PATIENCE

FOREVER = float("inf")


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(pools, "POLL", 0.002)
    for name in "_COPY_AFTER", "_STALL_AFTER", "_COLD_STALL_AFTER", "_START_STALL_AFTER":
        monkeypatch.setattr(roster, name, getattr(roster, name) / 200)


class Machine:
    """`seconds(item, attempt)` is how long a task takes, and `start(number)` how long a worker takes to start."""

    def __init__(self, count, seconds, start=lambda number: 0, room=FOREVER):
        self.seconds, self.start, self.room, self.meter = seconds, start, room, Meter()
        self.alive, self.killed_on, self.attempts = [], [], {}
        self.numbers, self.lock = itertools.count(), threading.Lock()
        self.pool = Pool(lambda: FakeWorker(self), count, self.meter, watch_stalls=True)

    def run(self, *batches):
        timer = threading.Timer(PATIENCE / 8, self.pool.close)
        timer.start()
        try:
            for items in batches:
                tasks = [Task(dumps(item), (item,)) for item in items]
                for task in tasks:
                    self.pool.submit(task)
                assert [self.pool.result(task, lambda: "these rows") for task in tasks] == list(items)
        finally:
            timer.cancel()

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE / 8
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.002)

    def lost(self):
        return self.meter.totals().get(LOST_WORKERS, (0, 0))[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.pool.close(PATIENCE)
        assert not self.alive


class FakeWorker:
    def __init__(self, machine):
        self.machine, self.working_on = machine, None
        with machine.lock:
            self.number = next(machine.numbers)
            machine.alive.append(self)

    def call(self, request, check):
        machine, item = self.machine, loads(request[1:]) if request[1:] else None
        while list(machine.alive).index(self) >= machine.room:
            time.sleep(0.002)
            check()
        with machine.lock:
            attempt = machine.attempts[item] = machine.attempts.get(item, -1) + 1
        self.working_on = item, attempt
        began = time.monotonic()
        while time.monotonic() - began < (
            machine.seconds(item, attempt) if request[1:] else machine.start(self.number)
        ):
            time.sleep(0.002)
            check()
        self.working_on = None
        return dumps(Reply(item, [], {}))

    def kill(self):
        self.machine.killed_on.append(self.working_on)
        self.machine.alive.remove(self)


HANGS = {
    "one after another": (lambda item, attempt: item % 2 and not attempt, [[item] for item in range(20)]),
    "all at once": (lambda item, attempt: not attempt, [range(10)]),
    "on one task": (lambda item, attempt: item == 1 and attempt < 10, [[0], [1], [2]]),
    "from the start": (lambda item, attempt: not item and attempt < 10, [[0], [1]]),
}


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("name", HANGS)
def test_ten_hangs_cost_only_time(name, count):
    hangs, batches = HANGS[name]
    with Machine(count, lambda *given: FOREVER if hangs(*given) else 0) as machine:
        machine.run(*batches)
        machine.wait_until(lambda: len(machine.alive) == count and not any(it.working_on for it in machine.alive))
        assert sum(bool(it and it[0] is not None and hangs(*it)) for it in machine.killed_on) == 10
        assert machine.lost() >= 1


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("batches", [[[1]], [[0], [1]]], ids=["first", "outlier"])
def test_the_first_attempt_at_a_slow_task_is_never_killed(batches, count):
    def seconds(item, attempt):  # It outlasts two copies.
        return FOREVER if item and (attempt or (1, 2) not in machine.killed_on) else 0

    with Machine(count, seconds) as machine:
        machine.run(*batches)
        assert (1, 0) not in machine.killed_on
        machine.wait_until(lambda: len(machine.alive) == count)


def test_slow_work_is_learnt_and_then_neither_copied_nor_killed():
    with Machine(1, lambda item, attempt: 0.25) as machine:
        machine.run([0], [1], [2])
        assert (machine.attempts[1], machine.attempts[2], machine.lost()) == (0, 0, 0)


@pytest.mark.parametrize("room", [1, FOREVER], ids=["no room for a spare", "room"])
def test_a_slow_task_that_hung_once_gets_more_and_more_time(room):
    with Machine(1, lambda item, attempt: 0.2 if attempt else FOREVER, room=room) as machine:
        machine.run([0])
        machine.wait_until(lambda: (0, 0) in machine.killed_on)


def test_a_worker_that_hangs_as_it_starts_is_replaced():
    with Machine(1, lambda *_: 0, start=lambda number: FOREVER if number < 2 else 0) as machine:
        machine.run([0])
        machine.wait_until(lambda: [worker.number for worker in machine.alive] == [2])


def test_a_spare_that_cannot_start_fails_no_task():
    def start(number):
        if number:
            raise LoaderError("There is no memory for another")
        return 0

    with Machine(1, lambda *_: 0.08, start) as machine:
        machine.run([0], [1])


def test_a_task_that_always_hangs_is_named(monkeypatch):
    monkeypatch.setattr(pools, "_LONG_STALL", 0)
    with Machine(2, lambda *_: FOREVER) as machine, pytest.raises(UserWarning, match="spent 0 s on these rows"):
        machine.run([0])
