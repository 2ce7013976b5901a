"""Turns host work into batches: this host's rows, by GPU, as sharded `jax.Array`s."""

from collections.abc import Mapping
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import RecordError
from jax_loader._base.jax_settings import jax_settings
from jax_loader._base.threads import Workers
from jax_loader._deliver.assembly import Piece, deliver, on_host
from jax_loader._deliver.normalising import normalised
from jax_loader._loader.consistency.agreement import Agreement
from jax_loader._loader.consistency.uniformity import Uniformity
from jax_loader._loader.executor import Part
from jax_loader._loader.filling import Filling
from jax_loader._loader.host_work import HostWork
from jax_loader._loader.preparation import Graphs
from jax_loader._loader.settings import LAST_BATCH_FIX, for_bucket
from jax_loader._plan.layout import Lane, Placement, check_divides
from jax_loader._state.cursor import Place
from jax_loader._transform.graph import Normalisation


class Delivered(NamedTuple):
    batch: dict[str, Any]
    after: Place
    short: bool  # The global batch has fewer rows than its batch size.
    rows: int  # Real rows on this host.
    bad: list[RecordError]
    size: int  # In bytes.


def share(placement: Placement, gpus: list[Any], size: int) -> tuple[Indices, list[Lane]]:
    """This host's rows of a batch, and the lanes that make them: one on the CPU, unless `gpus` run a transform."""
    held, lanes = placement.share(size)
    return held, lanes if gpus else [Lane(None, held)]


class Finishing(NamedTuple):
    """What is done to the batches of one bucket, once the host work has made their rows."""

    uniformity: Uniformity
    filling: Filling
    normalisations: Mapping[str, Normalisation]  # For the fields that the host leaves as uint8.


class Delivery:
    """`gpus` are those that run the transform."""

    def __init__(
        self, work: HostWork, placement: Placement, gpus: list[Any], agreement: Agreement, graphs: Graphs
    ) -> None:
        self.work, self._placement, self._gpus, self._meter = work, placement, gpus, work.runtime.meter
        self._agreement, self._graphs, self._finishings = agreement, graphs, dict[int | None, Finishing]()
        self._lanes = Workers(max(1, len(gpus)), "jax_loader lane")

    def finishing(self, bucket: int | None) -> Finishing:
        if bucket not in self._finishings:
            graph, uniformity = for_bucket(self._graphs, bucket), Uniformity(self.work, self._agreement, bucket)
            filling = Filling(self.work.settings.root, graph.padding if graph else {})
            self._finishings.setdefault(bucket, Finishing(uniformity, filling, graph.normalisations if graph else {}))
        return self._finishings[bucket]

    def plan(self, place: Place) -> Part:
        """This host's rows of the batch at `place`."""
        with self._meter.timing("plan", self.work.settings.batch_size):
            self._agreement.check_seed(place.seed)
            plan = self.work.plan(place)
            if plan.size != self.work.batching.size_of(plan.bucket):
                check_divides(self._placement.shardings, plan.size, "The last batch", LAST_BATCH_FIX)
            held, lanes = share(self._placement, self._gpus, plan.size)
            return self.work.locate(plan, held, lanes[0].gpu)

    def make(self, part: Part) -> Delivered:
        """One read serves every GPU. A transform then runs on each."""
        plan, rows = part.plan, len(part.rows)
        uniformity, filling, normalisations = self.finishing(plan.bucket)
        if not self._gpus or len(lanes := self._placement.share(plan.size)[1]) == 1:
            made = [self.work.make(part)]
        else:
            part = self.work.read(part)
            made = self._lanes.map(self.work.make, [part.share(own, gpu) for gpu, own in lanes])
        with jax_settings(self.work.x64, off_mesh=True):
            pieces = uniformity.checked(part, [piece for own in made for piece in own.pieces])
            if self.work.runtime.workers.closed:
                raise CancelledError
            with self._meter.timing("deliver", rows):
                batch = self._normalised(self._assembled(pieces, plan.size, filling), pieces, plan.size, normalisations)
        bad = made[0].bad
        for own in made[1:]:
            bad += own.bad
            own.bad.clear()
        size = sum(array.nbytes for piece in pieces for array in piece.arrays.values())
        return Delivered(batch, plan.after, plan.size < self.work.batching.size_of(plan.bucket), rows, bad, size)

    def _assembled(self, pieces: list[Piece], size: int, filling: Filling) -> dict[str, Any]:
        if not self.work.settings.host:
            return deliver(self._filled(pieces, size, filling), size, self._placement)
        split = [(rows, *self.work.settings.split_host(arrays)) for rows, arrays in pieces]
        moved = self._filled([Piece(rows, arrays) for rows, arrays, _ in split], size, filling)
        batch = deliver(moved, size, self._placement)
        held, names = self._placement.share(size)[0], dict.fromkeys(name for *_, kept in split for name in kept)
        return batch | {name: on_host(pieces, name, held) for name in names}

    def _normalised(
        self, batch: dict[str, Any], pieces: list[Piece], size: int, normalisations: Mapping[str, Normalisation]
    ) -> dict[str, Any]:
        if not normalisations:
            return batch
        rows = np.concatenate([rows for rows, _ in pieces])
        real = rows if len(rows) < len(self._placement.share(size)[0]) else None
        return batch | {name: normalised(batch[name], how, real) for name, how in normalisations.items()}

    def _filled(self, pieces: list[Piece], size: int, filling: Filling) -> list[Piece]:
        return filling.filled(pieces, self._placement.share(size)[0]) if self.work.settings.marks_rows else pieces

    def close(self, wait: float = 0) -> None:
        self.work.close(wait)
        self._lanes.close(wait)
