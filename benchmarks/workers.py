"""Heavy Python in worker processes, photos on a local Ray cluster, and workers that are killed at random."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import logging
import multiprocessing
import os
import random
import signal
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jax_loader as jl
from benchmarks import dali, shards
from benchmarks.harness import Setting, alone
from benchmarks.image_peers import crop_and_flip, with_pillow
from benchmarks.results import Figure, Result, ratio
from benchmarks.stuck_workers import stuck_workers
from benchmarks.work import BATCH, SIDE, THREADS, delivered, listing, stepped
from jax_loader._base.ray_cluster import LOOPBACK, offline

_ROWS, _KILLS = 32, 50


@dataclass(frozen=True)
class Heavy:
    """A dataset whose `__getitem__` holds the GIL throughout."""

    turns: int

    @classmethod
    def taking(cls, seconds: float) -> Heavy:
        def cost() -> float:
            began = time.perf_counter()
            cls(10**5)[0]
            return time.perf_counter() - began

        return cls(round(10**5 * seconds / float(np.median([cost() for _ in range(51)]))))

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> dict[str, Any]:
        value = int(index)
        for _ in range(self.turns):
            value = (value * 31 + 7) % 65521
        return {"x": np.full(1024, value, np.float32), "pid": os.getpid()}

    def stacked(self, indices: list[int]) -> np.ndarray:
        return np.stack([self[index]["x"] for index in indices])


def ours(data: Heavy, workers: int) -> Iterator[int]:
    return stepped(jl.from_sequence(data).shuffle().compiled(_ROWS, workers=workers))


def bare_pool(data: Heavy) -> Iterator[int]:
    """A task is a whole batch, and two for each process are in flight."""
    pool = multiprocessing.get_context("spawn").Pool(THREADS)
    tasks = (pool.apply_async(data.stacked, [random.sample(range(len(data)), _ROWS)]) for _ in itertools.count())
    flying = deque(itertools.islice(tasks, 2 * THREADS))
    return delivered((flying.append(task) or flying.popleft().get() for task in tasks), _ROWS)


def in_torch(data: Heavy) -> Iterator[int]:
    from torch.utils.data import DataLoader

    loader = DataLoader(data, _ROWS, shuffle=True, num_workers=THREADS, multiprocessing_context="spawn")
    return delivered(({name: value.numpy() for name, value in batch.items()} for batch in loader), _ROWS)


def in_grain(data: Heavy) -> Iterator[int]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    batches = grain.MapDataset.source(data).shuffle(0).repeat().to_iter_dataset(grain.ReadOptions(0, 0)).batch(_ROWS)
    return delivered(batches.mp_prefetch(grain.MultiprocessingOptions(THREADS, 2)), _ROWS)


def _all_workers(loader: jl.Loader, state: jl.LoaderState) -> set[int]:
    """Steps until each has made a row."""
    pids: set[int] = set()
    while len(pids) < THREADS:
        batch, state = loader.step(state)
        pids |= set(batch["pid"].tolist())
    return pids


def starting() -> tuple[float, int]:
    """The seconds until all workers have given a row, and how many of them a restore then replaces."""
    began = time.perf_counter()
    with jl.from_sequence(Heavy(1000)).shuffle().compiled(_ROWS, workers=THREADS) as loader:
        first, seconds = _all_workers(loader, loader.init()), time.perf_counter() - began
        return seconds, len(_all_workers(loader, loader.restore(loader.seek(loader.init(1), step=10**6))) - first)


def heavy_python(at: Setting) -> Result:
    data, workers = Heavy.taking(0.003), f"jax_loader, `workers={THREADS}`"
    peers = {"`multiprocessing.Pool`": bare_pool, "PyTorch DataLoader": in_torch, "Grain, processes": in_grain}
    contenders = {workers: partial(ours, data, THREADS), "jax_loader, threads": partial(ours, data, 0)}
    rates = at.race(contenders | {name: partial(run, data) for name, run in peers.items()}, close=True)
    targets = ("jax_loader, threads", 1.7), *zip(peers, (0.9, 1, 1), strict=True)
    seconds, replaced = zip(*(alone(starting) for _ in range(5)), strict=True)
    figures = [
        *(ratio(rates, workers, *target) for target in targets),
        Figure.of("From `compiled` until every worker has given a row", seconds, at_most=3, unit=" s"),
        Figure("Workers that a restore starts again", sum(replaced), at_most=0, unit=""),
    ]
    return Result(figures, rates, "records")


def _local_ray() -> Any:
    """Started by the contender, so that its servers stop and go on with it."""
    import ray

    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with offline() as node:
        ray.init("local", num_cpus=THREADS, _node_ip_address=LOOPBACK, logging_level=logging.ERROR, **node)
    return ray


def ours_on_ray(folder: Path) -> Iterator[int]:
    _local_ray()
    preset, workers = jl.vision.train(SIDE, dtype="uint8"), jl.ray_workers(THREADS)
    return stepped(shards.from_folder(folder).compiled(BATCH, transform=preset, workers=workers))


def _from_paths(batch: dict[str, Any]) -> dict[str, Any]:
    records = map(with_pillow, zip(batch["path"].tolist(), batch["label"], strict=True))
    return {"image": np.stack([record["image"] for record in records]), "label": batch["label"]}


def _from_pixels(batch: dict[str, Any]) -> dict[str, Any]:
    from PIL import Image

    return {"image": np.stack([crop_and_flip(Image.fromarray(pixels)) for pixels in batch["image"]])}


def ray_data(folder: Path, *, own_reader: bool) -> Iterator[int]:
    """Either `read_images` and then a map, or one map from shuffled paths to finished batches."""
    import ray.data

    _local_ray()
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    photos = [{"path": path, "label": label} for path, label in zip(*listing(folder), strict=True)]
    photos = random.choices(photos, k=(tasks := 128) * 4 * BATCH)
    if own_reader:
        data = ray.data.read_images([photo["path"] for photo in photos], mode="RGB", override_num_blocks=tasks)
    else:
        data = ray.data.from_items(photos, override_num_blocks=tasks)
    data = data.map_batches(_from_pixels if own_reader else _from_paths, batch_size=BATCH)
    return delivered(
        itertools.chain.from_iterable(data.iter_batches(batch_size=BATCH) for _ in itertools.count()), BATCH
    )


def ray_photos(at: Setting) -> Result:
    on_ray, here = "jax_loader, `ray_workers`", "jax_loader, in its own process"
    rates = at.race(
        {
            on_ray: partial(ours_on_ray, at.photos),
            here: partial(dali.preset, partial(shards.from_folder, at.photos)),
            "Ray Data, `read_images`": partial(ray_data, at.photos, own_reader=True),
            "Ray Data, one map": partial(ray_data, at.photos, own_reader=False),
        }
    )
    return Result([ratio(rates, on_ray, here, 0.75), ratio(rates, on_ray, "Ray Data", 1)], rates, "images")


def _with_pid(record: dict[str, Any]) -> dict[str, Any]:
    return {**record, "pid": os.getpid()}


def killing(folder: Path, count: int, on_ray: bool, kills: int) -> tuple[int, int, int]:
    """Kills workers amid their work. Gives the batches, those that differ from the threads', and the workers lost."""

    def digest(batch: dict[str, Any]) -> bytes:
        return hashlib.sha256(np.asarray(batch["image"]).tobytes() + np.asarray(batch["label"]).tobytes()).digest()

    if on_ray:
        _local_ray()
    source, preset = shards.from_folder(folder).map(_with_pid), jl.vision.train(64, augment="rand_augment")
    rng, digests, killed = random.Random(0), [], set()
    with source.compiled(16, transform=preset, workers=jl.ray_workers(count) if on_ray else count) as loader:
        for batch, _ in loader.iterate(loader.init()):
            digests.append(digest(batch))
            alive = sorted(set(batch["pid"].tolist()) - killed)
            if len(killed) < kills and alive and rng.random() < (0.05 if count > 1 else 0.3):
                time.sleep(0.02 * rng.random())
                killed.add(pid := rng.choice(alive))
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            elif (lost := loader.stats().lost_workers) >= kills and len(digests) >= 40:
                break
    with source.compiled(16, transform=preset) as loader:
        expected = [digest(batch) for batch, _ in loader.iterate(loader.init(), len(digests))]
    return len(digests), sum(map(bytes.__ne__, digests, expected)), lost


def worker_kills(at: Setting) -> Result:
    figures = []
    for count, on_ray, kills in (1, False, 5), (2, False, 5), (3, False, _KILLS), (2, True, _KILLS):
        batches, wrong, lost = alone(partial(killing, at.photos, count, on_ray, kills))
        workers = f"ray_workers({count})" if on_ray else f"workers={count}"
        figures.append(Figure(f"`{workers}`, {lost} lost: other batches, of {batches:,}", wrong, at_most=0, unit=""))
    return Result(figures)


SUITES = {suite.__name__: suite for suite in (heavy_python, ray_photos, worker_kills, stuck_workers)}
