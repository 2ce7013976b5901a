"""Calls a dynamic transform on some rows, with each random operator keyed as it would be in a traced one."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from jax_loader._base.columns import Column, Columns, Kind
from jax_loader._base.errors import FieldError
from jax_loader._base.threads import Lock
from jax_loader._plan.node import Node
from jax_loader._plan.probe import flat_fields_of
from jax_loader._transform import keying, purity
from jax_loader._transform.dali import ndd
from jax_loader._transform.dynamic import hooks
from jax_loader._transform.dynamic.fields import LazyFields, as_input, as_output, own_column
from jax_loader._transform.dynamic.operators import check_operator, refusal, run_operator
from jax_loader._transform.graph import Feed
from jax_loader._transform.purity import Inexact
from jax_loader._transform.recording import CALLED_TWICE, current_call
from jax_loader._transform.runner import inside_dali
from jax_loader._transform.screening import ImageScreen, shapes_graph
from jax_loader._transform.tensors import BUFFERS, as_tensors
from jax_loader._transform.tracing import returned_fields

_SAME_DRAWS = (
    "Random operators are keyed by their order, so every call must run the same ones. Draw outside the `if` or the "
    "loop, and choose row by row afterwards"
)


@dataclass
class Routine:
    """A dynamic transform, and what its first call did. Once that is `settled`, later calls are held to it."""

    fn: Callable[..., Any]
    hardware_decoding: bool
    sources: dict[Node, Mapping[str, Kind]]  # The root, then the co-sources.
    feeds: list[Feed] = field(default_factory=list)
    draws: list[tuple[str, int]] = field(default_factory=list)  # Each random operator, and the number of its key.
    settled: bool = False


class KeyedRNG:
    """The `rng` of a dynamic transform. Its `state` is the number of the next random operator's key."""

    __slots__ = ("state",)

    def __init__(self, state: int = 0) -> None:
        self.state = state

    def clone(self) -> KeyedRNG:
        return KeyedRNG(self.state)

    def __call__(self) -> NoReturn:
        raise refusal("rng()", "gives one number for all rows. Use ndd.random.uniform(batch_size=..., rng=rng)")


class Caller:
    """Calls on one device, for several threads at once. Each has its own operators, and they share DALI's threads."""

    def __init__(self, capacity: int, threads: int, gpu: int | None) -> None:
        hooks.install()
        self.gpu, self.screen, self.closed = gpu, ImageScreen(shapes_graph(), capacity), False
        self._pool = ndd.ThreadPool(threads, device_id=gpu)
        self._idle: list[Any] = []
        self._turn = Lock() if threads == 1 else contextlib.nullcontext()  # As for `map`: one thread, one call.
        _pools.add(self._pool)

    def call(self, routine: Routine, read: Callable[[Feed], Column], seed: int, position: int, count: int) -> Columns:
        call = _Call(self, routine, read, seed, position, count)
        token = current_call.set(call)
        try:
            with self._turn, self._context(), ndd.EvalMode.sync_cpu:
                return call.columns()
        finally:
            current_call.reset(token)

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        try:
            context = self._idle.pop()
        except IndexError:
            if (pool := self._pool) is None:
                raise CancelledError from None
            with ndd.Device("cpu"):  # Or DALI would take the current GPU for a loader that has none.
                context = ndd.EvalContext(device_id=self.gpu, thread_pool=pool)
        try:
            with context:
                yield
        except BaseException:
            hooks.forget_operators(context)
            raise
        self._idle.append(context)

    def close(self) -> None:
        self.closed, self._pool = True, None
        self.screen.close()
        idle, self._idle = self._idle, []
        for context in idle:
            hooks.forget_operators(context)


@dataclass
class _Call:
    """One call. DALI's operators, co-sources and `decoder_device` find it in `current_call`."""

    caller: Caller
    routine: Routine
    read: Callable[[Feed], Column]
    seed: int
    position: int
    count: int

    def __post_init__(self) -> None:
        self.decoder_device = "cpu" if self.caller.gpu is None else "gpu"
        self._rng, self._draws = KeyedRNG(), 0
        self._called: list[Node] = []
        self._given: dict[int, tuple[Any, Column]] = {}  # By its id, each batch that was given, and its column.

    def columns(self) -> Columns:
        outputs = returned_fields(self.routine.fn(self._fields(0), self._rng))
        if skipped := self.routine.draws[self._draws :]:
            raise Inexact(f"The transform ran {skipped[0][0]} in its first call, but not in this one. {_SAME_DRAWS}")
        return {
            name: self._given[id(value)][1] if id(value) in self._given else as_output(name, value, self.count)
            for name, value in outputs.items()
        }

    def _fields(self, source: int) -> LazyFields:
        kinds = list(self.routine.sources.values())[source]
        return LazyFields.loading(kinds, functools.partial(self._load, source, kinds))

    def _load(self, source: int, kinds: Mapping[str, Kind], name: str) -> Any:
        if (feed := Feed(source, name)) not in self.routine.feeds:
            if self.routine.settled:
                raise FieldError(
                    f"The transform asked for the field {name!r}, which is not read, since its first call did not ask "
                    "for it. Take every field that it may need before any `if`"
                )
            self.routine.feeds.append(feed)
        value = as_input(name, column := own_column(self.read(feed)), kinds[name])
        if isinstance(value, ndd.Batch):
            self._given[id(value)] = value, column  # Returned as it is, it keeps a dtype that DALI lacks.
        return value

    def co_source(self, node: Node) -> LazyFields:
        if node in self._called:
            raise RuntimeError(CALLED_TWICE)
        self._called.append(node)
        if node not in self.routine.sources:
            if self.routine.settled:
                raise Inexact(
                    "The transform called a source that its first call did not, so the state has no cursor for it. "
                    "Make the source outside the transform, and call it before any `if`"
                )
            self.routine.sources[node] = flat_fields_of(node)
        return self._fields(list(self.routine.sources).index(node))

    def random_state(self, name: str, rng: Any, rows: int | None) -> Any:
        if not isinstance(rng := self._rng if rng is None else rng, KeyedRNG):
            raise refusal(name, "has a generator of its own, which no state could restore. Pass the transform's rng")
        if rows != self.count:
            raise refusal(
                name,
                f"draws {'once' if rows is None else f'for {rows} rows'} in a call with {self.count}, so a row would "
                'depend on its batch. Give it a whole batch, or batch_size=batch["image"].batch_size',
            )
        if not self.routine.settled:
            self.routine.draws.append((name, rng.state))
        elif self.routine.draws[self._draws : self._draws + 1] != [(name, rng.state)]:
            raise Inexact(f"The transform ran {name} where its first call did not. {_SAME_DRAWS}")
        state = keying.random_state(self.seed, rng.state, self.position, self.count)
        self._draws, rng.state = self._draws + 1, rng.state + 1
        return hooks.batch_of(as_tensors(state))

    def run(self, step: hooks.Step) -> Any:
        check_operator(step, on_gpu=self.caller.gpu is not None, hardware_decoding=self.routine.hardware_decoding)
        with inside_dali():
            if self.caller.closed:
                raise CancelledError
            return run_operator(step, self._files, self.caller.screen, self.caller.gpu)

    def _files(self, encoded: Any) -> list[Any]:
        """A decoder's input. Where that is a field, its column spares a view of each of DALI's tensors."""
        tensors = hooks.storage(encoded)
        for batch, column in self._given.values():
            if hooks.storage(batch) is tensors and type(column[0]) in BUFFERS:
                return list(column)
        return list(map(np.asarray, tensors if isinstance(encoded, ndd.Batch) else [tensors]))

    def check_mode(self) -> None:
        if ndd.EvalMode.current() is ndd.EvalMode.eager:
            raise refusal("ndd.EvalMode.eager", "runs operators on a thread where they cannot be checked. Leave it out")

    def refuse_external_source(self) -> NoReturn:
        raise refusal("ndd.ExternalSource", purity.own_position("ndd.ExternalSource"))


def _keep_pools_for_ever() -> None:
    """Destroying an inherited pool waits for threads that are gone."""
    for pool in _pools:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))


_pools: weakref.WeakSet[Any] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_pools_for_ever)
