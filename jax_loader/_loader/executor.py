"""Executors turn located rows into arrays. This one uses threads, and `workers/executor.py` other processes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple, Protocol

import numpy as np

from jax_loader._base.columns import Columns, Indices, Wanted
from jax_loader._base.conversion import to_batch, to_host
from jax_loader._base.errors import FieldError
from jax_loader._deliver.assembly import Piece
from jax_loader._loader.preparation import Graphs
from jax_loader._loader.settings import ORIGIN_TAKEN, VALID_TAKEN, Settings, for_bucket
from jax_loader._plan.batches import BatchPlan
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Runtime
from jax_loader._transform.compiling import executor_for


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


class Executor(Protocol):
    runtime: Runtime

    def pieces(self, part: Part) -> list[Piece]:
        """Reads and transforms rows. A transform's rows must lie at consecutive positions."""

    def inputs(self, part: Part) -> list[Columns]:
        """Only reads what the transform needs from each source."""

    def close(self, wait: float = 0) -> None: ...


class ThreadExecutor:
    """`capacities` has the rows of a batch that each GPU makes, or under `None` the CPU."""

    def __init__(self, settings: Settings, graphs: Graphs, capacities: Mapping[Any, int], runtime: Runtime) -> None:
        self._settings, self.runtime = settings, runtime
        runtime.tried = set() if settings.deterministic else None
        host = settings.host_fields
        self._transforms = {key: executor_for(graph, capacities, runtime, host) for key, graph in graphs.items()}

    def wanted(self, source: int) -> Wanted:
        """The fields that it reads from the root, which is 0, or from a co-source, for any bucket."""
        names = (name for transform in self._transforms.values() for name in transform.wanted(source) or ())
        return tuple(dict.fromkeys(names)) if self._transforms else None

    def pieces(self, part: Part) -> list[Piece]:
        if self.runtime.workers.closed:
            raise CancelledError
        if (transform := for_bucket(self._transforms, part.plan.bucket)) is None:
            found = part.sources[0].read(None)
            host = [name for name in self._settings.host if name in found or name in self._settings.host_fields]
            pieces = [Piece(part.rows, to_batch(found, host))]
        else:
            columns = self.inputs(part)
            with self.runtime.meter.timing("transform", len(part.rows)):
                position = int(part.plan.positions(part.rows[:1])[0])
                runs = transform.run(part.gpu, columns, part.plan.seed, position, len(part.rows))
            pieces = [Piece(part.rows[rows], arrays) for rows, arrays in runs]
        for rows, arrays in pieces if "origin" in self._settings.host else ():
            if "origin" in arrays:
                raise FieldError(ORIGIN_TAKEN)
            arrays["origin"] = to_host(part.sources[0].pick(part.rows.searchsorted(rows)).origins())
        for rows, arrays in pieces if self._settings.marks_rows else ():
            if "valid" in arrays:
                raise FieldError(VALID_TAKEN)
            arrays["valid"] = np.ones(len(rows), bool)
        return pieces

    def inputs(self, part: Part) -> list[Columns]:
        wanted = map((for_bucket(self._transforms, part.plan.bucket) or self).wanted, range(len(part.sources)))
        return [rows.read(names) if names else {} for rows, names in zip(part.sources, wanted, strict=True)]

    def close(self, wait: float = 0) -> None:
        for transform in self._transforms.values():
            transform.close()
        self.runtime.close(wait)
