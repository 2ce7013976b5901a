"""Columns in, arrays out: the transform as the loader sees it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_loader._base.byte_ranges import ByteRanges
from jax_loader._base.columns import Columns, Wanted, empty_aligned, kind_of
from jax_loader._base.conversion import to_array, to_batch
from jax_loader._base.errors import BadRecord, FieldError, among
from jax_loader._base.nesting import are_related, under_any
from jax_loader._base.threads import Workers
from jax_loader._images.recoding import repaired
from jax_loader._transform.dynamic.calls import Caller
from jax_loader._transform.frames import FrameWindows, frames_in
from jax_loader._transform.runner import Runner
from jax_loader._transform.screening import PREPARED_ON_ONE_THREAD, ImageScreen, check_sounds, shapes_graph
from jax_loader._transform.tensors import cut, dense_output, for_dali
from jax_loader._transform.tracing import Feed, Finish, Graph, is_feed, trace

_MOST_THREADS_FOR_A_GPU = 16  # A `mixed` decoder reserves 16 MiB on the GPU for each, and as much pinned memory.
_Empty = Callable[[str, slice, tuple[int, ...], Any], np.ndarray]  # For a field's name, rows, shape and dtype.


def _fresh(name: str, rows: slice, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return empty_aligned(shape, dtype)


class TransformStage:
    """One pipeline for each local GPU, or one for the CPU. They share the host's threads."""

    def __init__(self, graph: Graph, capacities: Mapping[Any, int], workers: Workers, host: Sequence[str] = ()) -> None:
        """`capacities` has the rows of a batch that each GPU makes, or under `None` the CPU."""
        self._graph, self._workers, self._host, threads = graph, workers, host, workers.count
        self._pictures = set[Feed]().union(*graph.pictures.values())
        if None not in capacities:
            threads = min(max(1, threads // len(capacities)), _MOST_THREADS_FOR_A_GPU)
        devices = {gpu: gpu and gpu.local_hardware_id for gpu in capacities}
        self._runners = {gpu: Runner(graph, rows, threads, devices[gpu]) for gpu, rows in capacities.items()}
        self._callers = {gpu: Caller(rows, threads, devices[gpu]) for gpu, rows in capacities.items() if graph.routine}
        shapes = shapes_graph() if graph.images else None
        self._screens = {gpu: ImageScreen(shapes, rows) for gpu, rows in capacities.items() if shapes}
        asides = {feed._replace(part=None) for feed in (*graph.feeds, *graph.host_feeds) if feed.aside}
        self._asides = {feed: TransformStage(_aside_graph(feed), capacities, workers) for feed in asides}

    def wanted(self, source: int) -> Wanted:
        return self._graph.wanted.get(source, ())

    def run(
        self, gpu: Any, columns: Sequence[Columns], seed: int, position: int, count: int
    ) -> list[tuple[slice, dict[str, Any]]]:
        """Fields for `count` rows at consecutive positions, by DALI run."""
        columns = [self._listed(source, own) for source, own in enumerate(columns)]
        lengths = {feed: own for feed in self._pictures if (own := frames_in(feed.field, self._column(columns, feed)))}
        if not lengths:
            return self._run_once(gpu, columns, seed, position, count)
        # Draws are keyed by position, so a run for each frame gives all frames of a row the same crop and flip.
        sizes = {name: max(lengths.get(feed, 0) for feed in feeds) for name, feeds in self._graph.pictures.items()}
        windows = FrameWindows(count, sizes)
        for at in range(max(lengths.values())):
            own_columns = [dict(own) for own in columns]
            for (source, field, *_), length in lengths.items():
                own_columns[source][field] = [window[min(at, length - 1)] for window in columns[source][field]]
            runs = self._run_once(gpu, own_columns, seed, position, count, functools.partial(windows.empty, at))
            windows.add(at, runs)
        return [(slice(0, count), windows.arrays())]

    def _listed(self, source: int, columns: Columns) -> Columns:
        return {
            name: list(column) if type(column) is ByteRanges and (source, name) not in self._graph.unseen else column
            for name, column in columns.items()
        }

    def _run_once(
        self, gpu: Any, columns: Sequence[Columns], seed: int, position: int, count: int, empty: _Empty = _fresh
    ) -> list[tuple[slice, dict[str, Any]]]:
        graph, column = self._graph, self._feeder(columns)
        passed = {name: column(feed) for name, feed in graph.passed.items()}
        if graph.routine:
            passed |= self._callers[gpu].call(graph.routine, column, seed, position, count)
        fields = to_batch(passed, [name for name in self._host if any(are_related(name, it) for it in passed)])
        for name, value in graph.constants.items():
            fields[name] = to_array(name, np.repeat(value[None], count, axis=0))
        if graph.routine:
            return [(slice(0, count), fields)]
        if not graph.computed and not graph.finishes:
            return [(slice(0, count), {name: fields[name] for name in under_any(fields, graph.names)})]
        fed = {feed: column(feed) for feed in graph.feeds}
        try:
            runs = self._run(gpu, fed, seed, position, count) if graph.computed else [(slice(0, count), {})]
        except BadRecord:
            files = {feed: fed[feed][0] for feed in graph.images if count == 1 and kind_of(fed[feed][0]) == "bytes"}
            if not (others := {feed: [other] for feed, data in files.items() if (other := repaired(data))}):
                raise
            runs = self._run(gpu, fed | others, seed, position, count)
        on_host = {feed: column(feed) for feed in graph.host_feeds}
        return [(rows, self._fields(rows, outputs, fields, on_host, empty)) for rows, outputs in runs]

    def _fields(
        self, rows: slice, outputs: Columns, others: Columns, on_host: Mapping[Feed, Any], empty: _Empty
    ) -> dict[str, Any]:
        """Those of one run, from its `outputs`, and from whole columns that DALI never saw."""

        def value(leaf: Any) -> Any:
            return on_host[leaf][rows] if isinstance(leaf, Feed) else outputs[leaf] if isinstance(leaf, str) else leaf

        def field(name: str) -> Any:
            if finish := self._graph.finishes.get(name):
                inputs = jax.tree.map(value, finish.inputs, is_leaf=is_feed)
                return finish.make(self._workers, functools.partial(empty, name, rows), *inputs)
            return dense_output(name, outputs[name]) if name in outputs else others[name][rows]

        # A field of dicts that was passed through has become several.
        names = dict.fromkeys(
            it
            for name in self._graph.names
            for it in (under_any(others, [name]) if name in self._graph.passed else [name])
        )
        arrays = {name: field(name) for name in names}
        return arrays | {name: arrays[name].astype(dtype) for name, dtype in self._graph.casts.items()}

    def _run(
        self, gpu: Any, fed: dict[Feed, Any], seed: int, position: int, count: int
    ) -> list[tuple[slice, dict[str, Any]]]:
        fed, most = dict(fed), count if self._graph.screenable else PREPARED_ON_ONE_THREAD
        for feed in self._graph.sounds:
            check_sounds(fed[feed])
        for feed in self._graph.images:
            fed[feed], safe = self._screens[gpu].screened(fed[feed])
            most = most if safe else PREPARED_ON_ONE_THREAD
        inputs, runs = {feed.name: for_dali(feed.field, column) for feed, column in fed.items()}, []
        for start in range(0, count, most):
            rows = slice(start, min(start + most, count))
            own = {name: cut(data, rows) for name, data in inputs.items()}
            with among(range(start, rows.stop)):
                outputs = self._runners[gpu].run(own, seed, (position + start) % 2**64, rows.stop - start)
            runs.append((rows, dict(zip(self._graph.computed, outputs, strict=True))))
        return runs

    def _feeder(self, columns: Sequence[Columns]) -> Callable[[Feed], Any]:
        """Gives each feed's column. A `prepare` that makes several is called once."""
        together: dict[Any, Any] = {}  # By the `prepare`.

        def column(feed: Feed) -> Any:
            if feed.part is None:
                return self._column(columns, feed)
            if feed.prepare not in together:
                together[feed.prepare] = self._column(columns, feed._replace(part=None))
            return together[feed.prepare][feed.part]

        return column

    def _column(self, columns: Sequence[Columns], feed: Feed) -> Any:
        if feed.field not in columns[feed.source]:
            raise FieldError(f"The transform uses the field {feed.field!r}, which these records lack")
        aside = [functools.partial(self._run_aside, feed)] if feed.aside else []
        column = columns[feed.source][feed.field]
        return feed.prepare(*aside, feed.field, column) if feed.prepare else column

    def _run_aside(self, feed: Feed, files: list[Any]) -> list[Any]:
        runs = self._asides[feed]._run_once(None, [{feed.field: files}], 0, 0, len(files))
        return [fields["output"] for _, fields in runs]

    def close(self) -> None:
        for parts in (self._runners, self._callers, self._screens, self._asides):
            for part in parts.values():
                part.close()


def _aside_graph(feed: Feed) -> Graph:
    """Its one field is DALI's output as it is."""

    def transform(fields: Mapping[str, Any]) -> dict[str, Any]:
        assert feed.aside
        return {"output": Finish(lambda workers, empty, output: output, (feed.aside(fields[feed.field]),))}

    transform.autograph_info__ = None  # type: ignore[attr-defined]  # It has no `if` for DALI to convert.
    return trace(transform, {feed.field: "bytes"}, on_gpu=False)
