"""Makes one batch: reads this host's rows, transforms them, works around bad ones, and delivers."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_loader._base.bisection import isolate_bad_rows
from jax_loader._base.columns import Indices
from jax_loader._base.errors import BadRecord, FieldError, LoaderError, RecordError, SetupError
from jax_loader._base.jax_settings import loading
from jax_loader._base.warning import remembering_warnings
from jax_loader._base.workers import Workers
from jax_loader._deliver.assembly import Piece, deliver
from jax_loader._deliver.outputs import cast, dense_output
from jax_loader._loader.program import VALID_TAKEN, Program
from jax_loader._plan.batches import BatchPlan
from jax_loader._plan.rows import Rows, flat_origins
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._read.conversion import to_array
from jax_loader._read.leaf import reading_once
from jax_loader._read.probe import PROBES
from jax_loader._read.user_code import blame
from jax_loader._state.cursor import Place
from jax_loader._transform.stage import TransformStage

_SUBSTITUTES = 32


class Part(NamedTuple):
    """Some real rows of a batch, for one pipeline."""

    gpu: Any
    rows: Indices
    sources: Sequence[Rows]  # The root's rows, then each co-source's.

    def cut(self, start: int, stop: int) -> Part:
        return Part(self.gpu, self.rows[start:stop], [rows.pick(slice(start, stop)) for rows in self.sources])


class Planned(NamedTuple):
    plan: BatchPlan
    parts: list[Part]

    @property
    def after(self) -> Place:
        return self.plan.after


class Made(NamedTuple):
    batch: dict[str, jax.Array]
    plan: BatchPlan
    rows: int  # Real rows on this host.
    bad: list[RecordError]
    size: int  # In bytes.


class Producer:
    def __init__(self, program: Program, runtime: Runtime) -> None:
        self._program, self._runtime, self._settings = program, runtime, program.settings
        self._meter, self._placement = runtime.meter, program.placement
        self._stage = None
        if program.graph:
            lanes = self._placement.share(self._settings.batch_size)[1]
            capacities = dict.fromkeys(self._placement.gpus, 1) | {gpu: len(rows) for gpu, rows in lanes}
            self._stage = TransformStage(program.graph, capacities, runtime.workers.count)
        self._lanes = Workers(max(1, len(self._placement.gpus)), "jax_loader lane")
        self._example: dict[str, np.ndarray] | None = None

    def plan(self, place: Place) -> Planned:
        """The quick, sequential part of a batch, after which the next place is known."""
        with (
            loading(self._program.x64),
            remembering_warnings(self._meter.warned),
            self._meter.timing("plan", self._settings.batch_size),
        ):
            plan = self._program.batching.plan(self._runtime, place)
            real, parts = plan.stretches[0].size, []
            held, lanes = self._placement.share(plan.size)
            for gpu, rows in lanes if self._stage else [(None, held)]:  # Without DALI, one read serves every GPU.
                own = rows if real == plan.size else rows[rows < real]
                if len(own):
                    parts.append(Part(gpu, own, [stretch.at(own, 0) for stretch in plan.stretches]))
            return Planned(plan, parts)

    def make(self, planned: Planned) -> Made:
        plan, parts = planned
        bad: list[RecordError] = []
        with loading(self._program.x64):
            pieces = self.pieces(planned, bad) or [Piece(np.arange(0), self.example(plan.seed))]
            if pad := self._settings.bucketing:
                # A substitute has a length of its own, which no index can tell.
                stored = None if self._settings.on_error == "replace" else plan.stretches[0].whole()
                width = pad.bucket(stored, lambda: [it.arrays for it in (*pieces, *self._other_hosts(planned))])
                pieces = [
                    Piece(rows, {**arrays, **{name: arrays[name][:, :width] for name in pad.padded_among(arrays)}})
                    for rows, arrays in pieces
                ]
            if self._runtime.workers.closed:
                raise CancelledError
            rows = sum(len(part.rows) for part in parts)
            with self._meter.timing("deliver", rows):
                batch = deliver(pieces, plan.size, self._placement)
        return Made(batch, plan, rows, bad, sum(array.nbytes for piece in pieces for array in piece.arrays.values()))

    def pieces(self, planned: Planned, bad: list[RecordError]) -> list[Piece]:
        """This host's rows, read and transformed. Bad ones that the policy tolerates are added to `bad`."""
        plan, parts = planned
        if len(parts) == 1:
            return self._lane(plan, bad, parts[0])
        return [piece for lane in self._lanes.map(functools.partial(self._lane, plan, bad), parts) for piece in lane]

    def _other_hosts(self, planned: Planned) -> list[Piece]:
        plan, parts = planned
        rows = np.setdiff1d(np.arange(plan.stretches[0].size), [row for part in parts for row in part.rows])
        return self._lane(plan, [], Part(None, rows, [plan.stretches[0].at(rows, 0)])) if len(rows) else []

    def example(self, seed: int = 0) -> dict[str, np.ndarray]:
        """Each field with no rows: the shapes and dtypes, learnt from the first good row of the stream."""
        if self._example is None:
            # A runtime of its own, so that no live iterator is disturbed.
            with Runtime(1) as runtime, remembering_warnings(self._meter.warned):
                self._example = self._probe(Scope(runtime, seed))
        return self._example

    def _probe(self, scope: Scope) -> dict[str, np.ndarray]:
        batching, failures = self._program.batching, []
        cursors = list(batching.start(scope.runtime, scope.seed).cursors)
        for _ in range(PROBES):
            stretches = []
            for at, (name, node) in enumerate(batching.nodes.items()):
                stretch, cursors[at] = node.take(batching.scope(scope.runtime, scope.seed, name), cursors[at], 1)
                stretches.append(stretch)
            part = Part((*self._placement.gpus, None)[0], np.arange(1), [stretch.whole() for stretch in stretches])
            try:
                arrays = self._alone(BatchPlan(scope.seed, 1, (), ((0, 0),), Place(0, ())), part).arrays
                return {name: np.zeros((0, *array.shape[1:]), array.dtype) for name, array in arrays.items()}
            except RecordError as error:
                failures.append(error)
        raise failures[0]

    def _lane(self, plan: BatchPlan, bad: list[RecordError], part: Part) -> list[Piece]:
        shared = self._program.shared_readers
        with (
            loading(self._program.x64),
            remembering_warnings(self._meter.warned),
            reading_once(shared) if shared else contextlib.nullcontext(),
        ):
            return [piece for run in self._runs(plan, part) for piece in self._around_bad_rows(plan, run, bad)]

    def _runs(self, plan: BatchPlan, part: Part) -> list[Part]:
        """One DALI run holds consecutive positions."""
        if self._stage is None or (len(plan.marks) == 1 and part.rows[-1] - part.rows[0] < len(part.rows)):
            return [part]
        edges = [0, *(np.flatnonzero(np.diff(plan.positions(part.rows)) != 1) + 1).tolist(), len(part.rows)]
        return [part.cut(start, stop) for start, stop in itertools.pairwise(edges)]

    def _around_bad_rows(self, plan: BatchPlan, part: Part, bad: list[RecordError]) -> list[Piece]:
        policy, count, pieces = self._settings.on_error, len(part.rows), []

        def attempt(rows: slice) -> list[Piece]:
            own = part if rows == slice(0, count) else part.cut(rows.start, rows.stop)
            return [self._alone(plan, own)] if len(own.rows) == 1 else self._pieces(plan, own)

        errors = (BadRecord,) if policy == "raise" else (BadRecord, RecordError)
        for rows, result in isolate_bad_rows(attempt, count, errors):
            if isinstance(result, list):
                pieces += result
                continue
            assert isinstance(result, RecordError)
            bad.append(result)
            if policy == "replace":
                pieces.append(self._substitute(plan, part.cut(rows.start, rows.stop), result))
        return pieces

    def _substitute(self, plan: BatchPlan, part: Part, error: RecordError) -> Piece:
        for attempt in range(1, _SUBSTITUTES + 1):
            with contextlib.suppress(RecordError):
                return self._alone(
                    plan, part._replace(sources=[stretch.at(part.rows, attempt) for stretch in plan.stretches])
                )
        raise RecordError(error.origin, f"{error.reason}. {_SUBSTITUTES} substitutes were bad as well") from error

    def _alone(self, plan: BatchPlan, part: Part) -> Piece:
        try:
            return self._pieces(plan, part)[0]
        except BadRecord as error:
            origins = flat_origins([origin for rows in part.sources for origin in rows.origins()])
            named = blame(origins, str(error))
            raise (LoaderError(str(named)) if isinstance(error, SetupError) else named) from (error.__cause__ or error)

    def _pieces(self, plan: BatchPlan, part: Part) -> list[Piece]:
        if self._runtime.workers.closed:
            raise CancelledError
        if self._stage is None:
            runs = [
                (slice(None), {name: to_array(name, column) for name, column in part.sources[0].read(None).items()})
            ]
        else:
            wanted = [self._stage.wanted(source) for source in range(len(part.sources))]
            columns = [rows.read(names) if names else {} for rows, names in zip(part.sources, wanted, strict=True)]
            with self._meter.timing("transform", len(part.rows)):
                runs = self._stage.run(
                    part.gpu, columns, plan.seed, int(plan.positions(part.rows[:1])[0]), len(part.rows)
                )
                runs = [(rows, self._finished(self._stage, fields)) for rows, fields in runs]
        for rows, arrays in runs if self._settings.marks_rows else ():
            if "valid" in arrays:
                raise FieldError(VALID_TAKEN)
            arrays["valid"] = np.ones(len(part.rows[rows]), bool)
        return [Piece(part.rows[rows], arrays) for rows, arrays in runs]

    def _finished(self, stage: TransformStage, fields: dict[str, Any]) -> dict[str, Any]:
        if self._program.split:
            fields = self._program.split.finish(fields, self._runtime.workers)
        arrays = {
            name: value if isinstance(value, np.ndarray | jax.Array) else dense_output(name, value)
            for name, value in fields.items()
        }
        return arrays | {name: cast(arrays[name], dtype) for name, dtype in stage.casts.items()}

    def close(self, wait: float = 0) -> None:
        if self._stage:
            self._stage.close()
        self._runtime.close(wait)
        self._lanes.close(wait)
