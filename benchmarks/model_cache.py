"""Caching a model's results, beside the model alone and the loader alone.

`python -m benchmarks.model_cache PHOTOS [WORD]` runs the encoders that have the word in their name.
"""

import functools
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_loader as jl

BATCH, SIDE, ROUNDS, SECONDS, TARGET = 16, 256, 5, 8, 0.9
Encoder = Callable[[dict[str, Any]], dict[str, Any]]


@jax.jit
def _convolutions(kernels: list[jax.Array], batch: dict[str, Any]) -> dict[str, Any]:
    hidden = batch["image"]
    for kernel in kernels:
        hidden = jax.nn.silu(
            jax.lax.conv_general_dilated(hidden, kernel, (2, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        )
    return {"latent": hidden.astype(jnp.bfloat16)}


def _waiting(seconds: float, batch: dict[str, Any]) -> dict[str, Any]:
    """Stands in for an accelerator: it takes time, but none of the host's."""
    end = time.perf_counter() + seconds
    latent = batch["image"][:, ::8, ::8].astype(jnp.bfloat16)
    time.sleep(max(0, end - time.perf_counter()))
    return {"latent": latent}


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _load(source: jl.Source, preset: Any) -> None:
    with source.compiled(BATCH, transform=preset) as loader:
        for _ in loader.epoch(loader.init()):
            pass


def _encode(encoder: Encoder, batch: dict[str, Any], rows: int) -> None:
    """Each call is queued before the one before is fetched."""
    results = (encoder(batch) for _ in range(rows // BATCH))
    for earlier, _ in itertools.pairwise(itertools.chain(results, [None])):
        jax.device_get(earlier)


def _cache(source: jl.Source, encoder: Encoder, preset: Any, scratch: Path) -> None:
    source.map_batches(encoder, BATCH, transform=preset).cache(tempfile.mkdtemp(dir=scratch), version=1)


def compare(folder: Path, scratch: Path, word: str = "") -> None:
    photos, preset, rng = jl.read_images(folder), jl.vision.eval(SIDE, resize=SIDE), np.random.default_rng(0)

    def repeated(rows: int) -> jl.Source:
        return photos[np.arange(rows) % len(photos)]

    with photos.compiled(BATCH, transform=preset) as loader:
        batch = jax.device_get(loader.step(loader.init())[0])
    loading = min(_seconds(lambda: _load(repeated(32 * BATCH), preset)) for _ in range(2)) / 32
    widths = itertools.pairwise([3, 96, 192, 4])
    kernels = [np.float32(rng.normal(0, 0.05, (3, 3, before, after))) for before, after in widths]
    encoders: dict[str, Encoder] = {
        **{
            f"A wait of {factor:g} times the loader's time": functools.partial(_waiting, factor * loading)
            for factor in (0.25, 1, 3)
        },
        "Three convolutions, on the loader's cores": functools.partial(_convolutions, kernels),
    }
    print("| Encoder | Photos | Encoder alone | Loader alone | Caching | Of the slower | Range | |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: | --- |")
    for name, encoder in (it for it in encoders.items() if word in it[0]):
        _cache(repeated(2 * BATCH), encoder, preset, scratch)
        slower = max(loading, _seconds(functools.partial(_encode, encoder, batch, 2 * BATCH)) / 2)
        source = repeated(rows := BATCH * max(40, round(SECONDS / slower)))
        # The loader runs before and after each round, so that a drift in the machine's speed cancels out.
        loads, seconds = [_seconds(functools.partial(_load, source, preset))], []
        for _ in range(ROUNDS):
            encoding = _seconds(functools.partial(_encode, encoder, batch, 8 * BATCH))
            caching = _seconds(functools.partial(_cache, source, encoder, preset, scratch))
            loads.append(_seconds(functools.partial(_load, source, preset)))
            seconds.append([encoding, np.mean(loads[-2:]), caching])
        rates = np.array([8 * BATCH, rows, rows]) / np.array(seconds)
        ratios = rates[:, 2] / rates[:, :2].min(1)
        medians, ratio = " | ".join(f"{rate:,.0f}" for rate in np.median(rates, 0)), np.median(ratios)
        spread, verdict = f"{ratios.min():.2f} to {ratios.max():.2f}", "met" if ratio >= TARGET else "missed"
        print(f"| {name} | {rows:,} | {medians} | {ratio:.2f}× | {spread} | {verdict} |", flush=True)  # noqa: RUF001


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["JAX_LOADER_CACHE"] = f"{temporary}/stored"
        compare(Path(sys.argv[1]), Path(temporary), *sys.argv[2:])
