"""Columns in, arrays out: the transform as the loader sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Columns, Wanted
from jax_loader._base.errors import BadRecord, FieldError
from jax_loader._base.workers import Workers
from jax_loader._read.conversion import to_array
from jax_loader._transform.feeding import for_dali
from jax_loader._transform.images import repaired, screened
from jax_loader._transform.runner import Runner
from jax_loader._transform.tracing import Feed, Graph


class Split(NamedTuple):
    """A preset's faster form on the CPU, from its `_on_cpu()`: DALI does the first part, and host threads the rest."""

    transform: Callable[[dict[str, Any]], Mapping[str, Any]]
    # Replaces some of DALI's outputs, which may be ragged, with arrays.
    finish: Callable[[dict[str, Any], Workers], dict[str, Any]]


class TransformStage:
    """One pipeline for each local GPU, or one for the CPU. They share the host's threads."""

    def __init__(self, graph: Graph, capacity: int, threads: int, gpus: Sequence[Any]) -> None:
        self._graph, self.casts = graph, graph.casts
        each = max(1, threads // max(1, len(gpus)))
        self._runners = {gpu: Runner(graph, capacity, each, gpu and gpu.local_hardware_id) for gpu in gpus or [None]}

    def wanted(self, source: int) -> Wanted:
        feeds = (*self._graph.feeds, *self._graph.passed.values())
        return tuple(dict.fromkeys(feed.field for feed in feeds if feed.source == source))

    def run(self, gpu: Any, columns: Sequence[Columns], seed: int, position: int, count: int) -> dict[str, Any]:
        """Fields for `count` rows at consecutive positions. Those that DALI computed are still its tensor lists."""
        graph = self._graph
        fields = {name: to_array(name, _column(columns, feed)) for name, feed in graph.passed.items()}
        for name, value in graph.constants.items():
            fields[name] = to_array(name, np.repeat(value[None], count, axis=0))
        if graph.computed:
            fed = {feed: _column(columns, feed) for feed in graph.feeds}
            fed.update({feed: screened(fed[feed]) for feed in graph.images})
            try:
                outputs = self._run(gpu, fed, seed, position, count)
            except BadRecord:
                others = {feed: [other] for feed in graph.images if count == 1 and (other := repaired(fed[feed][0]))}
                if not others:
                    raise
                outputs = self._run(gpu, fed | others, seed, position, count)
            fields.update(zip(graph.computed, outputs, strict=True))
        return {name: fields[name] for name in graph.names}

    def _run(self, gpu: Any, fed: Mapping[Feed, Any], seed: int, position: int, count: int) -> list[Any]:
        inputs = {feed.name: for_dali(feed.field, column) for feed, column in fed.items()}
        return self._runners[gpu].run(inputs, seed, position, count)

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()


def _column(columns: Sequence[Columns], feed: Feed) -> Any:
    if feed.field not in columns[feed.source]:
        raise FieldError(f"The transform uses the field {feed.field!r}, which these records lack")
    column = columns[feed.source][feed.field]
    return feed.prepare(feed.field, column) if feed.prepare else column
