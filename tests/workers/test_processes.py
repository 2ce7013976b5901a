"""Real worker processes: their batches, deaths and hangs."""

import ctypes
import faulthandler
import os
import resource
import signal
import sys
import time

import jax
import numpy as np
import pytest

import jax_loader as jl
from jax_loader._base.pool.shared_memory import SharedMemory
from tests.support import numbers, write_photos
from tests.workers.support import assert_all_end, assert_same_batches, pids_of, with_pid


def test_photos_stay_bit_identical_through_a_restore_a_stall_and_a_kill(tmp_path):
    source = jl.read_images(write_photos(tmp_path)).shuffle().map(with_pid)
    loader, plain = (source.compiled(7, transform=jl.vision.train(64), workers=count) for count in (2, 0))

    def check(state, steps):
        found, expected = (list(own.iterate(state, steps)) for own in (loader, plain))
        assert_same_batches(*([batch for batch, _ in run] for run in (found, expected)))  # None was overwritten.
        return found[-1][1]

    pids, state = pids_of(loader, loader.init(), 2)
    assert pids_of(loader, loader.restore(loader.init(5)), 2)[0] == pids
    os.kill(pids[0], signal.SIGSTOP)
    state = check(state, 8)
    assert_all_end(pids[:1])
    os.kill(pids[1], signal.SIGKILL)
    fresh, state = pids_of(loader, check(state, 8), 2)
    assert not set(fresh) & set(pids)
    assert loader.stats().lost_workers == 2 and "2 workers lost" in repr(loader.stats())
    doubled = 2 * np.array(image := loader.step(state)[0]["image"])
    np.testing.assert_array_equal(jax.jit(lambda x: 2 * x, donate_argnums=0)(image), doubled)
    loader = None
    assert_all_end(fresh)


def test_a_lack_of_shared_memory_and_a_record_that_kills_every_worker_are_named_and_never_masked(monkeypatch):
    def hostile(record):
        if record["x"] == 5:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        hidden = (os.environ["JAX_PLATFORMS"], os.environ["CUDA_VISIBLE_DEVICES"]) == ("cpu", "")
        return {"x": np.zeros(2**20 if record["x"] // 2 == 1 else 1, np.uint8), "hidden": hidden}

    monkeypatch.setenv("JAX_PLATFORMS", "cuda,cpu")
    monkeypatch.setattr("jax_loader._loader.workers.executor.TRIES", 2)
    with numbers(6).map(hostile).compiled(2, workers=1, prefetch=0, on_error="mask") as loader:
        batch, state = loader.step(loader.init())
        assert batch["hidden"].all()
        with pytest.raises(jl.LoaderError, match=r"no room for 2,09\d,\d+ bytes in the memory that workers share"):
            loader.step(state)
        assert loader.stats().lost_workers == 0
        with pytest.raises(jl.LoaderError, match=r"record 5 of from_arrays: it killed 2 workers.*SIGABRT"):
            loader.step(loader.seek(state, step=2))


def test_a_lone_worker_that_hangs_with_the_gil_is_replaced(tmp_path, monkeypatch):
    def hangs_once(record):
        if record["x"] == 5 and not (tmp_path / "hung").exists():
            (tmp_path / "hung").write_text(str(os.getpid()))
            ctypes.PyDLL(None).sleep(999)
        return record

    monkeypatch.setattr("jax_loader._base.pool.roster._STALL_AFTER", 0.2)
    with numbers(8).map(hangs_once).compiled(2, workers=1) as loader:
        assert [x for batch, _ in loader.epoch(loader.init()) for x in batch["x"].tolist()] == list(range(8))
        assert_all_end([int((tmp_path / "hung").read_text())])


@pytest.mark.parametrize(("python", "message"), [("/nowhere", "Cannot start a worker"), ("false", "status 1 as it")])
def test_a_worker_that_cannot_start_is_an_error_at_once(python, message, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    with numbers(8).compiled(2, workers=1) as loader, pytest.raises(jl.LoaderError, match=message):
        loader.step(loader.init())


@pytest.mark.parametrize(("cores_used", "bound"), [(1, True), (0.1, False), (2, False)])
def test_stats_say_when_the_gil_is_the_bound(cores_used, bound, monkeypatch):
    def slow(record):
        time.sleep(0.01)
        return record

    # The machine's load must not decide the test, so CPU time is a set share of the time that passes.
    monkeypatch.setattr("jax_loader._loader.stats.process_time", lambda: cores_used * time.perf_counter())
    monkeypatch.setattr("jax_loader._loader.stats.usable_cores", lambda: 4)
    with numbers(99).map(slow).compiled(8) as loader:
        list(loader.iterate(loader.init(), 4))
        stats = loader.stats()
    assert stats.gil_bound == bound == ("GIL: use processes, with compiled(workers=4)" in repr(stats))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_shared_memory_is_anonymous_on_a_python_built_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    memory = SharedMemory()
    assert os.readlink(f"/proc/self/fd/{memory.fd}").startswith("/memfd:") and not os.get_inheritable(memory.fd)
