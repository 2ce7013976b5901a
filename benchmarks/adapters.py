"""A dynamic transform beside DALI's own dynamic loop, and what other libraries' loaders do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax_loader as jl
from benchmarks.comparison import comparison
from benchmarks.harness import Setting
from benchmarks.results import Result, ratio
from benchmarks.work import BATCH, RATIO, SCALE, SIDE, THREADS, listing, on_gpu, stepped


def crop_and_flip(batch: Any, rng: Any, side: int = SIDE) -> dict[str, Any]:
    import nvidia.dali.experimental.dynamic as ndd

    device = "gpu" if on_gpu() else "cpu"
    image = ndd.decoders.image_random_crop(
        batch["image"], device=device, random_area=SCALE, random_aspect_ratio=RATIO, rng=rng
    )
    flips = ndd.random.coin_flip(batch_size=image.batch_size, rng=rng)
    return {"image": ndd.flip(ndd.resize(image, size=(side, side)), horizontal=flips), "label": batch["label"]}


def our_loop(folder: Path, side: int, rows: int) -> Iterator[int]:
    transform = jl.dynamic(partial(crop_and_flip, side=side))
    return stepped(jl.read_images(folder).shuffle().compiled(rows, transform=transform))


def dalis_loop(folder: Path, side: int, rows: int, mode: str) -> Iterator[int]:
    """Its batches stay DALI's own, and never reach JAX."""
    import nvidia.dali.experimental.dynamic as ndd

    ndd.set_num_threads(THREADS)
    files, labels = listing(folder)
    reader, rng = ndd.readers.File(files=files, labels=labels, shuffle_after_epoch=True), ndd.random.RNG(0)
    with getattr(ndd.EvalMode, mode):
        while True:
            for image, label in reader.next_epoch(batch_size=rows):
                crop_and_flip({"image": image, "label": label}, rng, side)["image"].evaluate()
                yield rows


def _race(at: Setting, *work: Any) -> Result:
    contenders = {f"DALI's dynamic loop, `{mode}`": partial(dalis_loop, *work, mode) for mode in ("eager", "sync_cpu")}
    rates = at.race({"`jl.dynamic`": partial(our_loop, *work), **contenders}, close=True)
    return Result([ratio(rates, "`jl.dynamic`", "DALI's dynamic loop", 0.9)], rates, "photos")


def dynamic(at: Setting) -> Result:
    return _race(at, at.photos, SIDE, BATCH)


def dynamic_small(at: Setting) -> Result:
    return _race(at, at.small_photos, 32, 256)


SUITES: dict[str, Callable[[Setting], Result]] = {
    suite.__name__: suite for suite in (dynamic, dynamic_small, comparison)
}
