"""Figures that are not a race. Each runs in a new process."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jax_loader as jl
from benchmarks.work import BATCH, SIDE
from jax_loader._plan.batches import Batching
from jax_loader._plan.scope import Runtime


def _photos(folder: Path, batch: int = BATCH) -> jl.Loader:
    return jl.read_images(folder).shuffle().compiled(batch, transform=jl.vision.train(SIDE, dtype="uint8"))


def _seconds(action: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - began


def _status(name: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0])


def _heap() -> int:
    """Resident bytes that are not mapped files."""
    return _status("RssAnon")


def peak_from_now() -> Callable[[], int]:
    """A function that gives the most resident bytes that have been gained since this call."""
    Path("/proc/self/clear_refs").write_text("5")
    resident = _status("VmRSS")
    return lambda: _status("VmHWM") - resident


def waiting_share(folder: Path) -> float:
    """The training step sleeps, as the host does while an accelerator works."""
    loader = _photos(folder)
    steps = loader.iterate(loader.init())
    for _ in range(10):
        next(steps)
    shares = []
    for _ in range(7):
        loading = sum(_seconds(lambda: next(steps)) for _ in range(30)) / 30
        waiting = 0.0
        for _ in range(40):
            time.sleep(loading)
            waiting += _seconds(lambda: next(steps))
        shares.append(waiting / (waiting + 40 * loading))
    return statistics.median(shares)


def first_batch_ratio(folder: Path) -> float:
    """A new loader each time, given the plain tree that a checkpoint holds."""

    def first_batch(step: int) -> float:
        with _photos(folder) as saver, _photos(folder) as loader:
            tree = jax.tree.map(np.array, saver.seek(saver.init(), step=step))
            loader.init()
            return _seconds(lambda: loader.step(loader.restore(tree)))

    return statistics.median(first_batch(10**6) / first_batch(0) for _ in range(9))


def memory_growth(folder: Path) -> float:
    """Megabytes from the second quarter of 2,000 steps to the last."""
    loader = _photos(folder, 16)
    heap = [_heap() for _ in loader.iterate(loader.init(), 2000)]
    return (statistics.median(heap[1500:]) - statistics.median(heap[500:1000])) / 1e6


def state_bytes(folder: Path) -> float:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(_photos(folder).init()))


def _mixture(rows: jl.Source) -> jl.Source:
    return jl.mix({"a": rows.shuffle(), "b": rows[::10].shuffle()}, {"a": 0.7, "b": 0.3})


def mixture_seek_in_steps() -> float:
    loader = _mixture(jl.from_arrays({"x": np.ones((60_000, 784), np.float32)})).compiled(128)
    state, steps = loader.init(), loader.iterate(loader.init())
    step = statistics.median(_seconds(lambda: next(steps)[0]) for _ in range(500))
    return statistics.median(_seconds(lambda: loader.seek(state, step=10**9).step) for _ in range(500)) / step


def planning_ratio(hosts: int, *, mixture: bool = False) -> float:
    """One host's work to find the records of its 256 rows, beside that of a lone host."""
    records = jl.from_sequence(range(10**9))
    node = (_mixture(records) if mixture else records.shuffle())._node

    def cost(hosts: int) -> float:
        batching, rows = Batching(node, (), 256 * hosts, "fill"), np.arange(256) + 256 * (hosts // 2)
        rows.flags.writeable = False  # As the layout gives them.
        with Runtime(1) as runtime:
            place, began = batching.start(runtime, 0), time.perf_counter()
            for _ in range(512):
                plan = batching.plan(runtime, place)
                plan.spans[0].at(rows, 0)
                place = plan.after
            return time.perf_counter() - began

    return statistics.median(cost(hosts) / cost(1) for _ in range(9))


def write_small_records(folder: Path, millions: int) -> None:
    from tfrecord import TFRecordWriter

    folder.mkdir()
    writer = TFRecordWriter(str(first := folder / "0.tfrecord"))
    for number in range(1000):
        writer.write({"x": (number, "int")})
    writer.close()
    shard = first.read_bytes() * 250
    for number in range(4 * millions):
        (folder / f"{number}.tfrecord").write_bytes(shard)


def opening(folder: Path, cache: str) -> tuple[float, float, float]:
    """From nothing to a first shuffled batch: seconds, the heap gained, and the peak of resident bytes gained."""
    os.environ["JAX_LOADER_CACHE"] = cache
    small = jl.read_tfrecord(Path(__file__).parents[1] / "tests/formats/data/tfrecord/gzip.tfrecord")
    small[0], jax.device_put(0)  # Imports and JAX's start-up are no part of the index.
    heap, gained, began = _heap(), peak_from_now(), time.perf_counter()
    loader = jl.read_tfrecord(folder).shuffle().compiled(256, prefetch=0)
    loader.step(loader.init())
    return time.perf_counter() - began, _heap() - heap, gained()
