"""Runs a traced graph: screens its files, feeds DALI, and collects the outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax_loader._base.columns import Column, Columns, kind_of
from jax_loader._base.errors import BadRecord, among
from jax_loader._images.recoding import repaired
from jax_loader._plan.scope import Runtime
from jax_loader._transform.executor import Capacities, Executor, Lane, Positions, Runs, lanes_of
from jax_loader._transform.frames import Frame, by_frame
from jax_loader._transform.graph import Feed, Graph
from jax_loader._transform.runner import Runner
from jax_loader._transform.screening import PREPARED_ON_ONE_THREAD, ImageScreen, check_sounds, shapes_graph
from jax_loader._transform.tensors import cut, dense_output, for_dali, with_arrays_encoded


class GraphExecutor(Executor):
    """For a transform in which DALI makes every field."""

    def __init__(self, graph: Graph, capacities: Capacities, runtime: Runtime, host: Sequence[str]) -> None:
        super().__init__(graph, runtime, host)
        self._pipelines = Pipelines(graph, lanes_of(capacities, runtime.workers.count))

    def run(self, gpu: Any, columns: Sequence[Columns], seed: int, position: int, count: int) -> Runs:
        def fields_of(frame: Frame) -> Runs:
            fed = {feed: feed.column(frame.columns) for feed in self.graph.feeds}
            runs = self._pipelines.run(fed, Positions(gpu, seed, position, count), frame)
            return [(rows, self._pipelines.fields(outputs)) for rows, outputs in runs]

        columns = self.listed(columns)
        return self.completed(by_frame(fields_of, self.graph, columns, count, self.runtime.meter), columns, count)

    def close(self) -> None:
        self._pipelines.close()


class Pipelines:
    """The graph's pipeline on each device, with what shields its decoders from bad files."""

    def __init__(self, graph: Graph, lanes: Mapping[Any, Lane]) -> None:
        self._graph = graph
        self._fields = [name for name in graph.names if name in graph.computed]
        self._runners = {gpu: Runner(graph, *lane) for gpu, lane in lanes.items()}
        shapes = shapes_graph() if graph.images else None
        self._screens = {gpu: ImageScreen(shapes, lane.capacity) for gpu, lane in lanes.items() if shapes}

    def run(self, fed: dict[Feed, Column], rows: Positions, frame: Frame | None = None) -> Runs:
        """DALI's own outputs, which may be ragged. `frame` is told how many rows were cut short."""
        if not self._graph.computed:
            return [(slice(0, rows.size), {})]
        fed = fed | {feed: with_arrays_encoded(feed.field, fed[feed]) for feed in self._graph.images}
        try:
            runs = self._run(fed, rows)
        except BadRecord:
            files = {it: fed[it][0] for it in self._graph.images if rows.size == 1 and kind_of(fed[it][0]) == "bytes"}
            if not (others := {feed: [other] for feed, data in files.items() if (other := repaired(data))}):
                raise
            runs = self._run(fed | others, rows)
        if frame and (watches := self._graph.watches):
            for own, outputs in runs:
                with among(range(own.start, own.stop)):
                    frame.truncated += sum(inspect(outputs[it].as_array()) for it, inspect in watches.items())
        return runs

    def fields(self, outputs: Columns) -> Columns:
        """The batch's fields among one run's outputs, as arrays."""
        arrays = {name: dense_output(name, outputs[name]) for name in self._fields}
        return arrays | {name: arrays[name].astype(dtype) for name, dtype in self._graph.casts.items()}

    def _run(self, fed: dict[Feed, Column], rows: Positions) -> Runs:
        fed, most = dict(fed), rows.size if self._graph.screenable else PREPARED_ON_ONE_THREAD
        for feed in self._graph.sounds:
            check_sounds(fed[feed])
        for feed in self._graph.images:
            fed[feed], safe = self._screens[rows.gpu].screened(fed[feed])
            most = most if safe else PREPARED_ON_ONE_THREAD
        inputs, runs = {feed.name: for_dali(feed.field, column) for feed, column in fed.items()}, []
        for start in range(0, rows.size, most):
            own = slice(start, min(start + most, rows.size))
            parts, position = {name: cut(data, own) for name, data in inputs.items()}, (rows.position + start) % 2**64
            with among(range(start, own.stop)):
                outputs = self._runners[rows.gpu].run(parts, rows.seed, position, own.stop - start)
            runs.append((own, dict(zip(self._graph.computed, outputs, strict=True))))
        return runs

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()
        for screen in self._screens.values():
            screen.close()
