"""Columns in, arrays out: a transform as the loader sees it.

There are three executors: `GraphExecutor`, the dynamic one, and that of the presets on a CPU, which is in `vision`.
"""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jax_loader._base.byte_ranges import ByteRanges
from jax_loader._base.columns import Columns, Wanted
from jax_loader._base.conversion import to_array, to_batch
from jax_loader._base.nesting import are_related, under_any
from jax_loader._plan.scope import Runtime
from jax_loader._transform.graph import Graph

_MOST_THREADS_FOR_A_GPU = 16  # A `mixed` decoder reserves 16 MiB on the GPU for each, and as much pinned memory.
Capacities: TypeAlias = Mapping[Any, int]  # The rows of a batch that each GPU makes, or under `None` the CPU.
Runs: TypeAlias = list[tuple[slice, Columns]]  # Some rows and their fields, for each run of DALI.


class Positions(NamedTuple):
    """Rows at consecutive positions in the stream, and the GPU that transforms them, if any."""

    gpu: Any
    seed: int
    position: int
    size: int


class Lane(NamedTuple):
    """What DALI is given on one device."""

    capacity: int
    threads: int
    device_id: int | None


def lanes_of(capacities: Capacities, threads: int) -> dict[Any, Lane]:
    """One for each local GPU, or one for the CPU. They share the host's threads."""
    if None not in capacities:
        threads = min(max(1, threads // len(capacities)), _MOST_THREADS_FOR_A_GPU)
    return {gpu: Lane(rows, threads, gpu and gpu.local_hardware_id) for gpu, rows in capacities.items()}


class Executor(abc.ABC):
    """`host` names the fields that stay on the host, and so need not be arrays."""

    def __init__(self, graph: Graph, runtime: Runtime, host: Sequence[str]) -> None:
        self.graph, self.runtime, self._host = graph, runtime, host

    def wanted(self, source: int) -> Wanted:
        return self.graph.wanted.get(source, ())

    @abc.abstractmethod
    def run(self, gpu: Any, columns: Sequence[Columns], seed: int, position: int, count: int) -> Runs:
        """The fields of `count` rows at consecutive positions. `columns` has the inputs, by source."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def listed(self, columns: Sequence[Columns]) -> list[Columns]:
        """Only DALI takes `ByteRanges`. All else gets lists."""
        unseen = self.graph.unseen
        return [
            {
                name: list(it) if type(it) is ByteRanges and (source, name) not in unseen else it
                for name, it in own.items()
            }
            for source, own in enumerate(columns)
        ]

    def as_batch(self, fields: Columns) -> Columns:
        return to_batch(fields, [name for name in self._host if any(are_related(name, it) for it in fields)])

    def passed(self, columns: Sequence[Columns]) -> Columns:
        return {name: feed.column(columns) for name, feed in self.graph.passed.items()}

    def completed(self, runs: Runs, columns: Sequence[Columns], count: int) -> Runs:
        """Adds the constants and the fields that pass through, and puts all in the transform's order."""
        graph, others = self.graph, self.as_batch(self.passed(columns))
        for name, value in graph.constants.items():
            others[name] = to_array(name, np.repeat(value[None], count, axis=0))
        # A field of dicts that was passed through has become several.
        names = [it for name in graph.names for it in (under_any(others, [name]) if name in graph.passed else [name])]
        if len(runs) == 1:
            fields = others | runs[0][1]
            return [(runs[0][0], {name: fields[name] for name in names})]
        return [(rows, {it: made[it] if it in made else others[it][rows] for it in names}) for rows, made in runs]
