"""The protocol of a stream whose rows lie in buckets, from any of which the loader may take the next batch."""

import abc
import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple, cast

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._plan.buckets.schedule import Schedule
from jax_loader._plan.indexed import Indexed
from jax_loader._plan.node import Node, Stream, cursor_owner
from jax_loader._plan.rows import RowRange, Rows, chain
from jax_loader._plan.scope import Scope
from jax_loader._plan.stage import Staged
from jax_loader._state.cursor import Cursor


class Drawn(NamedTuple):
    """Rows of one bucket, and the places that key their randomness. No batch size changes a row's place."""

    span: RowRange
    epochs: Indices
    offsets: Indices


class Bucketing(Stream):
    """A bucket goes by its key, a 64-bit number made from its value. Arrays by bucket follow the order of `keys`."""

    edges: tuple[float, ...] | None

    @property
    @abc.abstractmethod
    def keys(self) -> tuple[int, ...]:
        """Of the buckets that hold records."""

    @abc.abstractmethod
    def values(self) -> Mapping[int, Hashable]:
        """Each bucket's value, by its key. Without edges, that reads a record of each."""

    @abc.abstractmethod
    def lengths(self) -> Indices | None:
        """Each bucket's rows in an epoch, unless it is endless."""

    @abc.abstractmethod
    def given(self, cursor: Cursor) -> Indices:
        """The `Schedule.given` of a cursor."""

    @abc.abstractmethod
    def schedule(self, scope: Scope, cursor: Cursor, sizes: Indices, policy: str) -> Schedule: ...

    def steady_rows(self, cursor: Cursor) -> float:
        """After so many more rows, `moved` begins another schedule."""
        return math.inf

    @abc.abstractmethod
    def moved(self, scope: Scope, cursor: Cursor, given: Indices) -> Cursor:
        """The cursor once its schedule has come to `given`, which may be earlier."""

    @abc.abstractmethod
    def draw(self, scope: Scope, cursor: Cursor, key: int, count: int) -> Drawn:
        """A bucket's next rows, running on through epochs."""

    @abc.abstractmethod
    def examples(self, scope: Scope, key: int, numbers: Indices) -> Rows:
        """Some rows of a bucket, from which to learn its shapes."""

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        """For a look at the rows. A loader chooses buckets through `schedule`."""
        spans, epoch = [], cursor.epoch
        while count and cursor.epoch == epoch:
            bucket, rows, after = self.schedule(scope, cursor, np.full(len(self.keys), count), "partial").next_batch()
            spans.append(self.draw(scope, cursor, self.keys[bucket], rows).span)
            cursor, count = self.moved(scope, cursor, after.given), count - rows
        return chain(spans), cursor


def bucketing_of(node: Node) -> Bucketing | None:
    """The buckets that a chain ends in, but for steps that change each row."""
    return owner if isinstance(owner := cursor_owner(node), Bucketing) else None


def drawn(node: Node, scope: Scope, cursor: Cursor, key: int, count: int) -> Drawn:
    """`draw`, through the stages after the buckets."""
    if isinstance(node, Bucketing):
        return node.draw(scope, cursor, key, count)
    span, epochs, offsets = drawn(cast(Node, node.upstream), scope, cursor, key, count)

    def at(rows: Indices, attempt: int) -> Rows:
        return Staged(node, scope, span.at(rows, attempt), epochs[rows], offsets[rows])  # type: ignore[arg-type]

    return Drawn(RowRange(count, at), epochs, offsets)


class Examples(Indexed):
    """A bucket's `examples`, through the stages after the buckets."""

    kind = "examples"

    def __init__(self, node: Node, key: int) -> None:
        self._node, self._key = node, key

    def length(self) -> int:
        return 2**31

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        if isinstance(node := self._node, Bucketing):
            return node.examples(scope, self._key, offsets)
        inner = Examples(cast(Node, node.upstream), self._key).locate(scope, epochs, offsets)
        return Staged(node, scope, inner, epochs, offsets)  # type: ignore[arg-type]
