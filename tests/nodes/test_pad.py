import jax
import numpy as np
import pytest

import jax_loader as jl
from tests.support import first_batch


def ragged(lengths):
    return jl.from_sequence([{"tokens": [7] * length, "id": at} for at, length in enumerate(lengths)])


def test_rows_are_padded_and_measured():
    batch = first_batch(ragged([2, 0, 3]).pad(3, value=-1))
    assert batch["tokens"].tolist() == [[7, 7, -1], [-1] * 3, [7] * 3]
    assert (batch["tokens_length"].tolist(), batch["id"].tolist()) == ([2, 0, 3], [0, 1, 2])


def test_a_long_row_is_cut_only_on_request():
    assert first_batch(ragged([5]).pad(3, truncate=True))["tokens_length"].tolist() == [3]
    with pytest.raises(jl.RecordError, match=r"record 1.*truncate=True"):
        first_batch(ragged([1, 5]).pad(3))


def test_buckets_are_listed_in_advance_and_bound_the_traces():
    lengths, traces, shapes = np.random.default_rng(0).integers(1, 33, 64), [], {}
    step = jax.jit(lambda batch: traces.append(1) or (batch["tokens"] == 7).sum())
    for group in (None, 32):
        loader = ragged(lengths).shuffle().pad(32, buckets=[8, 16], group=group).compiled(4)
        batches = [batch for batch, _ in loader.epoch(loader.init())]
        assert sum(int(step(batch)) for batch in batches) == lengths.sum()
        shapes[group] = [batch["tokens"].shape[1] for batch in batches]
        assert shapes[group] == [min(b for b in (8, 16, 32) if b >= batch["tokens_length"].max()) for batch in batches]
    assert [spec["tokens"].shape for spec in loader.specs] == [(4, 8), (4, 16), (4, 32)]
    assert len(traces) == 3
    assert sum(shapes[32]) < 0.8 * sum(shapes[None])
