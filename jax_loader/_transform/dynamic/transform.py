"""`dynamic`: its first calls, from which the loader learns what tracing would have told it, and its executor."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jax_loader._base.checks import function, name_of
from jax_loader._base.columns import Columns
from jax_loader._plan.node import Node
from jax_loader._plan.probe import flat_fields_of
from jax_loader._plan.scope import Runtime
from jax_loader._transform.dynamic.calls import Caller, Routine
from jax_loader._transform.executor import Capacities, Executor, Runs, lanes_of
from jax_loader._transform.graph import Graph, Transform
from jax_loader._transform.trial import Read, Trial


def dynamic(fn: Callable[[Any, Any], Mapping[str, Any]]) -> Transform:
    """Makes a `transform` in DALI's dynamic mode. `fn(batch, rng)` runs for every batch, so you can debug it.

    `batch` maps each field to an `ndd.Batch`, or to a list if it holds text or objects. `fn` returns a dict of batches,
    of arrays with a row for each, or of numbers. Random operators given `rng=rng` are keyed by the seed and each row's
    place, and one that cannot be exact is refused by name. A call may have any number of rows, and the loader's first
    use tries `fn` on two. With `prefetch=0`, it runs on the thread that calls `step`.
    """
    try:
        inspect.signature(function("fn", fn)).bind("batch", "rng")
    except TypeError as error:
        raise TypeError(f"jl.dynamic takes a function of (batch, rng), and {name_of(fn)} is not: {error}") from None
    return Dynamic(fn)


class Dynamic:
    """A transform that is called for every batch, and never traced."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, self.__name__ = fn, f"dynamic({name_of(fn)})"

    def __call__(self, batch: Any, rng: Any = None) -> Any:
        """The function itself, for use inside another dynamic transform or in a loop of the user's own."""
        return self.fn(batch, rng)

    def __repr__(self) -> str:
        return self.__name__

    def graph(self, source: Node, *, on_gpu: bool, hardware_decoding: bool, deterministic: bool) -> Graph:
        gpu = jax.local_devices(backend="gpu")[0].local_hardware_id if on_gpu else None
        routine = Routine(self.fn, hardware_decoding, {source: flat_fields_of(source)})
        with Runtime(1) as runtime, contextlib.closing(Caller(2, 1, gpu)) as caller:

            def call(read: Read, position: int, count: int) -> Columns:
                if not routine.settled:
                    routine.draws.clear()  # Those of a call that met a bad row.
                made = caller.call(routine, lambda feed: read(feed.source, feed.field), 0, position, count)
                routine.settled = True
                return made

            alone = (trial := Trial("The transform", routine.sources, call, runtime)).good_rows()
            if deterministic:
                trial.check_repeats(alone, together=not (on_gpu and hardware_decoding))
        names, co_sources = tuple(next(iter(alone.values()))), tuple(routine.sources)[1:]
        return Graph(
            names, executor=DynamicExecutor, feeds=tuple(routine.feeds), co_sources=co_sources, routine=routine
        )


class DynamicExecutor(Executor):
    def __init__(self, graph: Graph, capacities: Capacities, runtime: Runtime, host: Sequence[str]) -> None:
        super().__init__(graph, runtime, host)
        self._callers = {gpu: Caller(*lane) for gpu, lane in lanes_of(capacities, runtime.workers.count).items()}

    def run(self, gpu: Any, columns: Sequence[Columns], seed: int, position: int, count: int) -> Runs:
        listed = self.listed(columns)
        made = self._callers[gpu].call(self.graph.routine, lambda feed: feed.column(listed), seed, position, count)
        return [(slice(0, count), self.as_batch(self.passed(listed) | made))]

    def close(self) -> None:
        for caller in self._callers.values():
            caller.close()
