"""Interrupts far more often than a whole loader could be, so that windows of a few instructions are hit."""

import contextlib
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jax_loader._base import threads as parallel
from jax_loader._base.threads import Lock
from jax_loader._storage.blocks import BlockCache


@pytest.fixture
def interrupted():
    """Repeats a call until a signal ends it with `KeyboardInterrupt`."""
    armed = False

    def handle(*_):
        nonlocal armed
        if armed:
            armed = False
            raise KeyboardInterrupt

    def until_interrupted(call):
        nonlocal armed
        armed = True
        while armed:
            call()

    def repeat(call):
        # Python 3.13 leaves a loop's jump back outside the `try` around it, so the loop has a function of its own.
        with contextlib.suppress(KeyboardInterrupt):
            until_interrupted(call)

    gc.disable()  # An interrupt inside JAX's collection callback would be lost.
    previous = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)
    yield repeat
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)
    gc.enable()


def is_free(lock):
    def attempt():
        return lock.acquire(timeout=5) and lock.release() is None

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(attempt).result()


def test_a_lock_is_never_left_held(interrupted):
    lock = Lock()

    def enter():
        with lock:
            pass

    for _ in range(500):
        interrupted(enter)
    assert is_free(lock)


def test_the_turn_at_the_disk_is_never_left_held(interrupted):
    for _ in range(500):
        interrupted(lambda: parallel.run_io(abs, range(40)))
    assert is_free(parallel._turn)


def test_a_block_is_never_left_loading(interrupted):
    cache, keys = BlockCache("data"), []

    def load():
        keys.append(len(keys))
        cache.get(keys[-1], lambda: b"x", len)

    for _ in range(500):
        interrupted(load)
    found = []
    other = threading.Thread(
        target=lambda: found.extend(cache.get(key, lambda: b"x", len) for key in keys), daemon=True
    )
    other.start()
    other.join(60)
    assert found == [b"x"] * len(keys)
