"""20,000 shuffled documents of log-normal length, with a mean near 400, packed into rows of 2,048."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jax_loader as jl
from benchmarks.work import delivered, stepped

LENGTH = 2048


def documents() -> list[dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(5.6, 0.9, 20_000).clip(1, LENGTH).astype(int)
    return [{"tokens": rng.integers(1, 50_000, length, np.int32)} for length in lengths]


def ours(batch: int, scratch: Path | None = None) -> Iterator[int]:
    """From mapped shards if there is a folder for them."""
    source = jl.from_sequence(documents())
    source = source.cache(scratch / "tokens") if scratch else source
    return stepped(source.shuffle().pack(LENGTH).compiled(batch), batch * LENGTH)


class Mapped:
    """The documents as slices of one memory-mapped file, for Grain."""

    def __init__(self, scratch: Path) -> None:
        parts = [document["tokens"] for document in documents()]
        np.save(path := scratch / f"tokens-{os.getpid()}.npy", np.concatenate(parts))
        self._tokens, self._bounds = np.asarray(np.load(path, "r")), np.cumsum([0, *map(len, parts)]).tolist()

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {"tokens": self._tokens[self._bounds[index] : self._bounds[index + 1]]}


def grain_rows(first_fit: bool, epochs: int | None = None, scratch: Path | None = None) -> Any:
    import grain

    source = grain.MapDataset.source(Mapped(scratch) if scratch else documents())
    records = source.shuffle(0).repeat(epochs).to_iter_dataset(grain.ReadOptions(0, 0))
    if first_fit:
        return grain.experimental.FirstFitPackIterDataset(
            records, length_struct={"tokens": LENGTH}, num_packing_bins=32
        )
    return grain.experimental.ConcatThenSplitIterDataset(records, length_struct={"tokens": LENGTH})


def grain_loader(batch: int, scratch: Path | None, *, first_fit: bool) -> Iterator[int]:
    return delivered(grain_rows(first_fit, None, scratch).batch(batch), batch * LENGTH)


def our_fill() -> float:
    rows = jl.from_sequence(documents()).shuffle().pack(LENGTH, strategy="best_fit")
    return float(np.mean([np.mean(row["segment_ids"] > 0) for row in rows]))


def grain_fill() -> float:
    return float(np.mean([np.mean(row["tokens_segment_ids"] > 0) for row in grain_rows(True, 1)]))
