"""The worker's side of a loader: its own copy of the graph, in which it reads rows that are already located."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax_loader._base.columns import Kind
from jax_loader._base.jax_settings import jax_settings
from jax_loader._base.meter import Meter
from jax_loader._loader.executor import ThreadExecutor
from jax_loader._loader.preparation import traced_transforms
from jax_loader._loader.settings import Settings
from jax_loader._nodes.leaves.leaf import reading_once, used_twice
from jax_loader._plan.graph import walk
from jax_loader._plan.node import Node
from jax_loader._plan.scope import Runtime

_current: Replica  # A worker has one, in which the references in a request are looked up.


class Setup(NamedTuple):
    """What goes over once."""

    roots: list[Node]
    x64: bool
    threads: int
    settings: Settings | None  # Unless workers only read.
    deterministic: bool
    fields: Mapping[str, Kind]  # For tracing a transform: a worker would have to start a stream to learn them.


class Replica:
    """The graph, with threads and a pipeline of this worker's own. Calling it runs a job."""

    def __init__(self, setup: Setup, meter: Meter) -> None:
        global _current
        self.nodes, self._shared_readers, self._x64 = nodes_of(setup.roots), used_twice(setup.roots), setup.x64
        self.runtime = Runtime(setup.threads, meter)
        self.runtime.tried = set() if setup.deterministic else None
        if settings := setup.settings:
            with jax_settings(setup.x64):
                graphs = traced_transforms(settings, on_gpu=False, fields=setup.fields)
                self.executor = ThreadExecutor(settings, graphs, {None: settings.batch_size}, self.runtime)
        _current = self

    def __call__(self, job: Callable[[Replica], Any]) -> Any:
        with jax_settings(self._x64), reading_once(self._shared_readers):
            return job(self)


def nodes_of(roots: list[Node]) -> list[Node]:
    """A request refers to a node by its place in this list."""
    return [node for root in roots for node in walk(root)]


def node_at(number: int) -> Node:
    return _current.nodes[number]


def own_runtime() -> Runtime:
    return _current.runtime
