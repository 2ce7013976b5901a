"""Host work: a pure function from a place and some rows of its batch to NumPy arrays.

It reads, transforms, and works around bad records. It knows nothing of shardings or prefetch, and it pickles, so it
can run in another process. Only a transform that runs on a GPU gives JAX arrays, and must stay with its device.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.byte_ranges import welcoming
from jax_loader._base.columns import Columns, Indices, Kind
from jax_loader._base.conversion import to_batch, to_host
from jax_loader._base.errors import BadRecord, FieldError, LoaderError, RecordError, SetupError, isolate_bad_rows
from jax_loader._base.jax_settings import jax_settings
from jax_loader._base.meter import Meter
from jax_loader._base.nesting import are_related, under_any
from jax_loader._base.processes import usable_cores
from jax_loader._base.reporting import remembering_warnings
from jax_loader._deliver.assembly import Piece
from jax_loader._loader import pickling
from jax_loader._loader.settings import ORIGIN_TAKEN, Settings
from jax_loader._nodes.leaves.leaf import reading_once, used_twice
from jax_loader._plan.batches import Batching, BatchPlan
from jax_loader._plan.graph import walk
from jax_loader._plan.probe import fields_of, first_good_row
from jax_loader._plan.rows import Rows, flat_origins
from jax_loader._plan.scope import Runtime
from jax_loader._plan.user_code import record_error
from jax_loader._state.cursor import Place
from jax_loader._transform.stage import TransformStage
from jax_loader._transform.tracing import Graph, trace

_SUBSTITUTES = 32
_VALID_TAKEN = "The loader marks real rows in the field 'valid', which the records already have. Rename theirs"


class Part(NamedTuple):
    """Some real rows of a batch, located but not yet read."""

    plan: BatchPlan
    rows: Indices
    sources: Sequence[Rows]  # The root's rows, then each co-source's.
    gpu: Any = None

    def share(self, rows: Indices, gpu: Any) -> Part:
        """Some rows of those that were located, for one GPU. It lacks only the padding at the end of the batch."""
        own = self.rows.searchsorted(rows[rows <= self.rows[-1]] if len(self.rows) else rows[:0])
        return Part(self.plan, self.rows[own], [source.pick(own) for source in self.sources if len(own)], gpu)

    def cut(self, rows: slice) -> Part:
        return Part(self.plan, self.rows[rows], [source.pick(rows) for source in self.sources], self.gpu)


class Made(NamedTuple):
    pieces: list[Piece]
    bad: list[RecordError]  # The rows that were masked or replaced.


def traced_transform(settings: Settings, *, on_gpu: bool, fields: Mapping[str, Kind] | None = None) -> Graph | None:
    if settings.transform is None:
        return None
    root, options = settings.root, {"hardware_decoding": settings.hardware_decoding, "nested": settings.nested}
    graph = trace(settings.transform, fields := fields or fields_of(root), on_gpu=on_gpu, source=root, **options)
    given = [name for name in settings.host_fields if any(are_related(name, field) for field in fields)]
    if unknown := [name for name in settings.host_fields if name not in given and not under_any(graph.names, [name])]:
        raise FieldError(
            f"host: there is no field {unknown[0]!r}. The fields are {list(dict.fromkeys([*fields, *graph.names]))}"
        )
    return graph.passing(given)


def batching_of(settings: Settings, graph: Graph | None) -> Batching:
    if settings.marks_rows and "valid" in (graph.names if graph else settings.root.fields() or ()):
        raise FieldError(_VALID_TAKEN)
    return Batching(settings.root, graph.co_sources if graph else (), settings.batch_size, settings.last_batch)


class HostWork:
    """`work(place, rows)`, or the same in three steps: `plan`, `locate` and `make`.

    Args:
        settings: The loader's.
        x64: JAX's 64-bit mode, which decides the dtypes.
        graph: The transform, if it has been traced already.
        capacities: The rows of a batch that each GPU makes, or under `None` the CPU.
        meter: Where to count the time.
    """

    def __init__(
        self,
        settings: Settings,
        x64: bool,
        graph: Graph | None = None,
        capacities: Mapping[Any, int] | None = None,
        meter: Meter | None = None,
    ) -> None:
        self.settings, self.x64 = settings, x64
        self.runtime = Runtime(settings.threads or usable_cores(), meter)
        graph, capacities = graph or traced_transform(settings, on_gpu=False), capacities or {None: settings.batch_size}
        self._batching, self._first_gpu = batching_of(settings, graph), next(iter(capacities))
        self._stage = TransformStage(graph, capacities, self.runtime.workers, settings.host_fields) if graph else None
        self._shared_readers = used_twice(self._batching.nodes.values())
        self._direct = all(step.traits.passes_columns for node in self._batching.nodes.values() for step in walk(node))
        self._example: Columns | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced(HostWork, self.settings, self.x64)

    def __call__(self, place: Place, rows: Indices) -> Made:
        """`rows` are rising numbers within the global batch at `place`. Those that are padding are left out."""
        return self.make(self.locate(self.plan(place), rows))

    def plan(self, place: Place) -> BatchPlan:
        """The quick, sequential part of a batch, after which the next place is known."""
        with jax_settings(self.x64), remembering_warnings(self.runtime.meter.warned):
            return self._batching.plan(self.runtime, place)

    def locate(self, plan: BatchPlan, rows: Indices, gpu: Any = None) -> Part:
        real = plan.spans[0].size
        own = rows if real == plan.size else rows[rows < real]
        return Part(plan, own, [span.at(own, 0) for span in plan.spans if len(own)], gpu)

    def read(self, part: Part) -> Part:
        """The part with the transform's inputs in memory. If a record is bad it comes back as it was, for `make`."""
        with (
            jax_settings(self.x64, off_mesh=True),
            remembering_warnings(self.runtime.meter.warned),
            reading_once(self._shared_readers),
            contextlib.suppress(BadRecord, RecordError),
        ):
            part = part._replace(sources=list(map(Rows.holding, part.sources, self._inputs(part))))
        return part

    def make(self, part: Part) -> Made:
        with jax_settings(self.x64, off_mesh=True), remembering_warnings(self.runtime.meter.warned):
            made = self._tolerating(part)
            if not (buckets := self.settings.root.buckets):
                return made
            plan, others = part.plan, np.setdiff1d(np.arange(part.plan.size), part.rows)
            pieces = made.pieces or [Piece(np.arange(0), self.example(plan.seed))]
            # A substitute has a length of its own, which no index can tell.
            width = buckets.width(
                None if self.settings.on_error == "replace" else plan.spans[0].whole(),
                lambda: [piece.arrays for piece in pieces + self._tolerating(self.locate(plan, others)).pieces],
            )
            return Made([Piece(rows, buckets.cut(arrays, width)) for rows, arrays in pieces], made.bad)

    def example(self, seed: int = 0) -> Columns:
        """Each field with no rows: the shapes and dtypes, learnt from the first good row of the stream."""
        if self._example is None:
            # A runtime of its own, so that no live iterator is disturbed.
            with Runtime(1) as runtime, remembering_warnings(self.runtime.meter.warned):
                scopes = [self._batching.scope(runtime, seed, name) for name in self._batching.nodes]
                plan = BatchPlan(seed, 1, (), ((0, 0),), Place(0, ()))
                nodes = dict(zip(scopes, self._batching.nodes.values(), strict=True))
                _, arrays = first_good_row(
                    nodes, lambda own: self._alone(Part(plan, np.arange(1), own, self._first_gpu))
                )
            self._example = {name: np.zeros((0, *array.shape[1:]), array.dtype) for name, array in arrays.items()}
        return self._example

    def _tolerating(self, part: Part) -> Made:
        policy, made = self.settings.on_error, Made([], [])
        errors = (BadRecord,) if policy == "raise" else (BadRecord, RecordError)
        with reading_once(self._shared_readers) if self._shared_readers else contextlib.nullcontext():
            for run in self._runs(part):
                for rows, result in isolate_bad_rows(functools.partial(self._attempt, run), len(run.rows), errors):
                    if isinstance(result, list):
                        made.pieces.extend(result)
                    elif isinstance(result, RecordError):
                        made.bad.append(result)
                        made.pieces.extend([self._substitute(run.cut(rows), result)] if policy == "replace" else [])
        return made

    def _runs(self, part: Part) -> list[Part]:
        """One DALI run holds consecutive positions."""
        if not (count := len(part.rows)):
            return []
        if self._stage is None or (len(part.plan.marks) == 1 and part.rows[-1] - part.rows[0] < count):
            return [part]
        edges = [0, *(np.flatnonzero(np.diff(part.plan.positions(part.rows)) != 1) + 1).tolist(), count]
        return [part.cut(slice(start, stop)) for start, stop in itertools.pairwise(edges)]

    def _attempt(self, part: Part, rows: slice) -> list[Piece]:
        own = part if rows == slice(0, len(part.rows)) else part.cut(rows)
        return [self._alone(own)] if len(own.rows) == 1 else self._pieces(own)

    def _substitute(self, part: Part, error: RecordError) -> Piece:
        for attempt in range(1, _SUBSTITUTES + 1):
            with contextlib.suppress(RecordError):
                return self._alone(part._replace(sources=[own.at(part.rows, attempt) for own in part.plan.spans]))
        raise RecordError(error.origin, f"{error.reason}. {_SUBSTITUTES} substitutes were bad as well") from error

    def _alone(self, part: Part) -> Piece:
        try:
            return self._pieces(part)[0]
        except BadRecord as error:
            origins = flat_origins([origin for rows in part.sources for origin in rows.origins()])
            named = record_error(origins, str(error))
            raise (LoaderError(str(named)) if isinstance(error, SetupError) else named) from (error.__cause__ or error)

    def _pieces(self, part: Part) -> list[Piece]:
        if self.runtime.workers.closed:
            raise CancelledError
        if self._stage is None:
            found = part.sources[0].read(None)
            host = [name for name in self.settings.host if name in found or name in self.settings.host_fields]
            pieces = [Piece(part.rows, to_batch(found, host))]
        else:
            columns = self._inputs(part)
            with self.runtime.meter.timing("transform", len(part.rows)):
                position = int(part.plan.positions(part.rows[:1])[0])
                runs = self._stage.run(part.gpu, columns, part.plan.seed, position, len(part.rows))
            pieces = [Piece(part.rows[rows], arrays) for rows, arrays in runs]
        for rows, arrays in pieces if "origin" in self.settings.host else ():
            if "origin" in arrays:
                raise FieldError(ORIGIN_TAKEN)
            arrays["origin"] = to_host(part.sources[0].pick(part.rows.searchsorted(rows)).origins())
        for rows, arrays in pieces if self.settings.marks_rows else ():
            if "valid" in arrays:
                raise FieldError(_VALID_TAKEN)
            arrays["valid"] = np.ones(len(rows), bool)
        return pieces

    def _inputs(self, part: Part) -> list[Columns]:
        assert self._stage
        wanted = map(self._stage.wanted, range(len(part.sources)))
        with welcoming(self._direct):
            return [rows.read(names) if names else {} for rows, names in zip(part.sources, wanted, strict=True)]

    def close(self, wait: float = 0) -> None:
        if self._stage:
            self._stage.close()
        self.runtime.close(wait)
