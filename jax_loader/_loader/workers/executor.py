"""The executor whose reads and transforms run in workers.

The training process still plans, locates and works around bad records, so every policy gives what it gives on threads.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from jax_loader._base.columns import Columns, Wanted, interleave
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._base.meter import IN_WORKERS, Meter
from jax_loader._base.pool.backend import Backend, WorkerLost
from jax_loader._base.pool.local import Processes
from jax_loader._base.pool.messages import dumps
from jax_loader._base.pool.pool import TRIES, Pool
from jax_loader._base.pool.roster import Task
from jax_loader._base.processes import usable_cores
from jax_loader._deliver.assembly import Piece
from jax_loader._loader.executor import Part, ThreadExecutor
from jax_loader._loader.preparation import Graphs
from jax_loader._loader.settings import Settings
from jax_loader._loader.workers import replica
from jax_loader._loader.workers.division import Local
from jax_loader._loader.workers.shipping import shipped
from jax_loader._plan.batches import Batching
from jax_loader._plan.probe import fields_of
from jax_loader._plan.rows import BufferedRows, Rows, flat_origins
from jax_loader._plan.scope import Runtime
from jax_loader._plan.stage import Staged
from jax_loader._plan.user_code import origin_of, record_error
from jax_loader._state.cursor import Place

T = TypeVar("T")
_FAN_OUT = 16  # The rows of a lost worker are tried again in this many tasks, to find a row that is to blame.


class WorkerExecutor:
    """`batching` is from `divided`. `graphs` and `capacities` are as for `ThreadExecutor`."""

    def __init__(
        self,
        settings: Settings,
        graphs: Graphs,
        capacities: Mapping[Any, int],
        meter: Meter,
        batching: Batching,
        x64: bool,
    ) -> None:
        backend = settings.workers if isinstance(settings.workers, Backend) else Processes(settings.workers)
        self.runtime = Runtime(settings.threads or usable_cores(), meter, self._read)
        self._here = ThreadExecutor(settings, graphs, capacities, self.runtime)
        # A GPU's pipeline stays with its device, and rows that are here already have nothing to gain.
        self._finishes_here = None not in capacities if graphs else isinstance(batching.root, Local)
        # More tasks are in flight than there are workers, so that none idles while a batch waits for its slowest.
        self._tasks_a_batch = min(backend.count, math.ceil(1.5 * backend.count / (settings.prefetch + 1)))
        self._tickets = itertools.count()
        roots = list(batching.nodes.values())
        self._numbers = {id(node): number for number, node in enumerate(replica.nodes_of(roots))}
        self._wanted = {id(root): self._here.wanted(at) for at, root in enumerate(roots)}
        threads = settings.threads or backend.threads()
        theirs = dataclasses.replace(settings, threads=threads, workers=0, sharding=None, jax_transform=None)
        fields = fields_of(settings.root) if graphs else {}
        setup = replica.Setup(
            roots, x64, threads, None if self._finishes_here else theirs, settings.deterministic, fields
        )
        launch = backend.launcher(shipped(functools.partial(replica.Replica, setup)))
        self._pool = Pool(launch, backend.count, meter, watch_stalls=True)

    def inputs(self, part: Part) -> list[Columns]:
        return self._here.inputs(part)

    def pieces(self, part: Part) -> list[Piece]:
        if self._finishes_here:
            return self._here.pieces(part)
        bare = part._replace(plan=part.plan._replace(spans=(), after=Place(0, ())), gpu=None)

        def made(ways: int) -> list[Piece]:
            results = self._spread(part.sources[0], ways, lambda rows: functools.partial(_make, bare.cut(rows)))
            return [piece for _, pieces in results for piece in pieces]

        first, *others = pieces = made(max(self._tasks_a_batch, self._pool.idle()))
        # What becomes of a field that only some rows have is decided with all of them at hand, as on threads.
        return pieces if all(piece.arrays.keys() == first.arrays.keys() for piece in others) else made(1)

    def _read(self, rows: Rows, wanted: Wanted) -> Columns:
        results = self._spread(rows, self._pool.count, lambda own: functools.partial(_read, rows.pick(own), wanted))
        return interleave(results, len(rows))

    def _spread(self, rows: Rows, ways: int, job: Callable[[slice], Callable[..., T]]) -> list[tuple[slice, T]]:
        """Runs `job(run)` in a worker for each of some runs of the rows. Raises the first run's failure."""
        ticket, results = next(self._tickets), []
        pending: list[tuple[slice, Task, int]] = []  # Last rows first, each with the workers that it alone has killed.

        def submit(run: slice, ways: int, kills: int, suspect: bool) -> None:
            edges = sorted({run.start + (run.stop - run.start) * at // ways for at in range(ways + 1)})
            at = len(pending)
            for own in itertools.starmap(slice, itertools.pairwise(edges)):
                task = Task(dumps(job(own), self._reduced), (ticket, own.start), suspect)
                pending.insert(at, (own, task, kills))
                self._pool.submit(task)

        try:
            with self.runtime.meter.timing(IN_WORKERS, 0):
                submit(slice(0, len(rows)), ways, 0, False)
                while pending:
                    run, task, kills = pending.pop()
                    try:
                        results.append((run, self._value(task, rows, run)))
                    except WorkerLost as loss:
                        if (kills := kills + (run.stop - run.start == 1)) == TRIES:
                            raise _lethal(rows, run.start, loss) from None
                        submit(run, _FAN_OUT, kills, True)
                    finally:
                        task.wanted = False
        finally:
            for _, task, _ in pending:
                task.wanted = False
        return results

    def _value(self, task: Task, rows: Rows, run: slice) -> Any:
        try:
            return self._pool.result(task, functools.partial(_described, rows, run))
        except BadRecord as error:
            if error.row is not None:
                error.row += run.start
            raise

    def _reduced(self, value: Any) -> Any:
        """Rows refer to the graph and the runtime, of which a worker has its own."""
        if (number := self._numbers.get(id(value))) is not None:
            return replica.node_at, (number,)
        if type(value) is Runtime:
            return replica.own_runtime, ()
        if type(value) is Staged and type(value.stage) is Local:
            wanted = self._wanted.get(id(value.stage))
            columns = {} if wanted == () else value.read(wanted)
            return BufferedRows, (columns, np.arange(len(value)), value.origins().__getitem__)
        return None

    def close(self, wait: float = 0) -> None:
        self._pool.close(wait)
        self._here.close(wait)
        self.runtime.read_rows = None  # The cycle would keep the shipped source in memory.


def _make(part: Part, own: replica.Replica) -> list[Piece]:
    return own.executor.pieces(part)


def _read(rows: Rows, wanted: Wanted, own: replica.Replica) -> Columns:
    return rows.read(wanted)


def _described(rows: Rows, run: slice) -> str:
    first = flat_origins(rows.pick(slice(run.start, run.start + 1)).origins())[0]
    return f"{run.stop - run.start:,} rows, the first from {first}"


def _lethal(rows: Rows, row: int, loss: WorkerLost) -> LoaderError:
    """Not a `RecordError`, which `on_error` would hide: the fault may be the machine's, and batches must not vary."""
    reason = (
        f"it killed {TRIES} workers in a row. Of the last, {loss}. Code that reads or maps it may crash, or use too "
        "much memory. Fix the record, or leave it out"
    )
    return LoaderError(str(record_error(origin_of(rows, row), reason)))
