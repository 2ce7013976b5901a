"""One GPU: each way to decode beside DALI's own JAX iterator, whether it is exact, and what it costs a training step.

`python -m benchmarks --only gpu` measures it. `python -m benchmarks.gpu PHOTOS` rehearses the same code on a CPU, at
a small size, and its figures mean nothing.
"""

from __future__ import annotations

import itertools
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np

import jax_loader as jl
from benchmarks import dali, report, vit
from benchmarks.harness import NotRun, Setting, alone
from benchmarks.results import Figure, Rates, Result, ratio
from benchmarks.work import SIDE, THREADS, listing, on_gpu
from jax_loader._transform.hardware import decodes_alike
from jax_loader.vision._output import MEAN, STD

Batches: TypeAlias = Callable[[], Iterator[Any]]
_RECIPES = {"Crop and flip": None, "RandAugment": "rand_augment"}
_EXACT_ROUTES: dict[str, dict[str, Any]] = {
    "CUDA": {},
    "hardware": {"hardware_decoding": "exact"},
    "host": {"transform_on": "host"},
}
_PEER, _PEER_SHARES = "DALI's iterator", (0.65, 0.9, 1.0)
_NO_LOADER = "no loader"


def _batch_size() -> int:
    return 256 if on_gpu() else 8


def _repeated(photos: Path, scratch: Path) -> Path:
    """The photos, linked until an epoch has 40 batches."""
    (folder := scratch / "repeated").mkdir(exist_ok=True)
    files, labels = listing(photos)
    for number in range(40 * _batch_size()):
        at = number % len(files)
        (own := folder / f"class {labels[at] % 1000}").mkdir(exist_ok=True)
        link: Any = shutil.copyfile if at == number else os.link
        link(files[at] if at == number else own / f"{at}.jpg", own / f"{number}.jpg")
    return folder


def ours(folder: Path, augment: str | None, **route: Any) -> Iterator[Any]:
    preset = jl.vision.train(SIDE, augment=augment)
    loader = jl.read_images(folder).shuffle().compiled(_batch_size(), transform=preset, **route)
    return (batch for batch, _ in loader.iterate(loader.init()))


def dalis_iterator(folder: Path, augment: str | None, share: float) -> Iterator[Any]:
    """As NVIDIA's ImageNet example sets it up. `share` is the hardware decoder's."""
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.auto_aug import rand_augment
    from nvidia.dali.plugin.jax import DALIGenericIterator

    files, labels = listing(folder)
    hardware = {"hw_decoder_load": share, "preallocate_width_hint": 5980, "preallocate_height_hint": 6430}
    device, options, device_id = ("mixed", hardware, 0) if on_gpu() else ("cpu", {}, None)
    moments = {"mean": [255 * it for it in MEAN], "std": [255 * it for it in STD], "output_layout": "HWC"}

    def define() -> Any:
        encoded, label = fn.readers.file(files=files, labels=labels, shuffle_after_epoch=True)
        image = fn.resize(dali.cropped(encoded, device, **options), size=(SIDE, SIDE))
        if augment:
            image = rand_augment.rand_augment(image, n=2, m=9, shape=[SIDE, SIDE])
        image = fn.crop_mirror_normalize(image, mirror=fn.random.coin_flip(), **moments)
        return image, label if device_id is None else label.gpu()

    make = pipeline_def(define, enable_conditionals=bool(augment), exec_dynamic=True)
    pipeline = make(batch_size=_batch_size(), num_threads=min(THREADS, 16), device_id=device_id)
    return iter(DALIGenericIterator([pipeline], ["image", "label"], size=-1))


def _ready() -> Iterator[Any]:
    images = np.random.default_rng(0).random((_batch_size(), SIDE, SIDE, 3), np.float32)
    return itertools.repeat(jax.device_put({"image": images, "label": np.zeros(len(images), np.int32)}))


def _counted(batches: Batches) -> Iterator[int]:
    return (len(jax.block_until_ready(batch)["image"]) for batch in batches())


def differing_rows(folder: Path, augment: str | None, **route: Any) -> int:
    """How many of the first rows have other pixels at some smaller batch size."""

    def rows(size: int) -> np.ndarray:
        preset = jl.vision.train(SIDE, dtype="uint8", augment=augment)
        with jl.read_images(folder).shuffle().compiled(size, transform=preset, **route) as loader:
            steps = loader.iterate(loader.init(), _batch_size() // size)
            return np.concatenate([batch["image"] for batch, _ in steps])

    whole = rows(_batch_size())
    return int(np.any([(rows(size) != whole).any((1, 2, 3)) for size in (_batch_size() // 4, 1)], 0).sum())


def _fastest(rates: Rates, prefix: str) -> str:
    ran = {name: own for name, own in rates.items() if name.startswith(prefix) and not isinstance(own, str)}
    return max(ran, key=lambda name: statistics.median(ran[name]))


def _contenders(folder: Path, recipe: str) -> dict[str, Batches]:
    augment, shares = _RECIPES[recipe], _PEER_SHARES if on_gpu() else _PEER_SHARES[:1]
    exact = {f"exact, {name}": partial(ours, folder, augment, **route) for name, route in _EXACT_ROUTES.items()}
    peers = {f"{_PEER}, {share:g} to hardware": partial(dalis_iterator, folder, augment, share) for share in shares}
    inexact = {"`hardware_decoding=True`": partial(ours, folder, augment, hardware_decoding=True)}
    return {f"{recipe}: {name}": batches for name, batches in (exact | inexact | peers).items()}


def _feeding(at: Setting, folder: Path, recipe: str) -> Result:
    rates = at.race({name: partial(_counted, batches) for name, batches in _contenders(folder, recipe).items()})
    figures = [ratio(rates, _fastest(rates, f"{recipe}: exact"), f"{recipe}: {_PEER}", 1)]
    for name, route in _EXACT_ROUTES.items():
        count = alone(partial(differing_rows, folder, _RECIPES[recipe], **route))
        figures.append(Figure(f"{recipe}: rows that the batch size changes, {name}", count, at_most=0, unit=""))
    return Result(figures, rates)


def _training(at: Setting, folder: Path, feeding: Rates) -> list[Figure]:
    """Each race has two contenders, since each of them holds a training step's memory."""
    recipe, figures = next(iter(_RECIPES)), []
    contenders, best = _contenders(folder, recipe), _fastest(feeding, f"{recipe}: exact")
    names = [name for name in contenders if "exact" in name] + [_fastest(feeding, f"{recipe}: {_PEER}")]
    for name, logs in [*((name, False) for name in names), (best, True)]:
        label = f"ViT-S/16{', waiting for each loss' if logs else ''}:{name.removeprefix(f'{recipe}:')}"
        pair = {label: contenders[name], _NO_LOADER: _ready}
        rates = at.race({own: partial(vit.trained, batches, logs=logs) for own, batches in pair.items()})
        figures.append(ratio(rates, label, _NO_LOADER, 0.97 if name == best else None))
    return figures


def measured(at: Setting) -> Result:
    folder = _repeated(at.photos, at.scratch)
    results = [_feeding(at, folder, recipe) for recipe in _RECIPES]
    rates = {name: own for result in results for name, own in result.rates.items()}
    proved = alone(partial(decodes_alike, 0 if on_gpu() else None))
    route = Figure('`hardware_decoding="exact"` uses', "the hardware" if proved else "CUDA alone")
    figures = [route, *(figure for result in results for figure in result.figures), *_training(at, folder, rates)]
    return Result(figures, rates, "images")


def gpu(at: Setting) -> Result:
    if not on_gpu():
        raise NotRun("it needs an NVIDIA GPU")
    return measured(at)


SUITES: dict[str, Callable[[Setting], Result]] = {"gpu": gpu}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(report.tables(measured(Setting(Path(sys.argv[1]), Path(), Path(scratch), rounds=1, seconds=0.1))))
