"""Nodes that can give any row at once, so that their cursor is arithmetic."""

import abc
import functools

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._plan.graph import varies
from jax_loader._plan.growth import Extent, Growth, epoch_rows
from jax_loader._plan.node import BeforeTheStart, Node
from jax_loader._plan.rows import RowRange, Rows
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor
from jax_loader._state.keys import fold, host_key, split_words

_ROWS_AHEAD = 8192
_EPOCHS_AHEAD = 4  # Some orders are laid out for each epoch, and a small source has hundreds in so many rows.


class Indexed(Node):
    indexed = True

    @abc.abstractmethod
    def length(self) -> int: ...

    @abc.abstractmethod
    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows: ...

    def substitutes(self, scope: Scope, epochs: Indices, offsets: Indices, draws: Indices, attempt: int) -> Rows:
        """Other rows to stand in for bad ones, from a random number for each. A row of a run gets another of it."""
        facts = self.facts()
        among = facts.run if facts.run > facts.copies else self.length()
        shift = facts.copies * (1 + draws % max(among // facts.copies - 1, 1))
        return self.locate(scope, epochs, offsets - offsets % among + (offsets + shift) % among)

    def before_growth(self, extent: Extent) -> Node | None:
        """This step on only the records that there once were, if its rows would then be its first ones."""
        return None

    def added_from(self, offset: int, length: int) -> int:
        """The offset from which added records come, in an epoch of `length` rows that has reached `offset`."""
        return length

    def locate_grown(self, scope: Scope, growth: Growth, epochs: Indices, offsets: Indices) -> Rows:
        """`locate`, once records have been added."""
        return self.locate(scope, epochs, offsets)

    def places_of(self, scope: Scope, growth: Growth, epoch: int, inner: Indices) -> Indices | None:
        """Where these rows of its one input come in an epoch, if that can be worked out."""
        return None

    def left_out(self) -> int:
        """How many of its input's rows it drops from each epoch, for `Stats.dropped`."""
        return 0

    def start(self, scope: Scope) -> Cursor:
        return Cursor()

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        return self.apply_tunables(scope, Cursor(epoch, 0, cursor.extra))

    def apply_tunables(self, scope: Scope, cursor: Cursor) -> Cursor:
        return self.with_additions(cursor, cursor.offset) if Growth.of(cursor.extra).pending else cursor

    def with_additions(self, cursor: Cursor, offset: int) -> Cursor:
        """With the additions that wait in force, in an epoch that has reached `offset`."""
        growth = Growth.of(cursor.extra).begun(cursor.epoch, self.length(), functools.partial(self.added_from, offset))
        return cursor._replace(extra=growth.pack())

    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        epochs, offset = divmod(cursor.offset + count, epoch_rows(self, cursor))
        if cursor.epoch + epochs < 0:
            raise BeforeTheStart
        return Cursor(cursor.epoch + epochs, offset, cursor.extra)

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        return self.cycle(scope, cursor, min(count, epoch_rows(self, cursor) - cursor.offset))

    def cycle(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        length, stream = epoch_rows(self, cursor), (scope.seed, scope.keyed, cursor.extra)

        def resolve(rows: Indices, attempt: int = 0) -> Rows:
            epochs, offsets = np.divmod(rows + cursor.offset, length)
            epochs += cursor.epoch
            if attempt:
                key = fold(fold(host_key(scope.seed, scope.key_path + "replace"), (0, attempt)), split_words(epochs))
                high, low = fold(key, split_words(offsets // self.facts().copies))
                return self.substitutes(scope, epochs, offsets, (high >> 2).astype(np.int64) << 32 | low, attempt)
            if cursor.extra:
                return self.locate_grown(scope, Growth.of(cursor.extra), epochs, offsets)
            return self.locate(scope, epochs, offsets)

        def at(rows: Indices, attempt: int) -> Rows:
            if attempt or rows.flags.writeable or 2 * len(rows) > _ROWS_AHEAD:
                return resolve(rows, attempt)
            # Read-only rows are a host's share of every batch. NumPy's cost is mostly by the call, so once batches
            # come in order, resolve that share for many of them at once.
            ahead = scope.runtime.scratch((scope.path, "ahead"), _Lookahead)
            position = cursor.epoch * length + cursor.offset
            latest, first, stride, share, steps, resolved = ahead.latest
            step, misaligned = divmod(position - first, count)
            in_order = latest == stream and stride == count and share is rows and not misaligned
            if not (in_order and 0 <= step < steps):
                most = min(_ROWS_AHEAD // len(rows), _EPOCHS_AHEAD * length // count + 1)
                steps = most if in_order and step == steps else 1
                step, resolved = 0, resolve((np.arange(steps)[:, None] * count + rows).reshape(-1))
                ahead.latest = (stream, position, count, rows, steps, resolved)
            return resolved.pick(slice(step * len(rows), (step + 1) * len(rows)))

        epochs, offset = divmod(cursor.offset + count, length)
        return RowRange(count, at), Cursor(cursor.epoch + epochs, offset, cursor.extra)


class _Lookahead:
    """The rows that were located ahead of the batch in hand."""

    latest: tuple = (None, 0, 0, None, 0, None)  # One tuple, so that threads swap it whole.


def locate_records(node: Node, scope: Scope, offsets: Indices) -> Rows:
    """Rows of an indexed node's first epoch."""
    return node.locate(scope, np.zeros_like(offsets), offsets)


def index_length(node: Node, action: str) -> int:
    """The length of a node that must have an index."""
    length = node.length() if node.indexed else None
    if length is None:
        raise TypeError(
            f"{action} needs an index, and this source is a stream. Do it earlier in the chain, "
            "or store the stream with .cache(folder), after .take(n) if it is endless"
        )
    return length


def fixed_length(node: Node, action: str) -> int:
    """The length of a node that must have the same record at each offset in every epoch."""
    length = index_length(node, action)
    if varies(node):
        raise ValueError(
            f"{action} needs records that keep their numbers, and a shuffle gives them others in each epoch. "
            "Shuffle afterwards"
        )
    return length
