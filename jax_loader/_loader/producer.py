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

from jax_loader._base.columns import Columns, Indices
from jax_loader._base.errors import BadRecord, FieldError, RecordError
from jax_loader._base.jax_settings import loading
from jax_loader._base.workers import Workers
from jax_loader._deliver.assembly import Piece, deliver
from jax_loader._deliver.dlpack import cast, dense_output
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
            capacity = len(self._placement.share(self._settings.batch_size)[0])
            self._stage = TransformStage(program.graph, capacity, runtime.workers.count, self._placement.gpus)
        self._lanes = Workers(max(1, len(self._placement.gpus)), "jax_loader lane")
        self._example: dict[str, np.ndarray] | None = None

    def plan(self, place: Place) -> Planned:
        """The quick, sequential part of a batch, after which the next place is known."""
        with loading(self._program.x64), self._meter.timing("plan", self._settings.batch_size):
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
                width = pad.bucket(plan.stretches[0].whole())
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

    def example(self, seed: int = 0) -> dict[str, np.ndarray]:
        """Each field with no rows: the shapes and dtypes, learnt from the first good row of the stream."""
        if self._example is None:
            with Runtime(1) as runtime:  # Its own, so that no live iterator is disturbed.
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
        with loading(self._program.x64), reading_once(shared) if shared else contextlib.nullcontext():
            if self._stage is None or (len(plan.marks) == 1 and part.rows[-1] - part.rows[0] < len(part.rows)):
                return self._around_bad_rows(plan, part, bad)
            # One DALI run holds consecutive positions.
            edges = [0, *(np.flatnonzero(np.diff(plan.positions(part.rows)) != 1) + 1).tolist(), len(part.rows)]
            runs = [part.cut(start, stop) for start, stop in itertools.pairwise(edges)] if edges[2:] else [part]
            return [piece for run in runs for piece in self._around_bad_rows(plan, run, bad)]

    def _around_bad_rows(self, plan: BatchPlan, part: Part, bad: list[RecordError]) -> list[Piece]:
        """A row's content does not depend on its neighbours, so halving finds the bad ones and changes no other."""
        policy, count = self._settings.on_error, len(part.rows)
        try:
            return [self._alone(plan, part) if count == 1 else self._piece(plan, part)]
        except BadRecord:
            pass
        except RecordError as error:
            if policy == "raise":
                raise
            if count == 1:
                bad.append(error)
                return [self._substitute(plan, part, error)] if policy == "replace" else []
        halves = part.cut(0, count // 2), part.cut(count // 2, count)
        return [piece for half in halves for piece in self._around_bad_rows(plan, half, bad)]

    def _substitute(self, plan: BatchPlan, part: Part, error: RecordError) -> Piece:
        for attempt in range(1, _SUBSTITUTES + 1):
            with contextlib.suppress(RecordError):
                return self._alone(
                    plan, part._replace(sources=[stretch.at(part.rows, attempt) for stretch in plan.stretches])
                )
        raise RecordError(error.origin, f"{error.reason}. {_SUBSTITUTES} substitutes were bad as well") from error

    def _alone(self, plan: BatchPlan, part: Part) -> Piece:
        try:
            return self._piece(plan, part)
        except BadRecord as error:
            origins = flat_origins([origin for rows in part.sources for origin in rows.origins()])
            raise blame(origins, str(error)) from (error.__cause__ or error)

    def _piece(self, plan: BatchPlan, part: Part) -> Piece:
        if self._runtime.workers.closed:
            raise CancelledError
        if self._stage is None:
            arrays = {name: to_array(name, column) for name, column in part.sources[0].read(None).items()}
        else:
            wanted = [self._stage.wanted(source) for source in range(len(part.sources))]
            columns = [rows.read(names) if names else {} for rows, names in zip(part.sources, wanted, strict=True)]
            with self._meter.timing("transform", len(part.rows)):
                arrays = self._transformed(self._stage, plan, part, columns)
        if self._settings.marks_rows:
            if "valid" in arrays:
                raise FieldError(VALID_TAKEN)
            arrays["valid"] = np.ones(len(part.rows), bool)
        return Piece(part.rows, arrays)

    def _transformed(
        self, stage: TransformStage, plan: BatchPlan, part: Part, columns: list[Columns]
    ) -> dict[str, Any]:
        fields = stage.run(part.gpu, columns, plan.seed, int(plan.positions(part.rows[:1])[0]), len(part.rows))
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
