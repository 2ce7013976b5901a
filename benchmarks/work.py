"""What every contender shares: sizes, cores, files, and what counts as a delivered batch."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

import jax_loader as jl
from jax_loader._base.processes import usable_cores

BATCH, SIDE = 64, 224
THREADS = usable_cores()
SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)


def listing(folder: Path) -> tuple[list[str], list[int]]:
    """The paths and labels that `read_images` finds, so that every peer gets the same files."""
    source = jl.read_images(folder)
    with source.compiled(len(source)) as loader:
        keys = [origin.key for origin in loader.origins(loader.init())]
    labels = [int(record["label"]) for record in source.select("label")] if source.classes else [0] * len(keys)
    return [str(folder / key) for key in keys], labels


def stepped(loader: jl.Loader, count: int | None = None) -> Iterator[int]:
    state, count = loader.init(), count or loader.batch_size
    while True:
        batch, state = loader.step(state)
        jax.block_until_ready(batch)
        yield count


def delivered(batches: Iterable[Any], count: int) -> Iterator[int]:
    for batch in batches:
        jax.block_until_ready(jax.device_put(batch))
        yield count


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def random_window(width: int, height: int) -> tuple[int, int, int, int]:
    """Left, top, width and height of an Inception-style crop."""
    for _ in range(10):
        area, ratio = width * height * random.uniform(*SCALE), math.exp(random.uniform(*map(math.log, RATIO)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            return random.randint(0, width - across), random.randint(0, height - down), across, down
    return 0, 0, width, height
