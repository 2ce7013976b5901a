"""20,000 shuffled documents of log-normal length, with a mean near 400, packed into rows of 2,048."""

from __future__ import annotations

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


def grain_rows(first_fit: bool, epochs: int | None = None) -> Any:
    import grain

    records = grain.MapDataset.source(documents()).shuffle(0).repeat(epochs).to_iter_dataset(grain.ReadOptions(0, 0))
    if first_fit:
        return grain.experimental.FirstFitPackIterDataset(
            records, length_struct={"tokens": LENGTH}, num_packing_bins=32
        )
    return grain.experimental.ConcatThenSplitIterDataset(records, length_struct={"tokens": LENGTH})


def grain_loader(batch: int, *, first_fit: bool) -> Iterator[int]:
    return delivered(grain_rows(first_fit).batch(batch), batch * LENGTH)


def our_fill() -> float:
    rows = jl.from_sequence(documents()).shuffle().pack(LENGTH, strategy="best_fit")
    return float(np.mean([np.mean(row["segment_ids"] > 0) for row in rows]))


def grain_fill() -> float:
    return float(np.mean([np.mean(row["tokens_segment_ids"] > 0) for row in grain_rows(True, 1)]))
