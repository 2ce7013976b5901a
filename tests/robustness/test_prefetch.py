import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jax_loader as jl
from tests.robustness.support import PATIENCE, cropped, eventually, interrupt, labelled, signals
from tests.support import assert_same, run


class Watched:
    """A map that is worth a thread, and notes which records it has seen."""

    def __init__(self, fails=()):
        self.seen, self.fails = [], fails

    def __call__(self, record):
        time.sleep(0.002)
        self.seen.append(int(record["x"]))
        if record["x"] in self.fails:
            raise ValueError("bad")
        return record

    def settled_at(self, count):
        eventually(lambda: len(self.seen) >= count)
        time.sleep(0.05)  # Time for a guess too many to show.
        return sorted(self.seen) == list(range(1, count + 1))


@pytest.mark.parametrize("depth", [0, 1, 3])
@pytest.mark.parametrize("transform", [None, lambda s: {"x": s["x"] + 0}], ids=["plain", "dali"])
def test_it_works_ahead_while_the_caller_is_away_and_reads_nothing_twice(depth, transform):
    watched = Watched()
    with labelled(99).map(watched).compiled(2, prefetch=depth, transform=transform, deterministic=False) as loader:
        state = loader.init()
        watched.seen.clear()  # Tracing looks at one record.
        for step in range(1, 4):
            _, state = loader.step(state)
            assert watched.settled_at(2 * (step + depth))


@pytest.mark.parametrize(("budget", "ahead"), [(1, 1), (2 * 8192, 2), (5 * 8192 + 100, 5), (2**30, 8)])
def test_it_keeps_within_its_budget(monkeypatch, budget, ahead):
    monkeypatch.setattr(jl.limits, "prefetch_bytes", budget)
    watched = Watched()
    source = labelled(99).map(watched).map(lambda record: {"block": np.zeros(4096, np.uint8)})
    with source.compiled(2, prefetch=8, deterministic=False) as loader:
        run(loader, loader.init(), 2)
        assert watched.settled_at(2 * (2 + ahead))


def test_a_failure_met_while_guessing_waits_for_the_step_that_asks():
    watched = Watched(fails={5})
    with labelled().map(watched).compiled(2, prefetch=3) as loader:
        _, second = loader.step(loader.init())
        eventually(lambda: 5 in watched.seen)
        _, third = loader.step(second)
        with pytest.raises(jl.RecordError, match="record 4"):
            loader.step(third)
        assert watched.seen.count(5) == 1


def test_a_failed_guess_that_nobody_asks_for_is_forgotten():
    watched = Watched(fails={3})
    with labelled().map(watched).compiled(2) as loader:
        _, second = loader.step(loader.init())
        eventually(lambda: 3 in watched.seen)
        assert loader.step(loader.seek(second, step=2))[0]["x"].tolist() == [5, 6]
        watched.fails = ()
        assert loader.step(second)[0]["x"].tolist() == [3, 4]


def test_a_miss_does_not_wait_for_guesses_that_are_stuck():
    release, stuck = threading.Event(), []

    def read(record):
        if record["x"] in (2, 3):
            stuck.append(record)
            release.wait(PATIENCE)
            stuck.pop()
        time.sleep(0.002)
        return record

    with labelled().map(read).compiled(1, threads=2) as loader:
        _, state = loader.step(loader.init())
        eventually(lambda: len(stuck) == 2)
        assert run(loader, loader.seek(state, step=10), 3)[0]["x"].tolist() == [11, 12, 13]
        assert len(stuck) == 2
        release.set()


def test_a_guess_for_one_seed_is_not_given_to_another():
    source = labelled().shuffle().map(Watched())
    with source.compiled(4) as loader, source.compiled(4, prefetch=0) as plain:
        for step, seed in enumerate([0, 1, 0, 1]):
            state = loader.seek(loader.init(seed), step=step)
            assert_same(loader.step(state)[0], plain.step(state)[0])


def test_with_one_thread_a_map_never_meets_itself():
    inside = threading.Lock()

    def unsafe(record):
        assert inside.acquire(blocking=False)
        time.sleep(0.001)
        inside.release()
        return record

    with labelled().map(unsafe).compiled(2, threads=1, prefetch=4) as loader:
        assert run(loader, loader.init(), 12)[0]["x"].tolist() == list(range(1, 25))


def test_threads_that_step_one_state_each_own_their_batch():
    with signals().shuffle().compiled(4, transform=cropped) as loader, ThreadPoolExecutor(4) as pool:
        expected, _ = run(loader, loader.init(), 12)

        def donating_run(_):
            found = []
            for batch, _ in loader.iterate(loader.init(), 12):
                found.append(np.array(batch["signal"]))
                batch["signal"].delete()
            return np.concatenate(found)

        for found in pool.map(donating_run, range(4)):
            np.testing.assert_array_equal(found, expected["signal"])


@pytest.mark.parametrize(
    "options", [{}, {"prefetch": 0}, {"transform": lambda s: {"x": s["x"] + 0}}], ids=["ahead", "direct", "dali"]
)
def test_ctrl_c_interrupts_a_step_and_the_same_state_then_gives_its_batch(ctrl_c, options):
    release, once, finished = threading.Event(), threading.Lock(), []

    def read(record):
        if record["x"] == 2 and once.acquire(blocking=False):
            interrupt()
            release.wait(PATIENCE)
            finished.append(record)
        return record

    with labelled().map(read).compiled(4, threads=2, **options) as loader:
        steps = loader.iterate(loader.init())
        with pytest.raises(KeyboardInterrupt):
            next(steps)
        assert not finished
        release.set()
        assert [next(steps)[0]["x"].tolist() for _ in range(2)] == [[1, 2, 3, 4], [5, 6, 7, 8]]


def test_after_ctrl_c_an_iterator_is_not_replayed(ctrl_c):
    release, starts = threading.Event(), []

    def records(seed):
        starts.append(seed)
        for x in range(99):
            time.sleep(0.002)
            if x == 14 and not release.is_set():
                asking.wait(PATIENCE)
                time.sleep(0.1)
                interrupt()
                release.wait(PATIENCE)
            yield x

    asking = threading.Event()
    with jl.from_iterable(records).compiled(4) as loader:
        _, state = run(loader, loader.init(), 3)
        with pytest.raises(KeyboardInterrupt):
            asking.set()
            loader.step(state)
        release.set()
        assert run(loader, state, 2)[0]["value"].tolist() == list(range(12, 20))
    assert len(starts) == 1


@pytest.mark.filterwarnings("ignore:.*python_function")
def test_ctrl_c_while_spec_waits_behind_prefetch_shifts_no_batch(ctrl_c):
    from nvidia.dali import fn

    release, entered = threading.Event(), threading.Event()

    def slow(x):
        if x == 3 and not entered.is_set():
            entered.set()
            release.wait(PATIENCE)
        return x

    def transform(s):
        return {"x": fn.python_function(s["x"], function=slow)}

    with labelled().compiled(2, transform=transform, prefetch=1) as loader:
        _, state = loader.step(loader.init())
        entered.wait(PATIENCE)
        threading.Timer(0.3, interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            loader.spec  # noqa: B018
        release.set()
        assert run(loader, state, 3)[0]["x"].tolist() == [3, 4, 5, 6, 7, 8]
