"""Cuts a bucketed stream into batches, and moves a place by them."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from jax_loader._plan.batches import Batching, BatchPlan, NothingLeft
from jax_loader._plan.buckets.node import Bucketing, bucketing_of, drawn
from jax_loader._plan.buckets.schedule import Schedule
from jax_loader._plan.node import BeforeTheStart, Node
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._state.cursor import Cursor, Place, digest


class BucketBatching(Batching):
    """`sizes` has each bucket's batch size, by its key. `size` is the largest."""

    def __init__(self, root: Node, co_sources: Sequence[Node], sizes: Mapping[int, int], policy: str) -> None:
        self._buckets, self._by_key = cast(Bucketing, bucketing_of(root)), sizes
        self._sizes, self._lengths = np.array([sizes[key] for key in self._buckets.keys]), self._buckets.lengths()
        super().__init__(root, co_sources, int(self._sizes.max()), policy)
        self.pace = digest(self._sizes) | 1 << 31

    def _check_drop(self) -> None:
        if self._lengths is not None and (self._lengths < self._sizes).all():
            raise NothingLeft(self._lengths.max(), self._sizes[self._lengths.argmax()], "a bucket")

    def remade(self, nodes: Sequence[Node], policy: str) -> Batching:
        return BucketBatching(nodes[0], nodes[1:], self._by_key, policy)

    def size_of(self, bucket: int | None) -> int:
        return self._by_key[cast(int, bucket)]

    def _schedule(self, scope: Scope, cursor: Cursor) -> Schedule:
        return self._buckets.schedule(scope, cursor, self._sizes, self.policy)

    def _counts(self, cursor: Cursor | None = None) -> Schedule:
        """A schedule that is only good for counting batches. The source must have epochs."""
        assert self._lengths is not None
        given = self._buckets.given(cursor) if cursor else 0 * self._lengths
        return Schedule(given, self._lengths, 0, self._sizes, self.policy)

    def plan(self, runtime: Runtime, place: Place) -> BatchPlan:
        scope, until, place = Scope(runtime, place.seed), place.until, self.settled(runtime, place)
        cursor = place.cursors[0]
        bucket, count, after = self._schedule(scope, cursor).next_batch(until and max(until, cursor.epoch + 1))
        key = self._buckets.keys[bucket]
        span, epochs, offsets = drawn(self.root, scope, cursor, key, count)
        firsts = [0, *(np.flatnonzero(np.diff(epochs)) + 1).tolist()]
        marks = [(row, self._position(Cursor(int(epochs[row]), int(offsets[row])))) for row in firsts]
        return self._planned(scope, place, until, span, self._buckets.moved(scope, cursor, after.given), marks, key)

    def settled(self, runtime: Runtime, place: Place) -> Place:
        if self.policy != "drop" or (settled := (now := self._counts(place.cursors[0])).settled()) is now:
            return place
        scope = Scope(runtime, place.seed)
        return self._follow(scope, place, self._buckets.moved(scope, place.cursors[0], settled.given))

    def _distance(self, scope: Scope, start: Cursor, stop: Cursor) -> int:
        if self._lengths is None:
            return stop.offset - start.offset
        return int((self._buckets.given(stop) - self._buckets.given(start)).sum())

    def steps_per_epoch(self) -> int | None:
        return None if self._lengths is None else int(self._counts().batches_in(self._lengths).sum())

    def steps_to_epoch(self, cursor: Cursor, epoch: int) -> int:
        if self._lengths is None:
            return 0
        now = self._counts(cursor)
        if epoch <= cursor.epoch:
            return now.at(epoch * self._lengths).rewound()[1] - now.rewound()[1]
        if self.policy == "fill":
            return int(now.batches_in(now.left(epoch)).sum())
        return int((now.batches_in(now.left()) + (epoch - cursor.epoch - 1) * now.batches_in(self._lengths)).sum())

    def last_sizes(self, cursor: Cursor | None, until: int) -> list[int]:
        return [] if self._lengths is None else (self._counts(cursor).left(until) % self._sizes).tolist()

    def has_begun(self, cursor: Cursor) -> bool:
        return cursor.offset > 0 if self._lengths is None else self._counts(cursor).taken() > 0

    def explains(self, cursor: Cursor, steps: int) -> bool:
        given = self._buckets.given(cursor)
        if self._lengths is None or self.policy == "fill":
            whole = self._lengths is not None or given.sum() == cursor.offset
            return whole and not (given % self._sizes).any() and int((given // self._sizes).sum()) == steps
        now = self._counts(cursor)
        return not (given % self._lengths.clip(1) % self._sizes).any() and now.rewound()[1] == steps

    def can_retrace(self, landing: Cursor, steps: int) -> bool:
        """The order within an epoch rests on all its batches, so those must have had these sizes."""
        if self._lengths is None:
            return int((self._buckets.given(landing) // self._sizes).sum()) <= steps
        return self._counts(landing).taken() <= steps

    def move(self, runtime: Runtime, place: Place, steps: int) -> Place:
        scope, cursor = Scope(runtime, place.seed), place.cursors[0]
        if steps < 0:
            start, behind = self._schedule(scope, cursor).rewound()
            if behind + steps < 0:
                raise BeforeTheStart
            return self._follow(
                scope, place, self._buckets.moved(scope, cursor, start.forward(behind + steps)[0].given)
            )
        while steps:
            after, steps = self._schedule(scope, cursor).forward(steps, self._buckets.steady_rows(cursor))
            cursor = self._buckets.moved(scope, cursor, after.given)
        return self._follow(scope, place, cursor)
