"""Python's share of feeding eight GPUs from one process, with CPU devices standing in for them."""

from __future__ import annotations

import itertools
import threading
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from benchmarks import shards
from jax_loader._transform.runner import Runner

LANES, ROWS = 8, 256


def _python_seconds() -> float:
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0)) for thread in threading.enumerate())


def _tiny_window(fields: dict[str, Any]) -> dict[str, Any]:
    """A real decoder, so that every file is screened, with little to do, as if a GPU had the work."""
    from nvidia.dali import fn

    window = fn.decoders.image_random_crop(fields["image"], device="cpu", random_area=(0.001, 0.002))
    return {"image": window.shape(), "flip": fn.random.coin_flip(), "label": fields["label"]}


def microseconds_a_photo(photos: Path, scratch: Path, rounds: int) -> list[float]:
    """The CPU time of all Python's threads. That is at least their time under the GIL; DALI's threads take none."""
    jax.config.update("jax_num_cpu_devices", LANES)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "data"), jax.P("data"))
    source = shards.from_shards(photos, scratch, "tar")
    with (
        mock.patch("jax_loader._plan.layout._is_nvidia", lambda device: True),
        mock.patch(
            "jax_loader._transform.stage.Runner", lambda graph, rows, threads, _: Runner(graph, rows, threads, None)
        ),
        source.compiled(LANES * ROWS, transform=_tiny_window, sharding=sharding, prefetch=0) as loader,
    ):
        marks = [_python_seconds() for _ in loader.iterate(loader.init(), rounds + 2)][1:]
    return [1e6 * (after - before) / (LANES * ROWS) for before, after in itertools.pairwise(marks)]
