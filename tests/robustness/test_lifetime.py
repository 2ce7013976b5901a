import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from tqdm.auto import tqdm

import jax_loader as jl
from jax_loader._base.threads import Workers
from jax_loader._loader import delivery
from tests.robustness.support import (
    PATIENCE,
    cropped,
    eventually,
    labelled,
    loader_threads,
    native_threads,
    signals,
    without_collector,
)
from tests.support import run, write_photos


def slow(record):
    time.sleep(0.002)
    return record


@pytest.fixture(scope="module", autouse=True)
def warm():
    """JAX and DALI each start threads of their own, once."""
    with signals().compiled(4, transform=cropped) as loader:
        loader.step(loader.init())


@pytest.mark.parametrize("ending", ["drop", "close"])
def test_a_loader_gives_back_its_threads_and_pipelines(ending):
    with without_collector():
        before = native_threads()
        loader = signals().map(slow).compiled(4, transform=cropped, threads=3)
        batch, _ = loader.step(loader.init())
        assert len(native_threads() - before) >= 9
        if ending == "close":
            loader.close()
        else:
            del loader
        eventually(lambda: native_threads() <= before)
    assert batch["x"].tolist() == [1, 2, 3, 4]


def test_a_loader_whose_map_refers_back_to_it_is_freed():
    class Trainer:
        def __init__(self):
            self.loader = labelled().map(self.prepare).compiled(4, threads=2)

        def prepare(self, record):
            return slow(record)

    before, trainer = loader_threads(), Trainer()
    trainer.loader.step(trainer.loader.init())
    alive = weakref.ref(trainer)
    del trainer
    eventually(lambda: gc.collect() >= 0 and alive() is None and loader_threads() <= before)


def test_a_dropped_loader_frees_its_data_and_its_guesses(monkeypatch):
    made, deliver = [], delivery.deliver

    def watched(*arguments):
        batch = deliver(*arguments)
        made.append(weakref.ref(batch["x"]))
        return batch

    monkeypatch.setattr(delivery, "deliver", watched)
    with without_collector():
        data = np.arange(99)
        loader = jl.from_arrays({"x": data}).map(slow).compiled(4)
        loader.step(loader.init())
        eventually(lambda: len(made) == 3)
        assert made[2]() is not None
        made.append(weakref.ref(data))
        del loader, data
        eventually(lambda: not any(alive() is not None for alive in made))


def test_a_dropped_loader_closes_the_file_that_its_iterator_holds(tmp_path):
    (tmp_path / "lines").write_text("1\n" * 99)

    def lines(seed):
        with open(tmp_path / "lines") as file:
            yield from map(int, file)

    def is_open():
        return str(tmp_path / "lines") in [file.path for file in psutil.Process().open_files()]

    with without_collector():
        loader = jl.from_iterable(lines).compiled(4)
        loader.step(loader.init())
        assert is_open()
        del loader
        eventually(lambda: not is_open())


@pytest.mark.filterwarnings("ignore:Masked a bad record")
def test_masked_failures_leave_no_pipeline_behind():
    with without_collector(), signals({2, 11, 20}).compiled(4, transform=cropped, on_error="mask", threads=2) as loader:
        before = native_threads()
        run(loader, loader.init(), 18)
        assert loader.stats().bad_records == 9
        eventually(lambda: len(native_threads() - before) <= 12)  # Ours, and one pipeline's.


def test_a_kept_error_holds_no_threads():
    with without_collector():
        before = native_threads()
        with signals({2}).compiled(4, transform=cropped) as loader, pytest.raises(jl.RecordError) as caught:
            loader.step(loader.init())
        eventually(lambda: native_threads() <= before)
    assert caught.value.origin.index == 1


def test_a_closed_loader_reopens():
    loader = signals().compiled(4, transform=cropped)
    _, state = loader.step(loader.init())
    loader.close()
    loader.close()
    with loader:
        assert loader.step(state)[0]["x"].tolist() == [5, 6, 7, 8]
    assert loader.stats().steps == 2


def test_closing_ends_a_step_that_another_thread_is_waiting_for():
    entered = threading.Event()

    def endless(record):
        entered.set()
        return slow(record)

    loader = labelled(10**6).map(endless).compiled(10**5)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(loader.step, loader.init())
        entered.wait(PATIENCE)
        loader.close()
        with pytest.raises(jl.LoaderError, match="was closed"):
            waiting.result(PATIENCE)


def test_a_task_that_races_with_close_still_runs():
    workers, ran = Workers(2, "jax_loader test"), []

    class Overtaken:
        """A queue whose pool is closed, and its threads gone, just before a task arrives."""

        def __init__(self, tasks):
            self.tasks = tasks

        def put(self, task):
            if task is not None:
                workers.close(PATIENCE)
            self.tasks.put(task)

        def __getattr__(self, name):
            return getattr(self.tasks, name)

    workers.submit(lambda: None)
    workers._tasks = Overtaken(workers._tasks)
    workers.submit(lambda: ran.append(True))
    assert ran


def test_nothing_uses_shared_memory_or_a_child_process(tmp_path):
    def shared_memory():
        process = Path("/proc/self")
        files = [str(link.resolve()) for link in (process / "fd").iterdir()]
        mapped = (process / "maps").read_text().splitlines()
        return {entry for entry in files + mapped if "/dev/shm" in entry or "memfd:" in entry}

    tqdm.get_lock()  # It makes one semaphore for each process, and does without if it cannot.
    before = shared_memory(), psutil.Process().children()
    photos = jl.read_images(write_photos(tmp_path)).shuffle().map(slow)
    with photos.compiled(4, transform=jl.vision.train(16)) as loader:
        for _ in loader.epoch(loader.init(), progress=True):
            assert (shared_memory(), psutil.Process().children()) == before
