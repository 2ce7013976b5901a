"""Host work: a pure function from a place and some rows of its batch to NumPy arrays.

It knows nothing of shardings or prefetch. It plans and locates here, and its executor reads and transforms, on threads
or in workers. Only a transform that runs on a GPU gives JAX arrays.
"""

import contextlib
import itertools
from typing import Any

import numpy as np

from jax_loader._base.columns import Columns, Indices
from jax_loader._base.errors import BadRecord, FieldError, RecordError
from jax_loader._base.jax_settings import jax_settings
from jax_loader._deliver.assembly import Piece
from jax_loader._loader.bad_records import Made, alone, tolerating
from jax_loader._loader.buckets import padded_widths
from jax_loader._loader.executor import Executor, Part
from jax_loader._loader.settings import Settings
from jax_loader._nodes.leaves.leaf import reading_once, used_twice
from jax_loader._plan.batches import Batching, BatchPlan
from jax_loader._plan.buckets.node import Examples
from jax_loader._plan.probe import first_good_row
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Runtime
from jax_loader._state.cursor import Place


class HostWork:
    """Makes rows of a batch in three steps: `plan`, `locate` and `make`.

    Args:
        settings: The loader's.
        x64: JAX's 64-bit mode, which decides the dtypes.
        batching: The root and the transform's co-sources.
        executor: Reads and transforms. The host work closes it.
        first_gpu: Where the transform runs to learn its shapes, or `None` for the CPU.
    """

    def __init__(self, settings: Settings, x64: bool, batching: Batching, executor: Executor, first_gpu: Any) -> None:
        self.settings, self.x64, self.executor, self.runtime = settings, x64, executor, executor.runtime
        self.batching, self._first_gpu = batching, first_gpu
        self._shared_readers = used_twice(batching.nodes.values())
        self._examples: dict[int | None, Columns] = {}
        self._widths = padded_widths(settings.root)

    def plan(self, place: Place) -> BatchPlan:
        """The quick, sequential part of a batch, after which the next place is known."""
        with jax_settings(self.x64):
            return self.batching.plan(self.runtime, place)

    def locate(self, plan: BatchPlan, rows: Indices, gpu: Any = None) -> Part:
        real = plan.spans[0].size
        own = rows if real == plan.size else rows[rows < real]
        return Part(plan, own, [span.at(own, 0) for span in plan.spans if len(own)], gpu)

    def read(self, part: Part) -> Part:
        """The part with the transform's inputs in memory. If a record is bad it comes back as it was, for `make`."""
        with (
            jax_settings(self.x64, off_mesh=True),
            reading_once(self._shared_readers),
            contextlib.suppress(BadRecord, RecordError),
        ):
            part = part._replace(sources=list(map(Rows.holding, part.sources, self.executor.inputs(part))))
        return part

    def make(self, part: Part) -> Made:
        with jax_settings(self.x64, off_mesh=True):
            made = self._tolerating(part)
            if not (buckets := self.settings.root.buckets):
                return made
            plan, others = part.plan, np.setdiff1d(np.arange(part.plan.size), part.rows)
            pieces = made.pieces or [Piece(np.arange(0), self.example(plan.seed, plan.bucket))]
            if (width := self._widths.get(plan.bucket)) and buckets.width(
                None, lambda: [it for _, it in pieces]
            ) > width:
                raise FieldError(
                    f"A row of the bucket {width} is longer than that bucket's padded length. Bucket by the longest of "
                    "the fields that you pad"
                )
            # A substitute has a length of its own, which no index can tell.
            width = width or buckets.width(
                None if self.settings.on_error == "replace" else plan.spans[0].whole(),
                lambda: [piece.arrays for piece in pieces + self._tolerating(self.locate(plan, others)).pieces],
            )
            return Made([Piece(rows, buckets.cut(arrays, width)) for rows, arrays in pieces], made.bad)

    def example(self, seed: int, bucket: int | None) -> Columns:
        """Each field with no rows: the shapes and dtypes, learnt from the first good row of the stream or bucket."""
        if bucket not in self._examples:
            # A runtime of its own, so that no live iterator is disturbed.
            with Runtime(1) as runtime:
                scopes = [self.batching.scope(runtime, seed, name) for name in self.batching.nodes]
                plan = BatchPlan(seed, 1, (), ((0, 0),), Place(0, ()), bucket)
                nodes = dict(zip(scopes, self.batching.nodes.values(), strict=True))
                if bucket is not None:
                    nodes[scopes[0]] = Examples(self.batching.root, bucket)
                _, arrays = first_good_row(
                    nodes, lambda own: alone(self.executor, Part(plan, np.arange(1), own, self._first_gpu))
                )
            self._examples[bucket] = {name: np.zeros((0, *it.shape[1:]), it.dtype) for name, it in arrays.items()}
        return self._examples[bucket]

    def _tolerating(self, part: Part) -> Made:
        with reading_once(self._shared_readers) if self._shared_readers else contextlib.nullcontext():
            return tolerating(self.executor, self._runs(part), self.settings.on_error)

    def _runs(self, part: Part) -> list[Part]:
        """One DALI run holds consecutive positions."""
        if not (count := len(part.rows)):
            return []
        if self.settings.transform is None or (len(part.plan.marks) == 1 and part.rows[-1] - part.rows[0] < count):
            return [part]
        edges = [0, *(np.flatnonzero(np.diff(part.plan.positions(part.rows)) != 1) + 1).tolist(), count]
        return [part.cut(slice(start, stop)) for start, stop in itertools.pairwise(edges)]

    def close(self, wait: float = 0) -> None:
        self.executor.close(wait)
