"""Real worker processes: their batches, their deaths, and what they leave behind."""

import faulthandler
import os
import resource
import signal
import time

import jax
import numpy as np
import psutil
import pytest

import jax_loader as jl
from tests.processes import Process
from tests.support import numbers, write_photos
from tests.workers.support import assert_all_end, assert_same_batches, batches, pids_of, with_pid


@pytest.mark.parametrize("count", [1, 2, 3])
def test_photos_are_bit_identical_and_never_overwritten(count, tmp_path):
    source, options = jl.read_images(write_photos(tmp_path)).shuffle(), {"transform": jl.vision.train(64)}
    found = batches(source, 7, 8, workers=count, **options)
    assert_same_batches(found[1:], batches(source, 7, 8, **options)[1:])
    doubled = 2 * np.array(found[0]["image"])
    np.testing.assert_array_equal(jax.jit(lambda x: 2 * x, donate_argnums=0)(found[0]["image"]), doubled)


def test_a_restore_keeps_the_workers_and_killed_or_stalled_ones_cost_only_time():
    source = numbers(999).shuffle().random_map(lambda record, rng: with_pid(record) | {"noise": rng.random()})
    loader, plain = source.compiled(8, workers=2), source.compiled(8)

    def check(state, steps):
        for batch, after in loader.iterate(state, steps):
            expected, state = plain.step(state)[0], after
            assert_same_batches([batch | {"pid": 0}], [expected | {"pid": 0}])
        return state

    pids, state = pids_of(loader, loader.init(), 2)
    assert pids_of(loader, loader.restore(loader.init(5)), 2)[0] == pids
    os.kill(pids[0], signal.SIGSTOP)
    state = check(state, 20)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    fresh, _ = pids_of(loader, check(state, 20), 2)
    assert not set(fresh) & set(pids)
    assert loader.stats().lost_workers == 2
    assert "2 workers lost" in repr(loader.stats())
    loader = None
    assert_all_end(fresh)


def test_a_record_that_kills_every_worker_is_named_and_never_masked():
    def crash(record):
        if record["x"] == 13:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()
        return record

    with numbers(16).map(crash).compiled(8, workers=1, prefetch=0, on_error="mask") as loader:
        _, state = loader.step(loader.init())
        with pytest.raises(jl.LoaderError, match=r"record 13 of from_arrays: it killed 3 workers.*SIGABRT"):
            loader.step(state)


def test_workers_see_no_accelerator_and_say_when_shared_memory_is_small():
    def grow(record):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        hidden = (os.environ["JAX_PLATFORMS"], os.environ["CUDA_VISIBLE_DEVICES"]) == ("cpu", "")
        return {"x": np.zeros(2**21 * record["x"], np.uint8), "hidden": hidden}

    with numbers(2).map(grow).compiled(1, workers=1) as loader:
        batch, state = loader.step(loader.init())
        assert batch["hidden"].all()
        with pytest.raises(jl.LoaderError, match=r"no room for 2,09\d,\d+ bytes in the memory that workers share"):
            loader.step(state)
        assert loader.stats().lost_workers == 0


UNGUARDED = """
import os, signal, time, warnings, jax_loader as jl
warnings.simplefilter("error")  # JAX warns of a fork.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.setpgrp()
print("The script runs", flush=True)

class Slow:
    def __len__(self):
        return 9
    def __getitem__(self, index):
        if index > 1:
            print("stuck", flush=True)
            time.sleep(999)
        return {"x": index}

loader = jl.from_sequence(Slow()).map(lambda record: {"y": -record["x"]}).compiled(2, workers=1)
for batch, _ in loader.iterate(loader.init()):
    print(batch["y"], flush=True)
"""


@pytest.mark.parametrize("ending", ["Ctrl-C", "SIGKILL"])
def test_a_script_needs_no_main_guard_and_leaves_nothing_behind(ending, tmp_path):
    (tmp_path / "train.py").write_text(UNGUARDED)
    with Process([tmp_path / "train.py"]) as script:
        script.wait_until(lambda: "stuck" in script.output)
        pid = script.popen.pid
        children = [child.pid for child in psutil.Process(pid).children(recursive=True)]
        os.killpg(pid, signal.SIGINT) if ending == "Ctrl-C" else os.kill(pid, signal.SIGKILL)
        assert_all_end([pid, *children])
        output = script.output
    assert output.count("The script runs") == 1 and "[ 0 -1]" in output
    assert output.count("Traceback") == (ending == "Ctrl-C"), output
    assert children and not [name for name in os.listdir("/dev/shm") if f"-{pid}-" in name]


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
