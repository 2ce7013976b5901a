"""What planning costs after `bucket`, as the data grows."""

import statistics
import time

import numpy as np

import jax_loader as jl
from benchmarks.harness import Setting
from benchmarks.results import Figure, Result
from jax_loader._plan.scope import Runtime

_EDGES = [2, 4, 6, 8, 10, 12, 16, 20]
_SIZES = {edge: 960 // edge for edge in _EDGES}
_BATCHES = 300


def _loader(records: int, *, mixture: bool) -> jl.Loader:
    clips = jl.from_arrays({"seconds": np.random.default_rng(0).uniform(0.5, 20, records).astype(np.float32)})
    source = jl.mix({"a": clips[::2].shuffle(), "b": clips[1::2].shuffle()}) if mixture else clips.shuffle()
    return source.bucket("seconds", _EDGES).compiled(_SIZES)


def _planning(loader: jl.Loader, seed: int) -> float:
    """CPU seconds to choose a batch's bucket and find all its records."""
    settings = loader._compiled.settings
    with Runtime(1) as runtime:
        batching = settings.batching([settings.root])
        place, began = batching.start(runtime, seed), time.process_time()
        for _ in range(_BATCHES):
            plan = batching.plan(runtime, place)
            plan.spans[0].whole()
            place = plan.after
        return (time.process_time() - began) / _BATCHES


def _seeking(loader: jl.Loader, seed: int) -> float:
    state, began = loader.init(seed), time.process_time()
    loader.seek(state, step=10**9)
    return time.process_time() - began


def buckets(at: Setting) -> Result:
    figures = []
    for name, mixture in ("shuffle", False), ("mix", True):
        with _loader(10**6, mixture=mixture) as small, _loader(10**7, mixture=mixture) as large:
            costs = [(_planning(small, seed), _planning(large, seed)) for seed in range(at.rounds)]
            seeking = statistics.median(_seeking(large, seed) for seed in range(at.rounds))
        figures += [
            Figure.of(f"After `{name}`: planning a batch of 10⁷ records", [1e3 * it for _, it in costs], unit=" ms"),
            Figure.of("The same / of 10⁶ records", [late / early for early, late in costs], at_most=1.2),
            Figure("Seeking to step 10⁹", 1e3 * seeking, unit=" ms"),
        ]
    return Result(figures)
