"""Patches of volumes beside hand-written slices, and speech beside Lhotse."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jax_loader as jl
from benchmarks.harness import Setting, alone
from benchmarks.results import Figure, Result, ratio
from benchmarks.work import THREADS, delivered, stepped

_CASES, _SIDE, _PATCH, _BATCH, _PLANNED = 4, 192, 32, 8, 64
_NAMES = "image", "mask"


def _write_volumes(folder: Path) -> None:
    import h5py
    import zarr

    image = np.random.default_rng(0).normal(0, 20, (_SIDE,) * 3).round().astype(np.float32)
    root = zarr.open_group(folder / "cases.zarr", mode="w")
    with h5py.File(folder / "cases.h5", "w") as file:
        for case, (name, values) in itertools.product(
            range(_CASES), zip(_NAMES, (image, np.uint8(image > 30)), strict=True)
        ):
            root.create_array(f"{case}/{name}", data=values, chunks=(_PATCH,) * 3)
            file.create_dataset(
                f"{case}/{name}", data=values, chunks=(_PATCH,) * 3, compression="gzip", compression_opts=1
            )


def _patches(path: Path, **options: Any) -> jl.Loader:
    read = jl.read_zarr if path.suffix == ".zarr" else jl.read_hdf5
    return read(path, records="groups").shuffle().patches((_PATCH,) * 3).compiled(_BATCH, **options)


def our_patches(path: Path) -> Iterator[int]:
    return stepped(_patches(path))


def _sliced(path: Path, threads: int) -> Iterator[dict[str, np.ndarray]]:
    """The patches of our first batches, over and over, from arrays that stay open."""
    import h5py
    import zarr

    with _patches(path, host=["origin"]) as loader:
        batches = [batch for batch, _ in loader.iterate(loader.init(), _PLANNED)]
    plans = [
        list(zip((it.index for it in batch["origin"]), batch["patch_start"].tolist(), strict=True)) for batch in batches
    ]
    root: Any = zarr.open_group(path, mode="r") if path.suffix == ".zarr" else h5py.File(path, rdcc_nbytes=0)
    arrays = {(case, name): root[f"{case}/{name}"] for case in range(_CASES) for name in _NAMES}

    def patch(name: str, place: tuple[int, list[int]]) -> np.ndarray:
        return arrays[place[0], name][tuple(slice(at, at + _PATCH) for at in place[1])]

    each: Any = ThreadPoolExecutor(threads).map if threads > 1 else map
    return (
        {name: np.stack(list(each(partial(patch, name), plan))) for name in _NAMES} for plan in itertools.cycle(plans)
    )


def sliced_patches(path: Path, threads: int) -> Iterator[int]:
    return delivered(_sliced(path, threads), _BATCH)


def _share_of_bytes(path: Path) -> float:
    """What this process reads for the same batches, by the kernel's count."""

    def bytes_for(batches: Iterator[Any]) -> int:
        def so_far() -> int:
            return int(Path("/proc/self/io").read_text().split()[1])

        next(batches)
        before = so_far()
        for _ in itertools.islice(batches, _PLANNED - 1):
            pass
        return so_far() - before

    return bytes_for(stepped(_patches(path, prefetch=0))) / bytes_for(_sliced(path, 1))


def volume_patches(at: Setting) -> Result:
    alone(partial(_write_volumes, at.scratch))
    paths, contenders = {"Zarr": at.scratch / "cases.zarr", "HDF5": at.scratch / "cases.h5"}, {}
    for name, path in paths.items():
        contenders[f"jax_loader, {name}"] = partial(our_patches, path)
        for threads in (1, THREADS) if name == "Zarr" else (1,):  # h5py holds one lock.
            contenders[f"Slices of {name}, threads={threads}"] = partial(sliced_patches, path, threads)
    rates = at.interleaved(contenders, length=1)
    figures = [ratio(rates, f"jax_loader, {name}", f"Slices of {name}", 0.9) for name in paths]
    for name, path in paths.items():
        share = round(alone(partial(_share_of_bytes, path)), 2)
        figures.append(Figure(f"Bytes read of {name}, over those of the slices", share, at_most=1))
    return Result(figures, rates, "patches")


SUITES: dict[str, Callable[[Setting], Result]] = {suite.__name__: suite for suite in (volume_patches,)}
