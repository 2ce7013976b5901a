"""The worker's side: it loads the source once, and then answers requests that hold rows already located."""

from __future__ import annotations

import contextlib
import functools
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from jax_loader._base.columns import Kind
from jax_loader._base.errors import LoaderError
from jax_loader._base.jax_settings import jax_settings
from jax_loader._base.limits import Limits
from jax_loader._base.meter import Meter
from jax_loader._base.processes import adopt_limits
from jax_loader._base.reporting import remembering_warnings, warn_once
from jax_loader._loader.host_work import HostWork, traced_transform
from jax_loader._loader.settings import Settings
from jax_loader._loader.workers.messages import Frames, dumps, loads
from jax_loader._nodes.leaves.leaf import reading_once, used_twice
from jax_loader._plan.graph import walk
from jax_loader._plan.node import Node
from jax_loader._plan.scope import Runtime

_current: Server  # A process has one, in which the references in a request are looked up.


class Setup(NamedTuple):
    """What goes over once."""

    roots: list[Node]
    x64: bool
    threads: int
    settings: Settings | None  # Unless workers only read.
    fields: Mapping[str, Kind]  # For tracing a transform: a worker would have to start a stream to learn them.


class Request(NamedTuple):
    job: Callable[[Loaded], Any]
    limits: Limits


class Loaded:
    """A worker's own copy of the graph, with its threads and its pipeline."""

    def __init__(self, setup: Setup, meter: Meter) -> None:
        self.nodes, self.shared_readers, self.x64 = nodes_of(setup.roots), used_twice(setup.roots), setup.x64
        if setup.settings:
            with jax_settings(setup.x64):
                graph = traced_transform(setup.settings, on_gpu=False, fields=setup.fields)
                self.work = HostWork(setup.settings, setup.x64, graph, meter=meter)
        self.runtime = self.work.runtime if setup.settings else Runtime(setup.threads, meter)


class WorkerTraceback(Exception):
    """The cause of an error from a worker, with its traceback there as text."""


class Failure(NamedTuple):
    error: BaseException
    cause: BaseException | None
    text: str

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        cause = error.__cause__ and _portable(error.__cause__)
        return cls(_portable(error), cause, "".join(traceback.format_exception(error)))

    def rebuilt(self) -> BaseException:
        self.error.__cause__ = self.cause
        (self.cause or self.error).__cause__ = WorkerTraceback("\n" + self.text.rstrip())
        return self.error


class Warned(NamedTuple):
    topic: Hashable  # That of `warn_once`, or `None`.
    text: str
    category: type[Warning]
    file: str
    line: int

    def repeat(self, registry: dict[Any, Any]) -> None:
        if self.topic is None:
            warnings.warn_explicit(self.text, self.category, self.file, self.line, registry=registry)
        else:
            warn_once(self.topic, self.text)


class Reply(NamedTuple):
    value: Any  # Or a `Failure`.
    warnings: list[Warned]
    totals: dict[str, tuple[int, float]]


class Server:
    def __init__(self, source: Frames) -> None:
        global _current
        _current, self._source, self._meter = self, source, Meter()

    @functools.cached_property
    def loaded(self) -> Loaded:
        try:
            with warnings.catch_warnings(action="ignore"):  # The training process has given the same ones.
                return Loaded(loads(self._source), self._meter)
        except Exception as error:
            raise LoaderError(
                f"A worker cannot load the source: {type(error).__name__}: {error}. It must be able to import the "
                "modules that the source uses, and to read its files at the same paths"
            ) from error

    def __call__(self, request: Frames) -> Frames:
        """An empty request only asks whether the worker is ready."""
        with self._recording_warnings() as warned:
            try:
                return dumps(Reply(_run(self.loaded, request), warned, self._meter.take()))
            except BaseException as error:
                return dumps(Reply(Failure.of(error), warned, self._meter.take()))

    @contextlib.contextmanager
    def _recording_warnings(self) -> Iterator[list[Warned]]:
        warned: list[Warned] = []
        topics = self._meter.warned
        known = set(topics)

        def record(message: Warning | str, category: type[Warning], file: str, line: int, *_: Any) -> None:
            known.add(topic := next((topic for topic in list(topics) if topic not in known), None))
            warned.append(Warned(topic, str(message), category, file, line))

        with warnings.catch_warnings(action="default"), remembering_warnings(topics):
            warnings.showwarning = record  # type: ignore[assignment]
            yield warned


def _run(loaded: Loaded, request: Frames) -> Any:
    if not request:
        return None
    job, limits = loads(request)
    adopt_limits(limits)
    with jax_settings(loaded.x64), reading_once(loaded.shared_readers):
        return job(loaded)


def nodes_of(roots: list[Node]) -> list[Node]:
    """A request refers to a node by its place in this list."""
    return [node for root in roots for node in walk(root)]


def node_at(number: int) -> Node:
    return _current.loaded.nodes[number]


def own_runtime() -> Runtime:
    return _current.loaded.runtime


def _portable(error: BaseException) -> BaseException:
    """Many exceptions pickle, but cannot be unpickled."""
    try:
        return loads(dumps(error))
    except Exception:
        return LoaderError(f"{type(error).__name__}: {error}")
