import threading
import time

import pytest

from jax_loader._base.threads import run_all, run_io


def test_the_earliest_failure_wins_and_no_thread_is_left():
    started = []

    def work(item):
        started.append(item)
        time.sleep(0.05 if item == 1 else 0.001)
        if item in (1, 3):
            raise KeyError(item)

    with pytest.raises(KeyError, match="1"):
        run_all(work, range(10_000), 4)
    assert len(started) < 10_000
    assert not [thread for thread in threading.enumerate() if thread.name == "jax_loader-io"]


def test_work_that_waits_moves_to_threads():
    barrier = threading.Barrier(16, timeout=20)

    def slow(item):
        time.sleep(0.001) if item < 8 else barrier.wait()
        return -item

    assert run_io(slow, range(40)) == [-item for item in range(40)]
