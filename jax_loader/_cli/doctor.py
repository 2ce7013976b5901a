"""Check on this machine's own hardware that batches are exact.

Prints versions and devices, then runs each check on the GPU where there is one. The exit status is 1 if any fails.
"""

import argparse
import functools
import io
import platform
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

import jax_loader as jl
from jax_loader._base.processes import usable_cores
from jax_loader._cli.printing import print_facts, print_json, version_of
from jax_loader._images.pillow import Image
from jax_loader._plan.layout import Placement
from jax_loader._transform.dali import cuda_of_jax, dali, fn, install_command
from jax_loader._transform.hardware import decodes_alike
from jax_loader.testing._comparison import require

_PACKAGES = ("jax", "jaxlib", "nvidia-dali-cuda120", "nvidia-dali-cuda130", "orbax-checkpoint", "flax", "numpy")
_ROWS = 24
_TIMED_BATCH, _TIMED_SECONDS = 128, 1.0
_TOLERANCE = 4  # Levels of 255. Decoders round differently; another crop or flip is off by ten times as much.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has no options of its own."""


def run(args: argparse.Namespace) -> int:
    versions = {"python": platform.python_version()} | {name: version_of(name) for name in ("jax-loader", *_PACKAGES)}
    devices = [f"{device} ({device.device_kind})" for device in jax.local_devices()]
    if not args.json:
        print_facts(versions | {"devices": ", ".join(devices), "usable cores": usable_cores()})
        print()
    results = []
    for name, check in CHECKS.items():
        results.append(result := {"check": name, **_outcome(check)})
        if not args.json:
            print_facts({f"{result['status']:<7}": f"{name}: {result['detail']}"})
    if args.json:
        print_json({"versions": versions, "devices": devices, "cores": usable_cores(), "checks": results})
    return int(any(result["status"] == "FAILED" for result in results))


def _outcome(check: Any) -> dict[str, str]:
    try:
        return {"status": "ok", "detail": check()}
    except Skipped as reason:
        return {"status": "skipped", "detail": str(reason)}
    except Exception as error:
        return {"status": "FAILED", "detail": str(error) or type(error).__name__}


class Skipped(Exception):
    pass


@functools.cache
def _photos() -> jl.Source:
    records = []
    for number in range(_ROWS):
        coarse = np.random.default_rng(number).integers(0, 256, (6, 8, 3), np.uint8)
        Image.fromarray(coarse).resize((320, 240)).save(file := io.BytesIO(), "JPEG", quality=95)
        records.append({"image": file.getvalue()})
    return jl.from_sequence(records)


def _augmented(fields: dict[str, Any]) -> dict[str, Any]:
    """On a GPU, the noise is a random operator that runs there."""
    image = jl.vision.train(64, dtype="uint8")(fields)["image"]
    return {"image": fn.noise.gaussian(image, stddev=8)}


def _loader(size: int, transform: Any = _augmented, **options: Any) -> jl.Loader:
    if sys.platform != "linux":
        raise Skipped("DALI runs on Linux only")
    return _photos().compiled(size, transform=transform, **options)


def _pixels(size: int, rows: int = _ROWS, seed: int = 0, **options: Any) -> np.ndarray:
    with _loader(size, **options) as loader:
        steps = loader.iterate(loader.init(seed), -(-rows // size))
        return np.concatenate([batch["image"] for batch, _ in steps])[:rows]


def _keyed() -> str:
    first = _pixels(_ROWS, 2 * _ROWS)
    require(np.array_equal(first, _pixels(_ROWS, 2 * _ROWS)), "a second loader gave other pixels for the same seed")
    distinct = {row.tobytes() for row in (*first, *_pixels(_ROWS, seed=1))}
    require(len(distinct) == 3 * _ROWS, "two epochs or seeds gave the same augmentation")
    return "the same for one seed, and different for another seed or epoch"


def _elastic() -> str:
    whole = _pixels(_ROWS, threads=1)
    for size, threads in (1, 1), (3, 4), (8, 2):
        require(np.array_equal(_pixels(size, threads=threads), whole), f"batch size {size} changed the pixels")
    return "bit-identical at batch sizes 1, 3, 8 and 24"


def _gpu() -> Any:
    if not (gpus := Placement(None).gpus):
        raise Skipped('JAX sees no NVIDIA GPU. If there is one, run: pip install ".[cuda12]", or ".[cuda13]"')
    return gpus[0]


def _matching_build() -> str:
    if (wanted := cuda_of_jax()) is None:
        raise Skipped("JAX has no CUDA plugin, and either build of DALI runs on the CPU")
    found = dali.load().__cuda_version__ // 1000
    fix = f"pip uninstall -y nvidia-dali-cuda120 nvidia-dali-cuda130 && {install_command()}"
    require(found == wanted, f"JAX is built for CUDA {wanted}, and DALI for CUDA {found}. Run: {fix}")
    return f"both are built for CUDA {wanted}"


def _decoding(**route: Any) -> str:
    """`hardware_decoding=True` is meant to be inexact, so it cannot fail."""
    _gpu()
    options: dict[str, Any] = {"transform": jl.vision.train(224, dtype="uint8"), **route}
    whole = _pixels(_TIMED_BATCH, _TIMED_BATCH, **options)
    exact = all(np.array_equal(_pixels(size, _TIMED_BATCH, **options), whole) for size in (1, 24))
    with _loader(_TIMED_BATCH, **options) as loader:
        steps = loader.iterate(loader.init())
        jax.block_until_ready([next(steps)[0] for _ in range(5)])
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < _TIMED_SECONDS:
            count += len(jax.block_until_ready(next(steps)[0])["image"])
    require(exact or route.get("hardware_decoding") is True, "the batch size changed the pixels")
    return f"{count / elapsed:,.0f} photos a second; the batch size {'does not change' if exact else 'changes'} pixels"


def _exact_hardware() -> str:
    if not decodes_alike(_gpu().local_hardware_id):
        return "a file's pixels depend on its place in a run, so this setting falls back to CUDA alone"
    return _decoding(hardware_decoding="exact")


def _cpu_and_gpu() -> str:
    gpu, preset = _gpu(), jl.vision.train(64, dtype="uint8")
    shardings = map(make_single_device_sharding, (gpu, jax.local_devices(backend="cpu")[0]))
    on_gpu, on_cpu = (_pixels(8, transform=preset, sharding=sharding).astype(int) for sharding in shardings)
    worst = np.abs(on_gpu - on_cpu).mean((1, 2, 3)).max()
    require(worst <= _TOLERANCE, f"an image differs by {worst:.1f} levels of 255, past the tolerance of {_TOLERANCE}")
    return f"no image differs by more than {worst:.2f} levels of 255 on average"


def _owned() -> str:
    expected = _pixels(4, 48)
    with _loader(4) as loader:
        held = [batch["image"] for batch, _ in loader.iterate(loader.init(), 12)]
    require(np.array_equal(np.concatenate(held), expected), "a later step overwrote a batch that was still held")
    return "12 batches outlived later steps and their loader"


def _sharded() -> str:
    devices = jax.local_devices()
    spread = NamedSharding(Mesh(np.array(devices), ("data",)), PartitionSpec("data"))
    with jl.from_arrays({"x": np.arange(1000)}).compiled(2 * len(devices), sharding=spread) as loader:
        shards = loader.step(loader.init())[0]["x"].addressable_shards
    found = {shard.device: np.asarray(shard.data).tolist() for shard in shards}
    require(found == {device: [2 * at, 2 * at + 1] for at, device in enumerate(devices)}, "a device got other rows")
    if sys.platform == "linux":
        require(np.array_equal(_pixels(2 * len(devices), sharding=spread), _pixels(8)), "sharding changed the pixels")
    return f"each of {len(devices)} got its own rows"


CHECKS: dict[str, Callable[[], str]] = {
    "Random operators are keyed": _keyed,
    "Batch size changes nothing": _elastic,
    "DALI's build matches JAX's": _matching_build,
    "Decoding with CUDA, the default": _decoding,
    'Decoding with hardware_decoding="exact"': _exact_hardware,
    "Decoding with hardware_decoding=True": functools.partial(_decoding, hardware_decoding=True),
    'Decoding with transform_on="host"': functools.partial(_decoding, transform_on="host"),
    "CPU and GPU agree": _cpu_and_gpu,
    "Held batches stay intact": _owned,
    "Devices share a batch": _sharded,
}
