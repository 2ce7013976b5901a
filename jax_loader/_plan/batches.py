"""Cuts the stream into batches under a `last_batch` policy, and moves a place by batches and epochs."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Indices
from jax_loader._base.reporting import progress_bar
from jax_loader._plan.node import BeforeTheStart, Node, epoch_length
from jax_loader._plan.probe import length_of
from jax_loader._plan.rows import RowRange, Rows, chain
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._state.cursor import Cursor, Place

POLICIES = ("fill", "pad", "drop", "partial")
# Where an epoch's length is unknown, epochs start this far apart, modulo 2**64.
EPOCH_STRIDE = 0x9E3779B97F4A7C15


class NothingLeft(ValueError):
    def __str__(self) -> str:
        rows, size, whole = self.args
        fix = 'Use a smaller batch, "pad" or "fill"'
        return f'last_batch="drop" leaves no batch of {size} from {whole} of {rows}. {fix}'


def co_source_name(ordinal: int) -> str:
    return f"co-source {ordinal}"


class BatchPlan(NamedTuple):
    seed: int
    size: int  # Rows in the batch, padding included.
    spans: tuple[RowRange, ...]  # The root's real rows, then each co-source's.
    marks: tuple[tuple[int, int], ...]  # (row, its position) at the start of each run of consecutive positions.
    after: Place
    bucket: int | None = None  # Its key.

    def positions(self, rows: Indices) -> NDArray[np.uint64]:
        """One number for each row's (epoch, offset), which keys its augmentation."""
        if len(self.marks) == 1:
            return np.uint64(self.marks[0][1]) + rows.astype(np.uint64)
        mark = np.searchsorted([row for row, _ in self.marks], rows, side="right") - 1
        bases = np.array([(position - row) % 2**64 for row, position in self.marks], np.uint64)
        return bases[mark] + rows.astype(np.uint64)


class Batching:
    """A co-source moves one row for each row of the root, dropped ones too, so that the two stay paired."""

    def __init__(self, root: Node, co_sources: Sequence[Node], size: int, policy: str) -> None:
        self.root, self.size, self.policy, self.length = root, size, policy, root.length()
        self.nodes = {"": root, **{co_source_name(at): node for at, node in enumerate(co_sources)}}
        self.pace = size  # What a state remembers of the batch size.
        self._trusts_index = True
        self._co_sources = list(self.nodes.items())[1:]
        if any(node.length() == 0 for node in co_sources):
            raise ValueError("A source that the transform calls is empty")
        if self.length == 0:
            raise ValueError("This source is empty, so it has no batches")
        if root.endless and policy != "fill":
            raise ValueError(
                f'An endless source has no last batch to {policy!r}. Use "fill", or give it epochs with .take(n)'
            )
        if policy == "drop":
            self._check_drop()

    def _check_drop(self) -> None:
        if self.length is not None and self.length < self.size:
            raise NothingLeft(self.length, self.size, "an epoch")

    def remade(self, nodes: Sequence[Node], policy: str) -> Batching:
        """With another root and co-sources, or another policy."""
        return Batching(nodes[0], nodes[1:], self.size, policy)

    def after_a_change(self) -> Batching:
        """For a run whose graph has changed in mid-epoch, so that a stream's rows are not those of its index."""
        changed = copy.copy(self)
        changed._trusts_index = False
        return changed

    def size_of(self, bucket: int | None) -> int:
        return self.size

    def steps_per_epoch(self) -> int | None:
        return (length := length_of(self.root)) and self.steps_in(length)

    def last_sizes(self, cursor: Cursor | None, until: int) -> list[int]:
        """The rows that fill no whole batch before epoch `until`, from `cursor` or from the start."""
        epoch, offset = cursor[:2] if cursor else (0, 0)
        return [((until - epoch) * self.length - offset) % self.size] if self.length else []

    def has_begun(self, cursor: Cursor) -> bool:
        """Whether a whole batch of its epoch has been taken."""
        return cursor.offset >= self.size

    def can_retrace(self, landing: Cursor, steps: int) -> bool:
        """Whether `move` finds the way back to `landing`, where only `steps` batches before it had this size."""
        return True

    def steps_in(self, rows: int) -> int:
        return rows // self.size if self.policy == "drop" else -(-rows // self.size)

    def scope(self, runtime: Runtime, seed: int, name: str) -> Scope:
        return Scope(runtime, seed, name and name + "/")

    def start(self, runtime: Runtime, seed: int) -> Place:
        return Place(seed, tuple(node.start(self.scope(runtime, seed, name)) for name, node in self.nodes.items()))

    def plan(self, runtime: Runtime, place: Place) -> BatchPlan:
        scope = Scope(runtime, place.seed)
        chosen, until, place = place.chosen, place.until, self.settled(runtime, place)
        cursor = place.cursors[0]
        marks = [(0, self._position(cursor))]
        if chosen:
            span, cursor = self._chosen(scope, cursor, np.frombuffer(chosen, np.int64))
        elif self.policy != "fill":
            span, cursor = self._take(scope, cursor)
        elif self.length is not None:
            left = (until - cursor.epoch) * self.length - cursor.offset if until else self.size
            span, cursor = self.root.cycle(scope, cursor, min(left, self.size))
        else:
            spans, rows = [], 0
            while rows < self.size and not 0 < until <= cursor.epoch:
                marks.append((rows, self._position(cursor)))
                span, cursor = self.root.take(scope, cursor, self.size - rows)
                spans.append(span)
                rows += span.size
            span = chain(spans)
        return self._planned(scope, place, until, span, cursor, marks)

    def _planned(
        self,
        scope: Scope,
        place: Place,
        until: int,
        span: RowRange,
        cursor: Cursor,
        marks: list[tuple[int, int]],
        bucket: int | None = None,
    ) -> BatchPlan:
        """The batch at `place`, whose root gives `span` and moves on to `cursor`."""
        spans, cursors = [span], [cursor]
        for (name, node), own in zip(self._co_sources, place.cursors[1:], strict=True):
            extra, own = node.cycle(scope.child(name), own, span.size)
            spans.append(extra)
            cursors.append(own)
        after = Place(place.seed, tuple(cursors), b"", until and max(until, cursor.epoch + 1))
        size = span.size if until or self.policy == "partial" else self.size_of(bucket)
        return BatchPlan(place.seed, size, tuple(spans), tuple(marks), self.settled(scope.runtime, after), bucket)

    def _chosen(self, scope: Scope, cursor: Cursor, records: Indices) -> tuple[RowRange, Cursor]:
        """The records take the next places of the stream, through an epoch's end if need be."""
        planned, after = self.root.cycle(scope, cursor, len(records))

        def at(rows: Indices, attempt: int) -> Rows:
            if attempt:
                return planned.at(rows, attempt)
            epochs, offsets = np.divmod(cursor.offset + rows, self.length or 1)
            return self.root.locate_chosen(scope, cursor.epoch + epochs, offsets, records[rows])

        return RowRange(len(records), at), after

    def _position(self, cursor: Cursor) -> int:
        return (cursor.epoch * (self.length or EPOCH_STRIDE) + cursor.offset) % 2**64

    def _take(self, scope: Scope, cursor: Cursor) -> tuple[RowRange, Cursor]:
        if self.length is not None or self.policy != "drop":
            return self.root.take(scope, cursor, self.size)
        # Only running a stream tells whether a whole batch is left, so keep that batch for the next step.
        kept: list = scope.runtime.scratch("next batch", lambda: [(None, None)])
        key, taken = kept[0]
        if key != (scope.seed, cursor):
            taken = self.root.take(scope, cursor, self.size)
            kept[0] = ((scope.seed, cursor), taken)
        return taken

    def settled(self, runtime: Runtime, place: Place) -> Place:
        """Past a tail that "drop" skips. A state from another batch size may stand in one."""
        if self.policy != "drop":
            return place
        scope = Scope(runtime, place.seed)
        while True:
            cursor = place.cursors[0]
            left = self.length - cursor.offset if self.length else self._take(scope, cursor)[0].size
            if left >= self.size:
                return place
            if not cursor.offset:
                raise NothingLeft(left, self.size, "an epoch")
            place = self._follow(scope, place, self.root.to_epoch(scope, cursor, cursor.epoch + 1), left)

    def _follow(self, scope: Scope, place: Place, cursor: Cursor, rows: int | None = None) -> Place:
        """The place with its root moved to `cursor`, and its co-sources moved as far."""
        if self._co_sources and rows is None:
            rows = self._distance(scope, place.cursors[0], cursor)
        parts = zip(self._co_sources, place.cursors[1:], strict=True)
        others = (node.skip(scope.child(name), own, rows or 0) for (name, node), own in parts)
        return Place(place.seed, (cursor, *others))

    def _distance(self, scope: Scope, start: Cursor, stop: Cursor) -> int:
        if self.length is not None:
            return (stop.epoch - start.epoch) * self.length + stop.offset - start.offset
        epochs = range(*sorted((start.epoch, stop.epoch)))
        between = sum(epoch_length(self.root, scope, start, epoch) for epoch in epochs)
        return (between if stop.epoch > start.epoch else -between) + stop.offset - start.offset

    def to_epoch(self, runtime: Runtime, place: Place, epoch: int) -> Place:
        scope = Scope(runtime, place.seed)
        return self._follow(scope, place, self.root.to_epoch(scope, place.cursors[0], epoch))

    def steps_to_epoch(self, cursor: Cursor, epoch: int) -> int:
        """The batches from `cursor` to that epoch's start. 0 where the length is unknown."""
        if self.length is None:
            return 0
        if self.policy == "fill":
            return self.steps_in((epoch - cursor.epoch) * self.length - cursor.offset)
        if epoch > cursor.epoch:
            return self.steps_in(self.length - cursor.offset) + (epoch - cursor.epoch - 1) * self.steps_in(self.length)
        return (epoch - cursor.epoch) * self.steps_in(self.length) + (-cursor.offset // self.size)

    def explains(self, cursor: Cursor, steps: int) -> bool:
        """Whether so many batches from the start can end at `cursor`."""
        if self.length is None:
            return bool(cursor.epoch) or cursor.offset == steps * self.size
        if self.policy == "fill":
            return cursor.epoch * self.length + cursor.offset == steps * self.size
        epoch, batches = divmod(steps, self.steps_in(self.length))
        return cursor[:2] == (epoch, batches * self.size)

    def move(self, runtime: Runtime, place: Place, steps: int) -> Place:
        scope, cursor = Scope(runtime, place.seed), place.cursors[0]
        if not steps:
            return place
        if self.policy == "fill":
            return self._follow(scope, place, self.root.skip(scope, cursor, steps * self.size), steps * self.size)
        length = self.length
        if length is None and self._trusts_index:
            length = (self.root.as_index(build=False) or self.root).length()
        if length is None and steps > 0:
            with progress_bar("Seeking", steps, unit="batch") as bar:
                for _ in range(steps):
                    place = self.plan(runtime, place).after
                    bar.update()
            return place
        epoch, offset = self._landing(scope, cursor, steps, length)
        if epoch != cursor.epoch:
            cursor = self.root.to_epoch(scope, cursor, epoch)
        return self._follow(scope, place, self.root.skip(scope, cursor, offset - cursor.offset))

    def _landing(self, scope: Scope, cursor: Cursor, steps: int, length: int | None) -> tuple[int, int]:
        """The epoch and offset `steps` batches away, where batches stop at epochs' ends."""
        behind = -(-cursor.offset // self.size)
        ahead = self.steps_in(length - cursor.offset) if length else 0
        if -behind <= steps < ahead:
            return cursor.epoch, max(0, cursor.offset + steps * self.size)
        epoch, steps = (cursor.epoch + 1, steps - ahead) if steps > 0 else (cursor.epoch, steps + behind)
        if length:
            epochs, steps = divmod(steps, self.steps_in(length))
            epoch += epochs
        while steps < 0 < epoch:
            epoch -= 1
            steps += self.steps_in(epoch_length(self.root, scope, cursor, epoch))
        if epoch < 0 or steps < 0:
            raise BeforeTheStart
        return epoch, steps * self.size
