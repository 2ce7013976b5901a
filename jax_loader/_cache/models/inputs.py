"""From records to the arrays that a model is given, by way of a transform on the host."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.checks import function
from jax_loader._base.columns import MISSING, Columns, flat_columns, interleave, pick
from jax_loader._base.conversion import to_array, to_batch
from jax_loader._base.errors import BadRecord, FieldError, LoaderError, SetupError, isolate_bad_rows
from jax_loader._base.nesting import are_related, under_any
from jax_loader._base.threads import Lock
from jax_loader._plan.node import Node
from jax_loader._plan.probe import fields_of
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Runtime
from jax_loader._plan.user_code import origin_of, record_error
from jax_loader._transform.compiling import compile_transform, executor_for
from jax_loader._transform.dali import dali
from jax_loader._transform.executor import Executor
from jax_loader._transform.graph import Graph


class Preparation:
    """A transform, checked against the source. It pickles, which a traced graph does not."""

    def __init__(self, source: Node, transform: Any, keep: tuple[str, ...], deterministic: bool) -> None:
        self.transform, self.keep, self.is_random, self._source = transform, keep, False, source
        if transform is not None:
            function("transform", transform)
            self._fields = fields_of(source)
            if (graph := self.graph(deterministic=deterministic)).co_sources:
                raise ValueError("A transform in map_batches cannot call another source. Join the two with jl.zip")
            self.is_random = bool(graph.routine.draws if graph.routine else graph.random_states)

    def graph(self, *, deterministic: bool = False) -> Graph:
        return compile_transform(self.transform, self._fields, self._source, on_gpu=False, deterministic=deterministic)


class Inputs:
    """Runs a preparation on one runtime's threads, for up to `size` rows at a time."""

    def __init__(self, preparation: Preparation, size: int, runtime: Runtime) -> None:
        self._preparation, self._size, self._runtime, self._building = preparation, size, runtime, Lock()
        self._built: Executor | None = None

    def _executor(self) -> Executor | None:
        with self._building:
            if self._built is None and self._preparation.transform is not None:
                graph, keep = self._preparation.graph(), self._preparation.keep
                self._built = executor_for(graph, {None: self._size}, self._runtime, keep)
                weakref.finalize(self, self._built.close)
        return self._built

    def of(self, rows: Rows, seed: int, positions: NDArray[np.uint64], node_id: str) -> tuple[Columns, Columns]:
        """The model's arrays, and the columns that are kept beside its results."""
        if self._preparation.transform is not None and dali.Pipeline.current():
            # Another transform calls this source while it is traced, and DALI cannot trace two on one thread.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self.of, rows, seed, positions, node_id).result()
        executor, keep = self._executor(), self._preparation.keep
        columns = rows.read(tuple(dict.fromkeys([*(executor.wanted(0) or ()), *keep])) if executor else None)
        flat = flat_columns(columns if executor is None else {name: columns[name] for name in keep if name in columns})
        kept = {name: flat[name] for name in under_any(flat, keep)}
        for name in keep:
            if all(type(it) is list and it[0] is MISSING for it in map(kept.get, under_any(kept, [name]))):
                raise record_error(origin_of(rows, 0), f"it lacks the field {name!r}, which keep= names")
        if executor is None:
            columns = {name: column for name, column in flat.items() if name not in kept}

        def attempt(own: slice) -> Columns:
            some = {name: pick(column, own) for name, column in columns.items()}
            return self._transformed(executor, some, seed, positions[own]) if executor else to_batch(some)

        with self._runtime.meter.timing(f"{node_id} input", len(rows)), _advising_keep():
            return _joined(list(_good(rows, attempt)), len(rows)), kept

    def _transformed(self, executor: Executor, columns: Columns, seed: int, positions: NDArray[np.uint64]) -> Columns:
        """One run of a random transform holds consecutive positions."""
        gaps = np.flatnonzero(np.diff(positions) != 1) + 1 if self._preparation.is_random else np.arange(0)
        unseen = [name for name in executor.graph.passed if any(are_related(name, it) for it in self._preparation.keep)]
        parts = []
        for start, stop in itertools.pairwise([0, *gaps.tolist(), len(positions)]):
            some = {name: column[start:stop] for name, column in columns.items()}
            for own, made in executor.run(None, [some], seed, int(positions[start]), stop - start):
                hidden = under_any(under_any(made, unseen), self._preparation.keep)
                arrays = {name: np.asarray(array) for name, array in made.items() if name not in hidden}
                parts.append((slice(start + own.start, start + own.stop), arrays))
        return _joined(parts, len(positions))


def _good(rows: Rows, attempt: Any) -> Iterator[tuple[slice, Columns]]:
    """Raises the error of the first bad row, with its name."""
    for own, result in isolate_bad_rows(attempt, len(rows), (BadRecord,)):
        if isinstance(result, Exception):
            error = record_error(origin_of(rows, own.start), str(result))
            raise (LoaderError(str(error)) if isinstance(result, SetupError) else error) from result
        yield own, result


def _joined(parts: list[tuple[slice, Columns]], count: int) -> Columns:
    return {name: to_array(name, column) for name, column in interleave(parts, count).items()}


@contextlib.contextmanager
def _advising_keep() -> Iterator[None]:
    """A field that is no array is refused as in a loader, where the way out has another name."""
    try:
        yield
    except FieldError as error:
        raise FieldError(str(error).replace("compiled(host=", "map_batches(keep=")) from None
