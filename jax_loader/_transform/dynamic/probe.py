"""`dynamic`, and the first calls, from which the loader learns what tracing would have told it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_loader._base.checks import function, name_of
from jax_loader._base.columns import Column, Columns
from jax_loader._base.errors import BadRecord, FieldError, RecordError
from jax_loader._plan.node import Node
from jax_loader._plan.probe import flat_fields_of
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._plan.user_code import record_error
from jax_loader._state.cursor import Cursor
from jax_loader._transform.dynamic.calls import Caller, Routine
from jax_loader._transform.dynamic.operators import Inexact
from jax_loader._transform.tracing import Feed, Graph, Untraced

_PROBES = 64


def dynamic(fn: Callable[[Any, Any], Mapping[str, Any]]) -> Untraced:
    """A `transform` in DALI's dynamic mode: `fn(batch, rng)` runs for every batch, so it can print, plot or break.

    `batch` maps each field to an `ndd.Batch`, or to a list if it holds text or objects. `fn` returns a dict of batches,
    of arrays with a row for each, or of numbers. Random operators given `rng=rng` are keyed by the seed and each row's
    place, and one that cannot be exact is refused by name. A call may have any number of rows, and the loader's first
    use tries `fn` on two. With `prefetch=0`, it runs on the thread that calls `step`.
    """
    try:
        inspect.signature(function("fn", fn)).bind("batch", "rng")
    except TypeError as error:
        raise TypeError(f"jl.dynamic takes a function of (batch, rng), and {name_of(fn)} is not: {error}") from None
    return _Dynamic(fn)


class _Dynamic(Untraced):
    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, self.__name__ = fn, f"dynamic({name_of(fn)})"

    def __call__(self, batch: Any, rng: Any = None) -> Any:
        """The function itself, for use inside another dynamic transform or in a loop of the user's own."""
        return self.fn(batch, rng)

    def __repr__(self) -> str:
        return self.__name__

    def graph(self, source: Node, *, on_gpu: bool, hardware_decoding: bool) -> Graph:
        gpu = jax.local_devices(backend="gpu")[0].local_hardware_id if on_gpu else None
        with Runtime(1) as runtime, contextlib.closing(Caller(2, 1, gpu)) as caller:
            probe = _Probe(Routine(self.fn, hardware_decoding, {source: flat_fields_of(source)}), caller, runtime)
            alone = probe.good_rows()
            if len(alone) == 2 and not (on_gpu and hardware_decoding):
                probe.check_together(alone)
        routine, names = probe.routine, tuple(next(iter(alone.values())))
        return Graph(names, feeds=tuple(routine.feeds), co_sources=tuple(routine.sources)[1:], routine=routine)


class _Probe:
    def __init__(self, routine: Routine, caller: Caller, runtime: Runtime) -> None:
        self.routine, self._caller, self._runtime = routine, caller, runtime
        self._taken: dict[int, list[tuple[Rows, Cursor]]] = {}

    def good_rows(self) -> dict[int, Columns]:
        """What the transform makes of each of the first two rows that it can take, by the row's number."""
        made: dict[int, Columns] = {}
        failures: list[RecordError] = []
        for row in range(_PROBES):
            if not made:
                self.routine.draws.clear()
            try:
                made[row] = self._call([row], position=len(made))
            except RecordError as error:
                failures.append(error)
            except BadRecord as error:
                failures.append(record_error(self._row(0, row).origins()[0], str(error)))
                failures[-1].__cause__ = error.__cause__
            self.routine.settled = bool(made)
            if len(made) == 2:
                break
        if not made:
            raise failures[0]
        return made

    def check_together(self, alone: Mapping[int, Columns]) -> None:
        """Python cannot be looked into, but most code that is inexact shows it on two rows."""
        try:
            together = jax.device_get(self._call(list(alone), position=0))
        except FieldError:
            return  # Rows of different shapes, which a batch of one may have. A step says so where it matters.
        for at, own in enumerate(jax.device_get(list(alone.values()))):
            for name in {**together, **own}:
                try:
                    np.testing.assert_equal(together[name][at], own[name][0])
                except (AssertionError, KeyError):
                    raise Inexact(
                        f"The transform gave one row another {name!r} alone than beside a second row, so no run could "
                        "be repeated. Draw random numbers only from DALI's operators, keep nothing between calls, and "
                        "mix rows in jax_transform"
                    ) from None

    def _call(self, rows: Sequence[int], position: int) -> Columns:
        return self._caller.call(self.routine, functools.partial(self._read, rows), 0, position, len(rows))

    def _read(self, rows: Sequence[int], feed: Feed) -> Column:
        return [self._row(feed.source, row).read((feed.field,))[feed.field][0] for row in rows]

    def _row(self, source: int, row: int) -> Rows:
        node, taken = list(self.routine.sources)[source], self._taken.setdefault(source, [])
        scope = Scope(self._runtime, 0, f"{source}/" if source else "")
        while len(taken) <= row:
            span, cursor = node.take(scope, taken[-1][1] if taken else node.start(scope), 1)
            taken.append((span.whole(), cursor))
        return taken[row][0]
