"""60,000 rows of 784 floats, shuffled, in batches of 128, as `jax.Array`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import jax
import numpy as np

import jax_loader as jl
from benchmarks.work import delivered, stepped

_BATCH = 128


def _data() -> np.ndarray:
    return np.random.default_rng(0).random((60_000, 784), np.float32)


def ours() -> Iterator[int]:
    return stepped(jl.from_arrays({"x": _data()}).shuffle().compiled(_BATCH))


def bare() -> Iterator[int]:
    """With the aligned buffer that lets JAX on a CPU skip its copy."""
    data, rng = _data(), np.random.default_rng(0)
    size = _BATCH * data[0].nbytes

    def taken(rows: np.ndarray) -> np.ndarray:
        raw = np.empty(size + 64, np.uint8)
        return data.take(rows, 0, np.ndarray((_BATCH, 784), np.float32, raw, -raw.ctypes.data % 64), "clip")

    epochs = (rng.permutation(len(data))[: len(data) // _BATCH * _BATCH].reshape(-1, _BATCH) for _ in itertools.count())
    for rows in itertools.chain.from_iterable(epochs):
        jax.block_until_ready({"x": jax.device_put(taken(rows))})
        yield _BATCH


def grain_loader() -> Iterator[int]:
    import grain

    batches = grain.MapDataset.source(_data()).shuffle(0).repeat().batch(_BATCH)
    return delivered(batches.to_iter_dataset(grain.ReadOptions(0, 0)), _BATCH)


def cyreal_loader() -> Iterator[int]:
    from cyreal.loader import DataLoader
    from cyreal.sources import ArraySource
    from cyreal.transforms import BatchTransform

    loader = DataLoader([ArraySource({"x": jax.device_put(_data())}, ordering="shuffle"), BatchTransform(_BATCH)])
    state, step = loader.init_state(jax.random.key(0)), jax.jit(loader.next)
    while True:
        batch, state, _ = step(state)
        jax.block_until_ready(batch)
        yield _BATCH
