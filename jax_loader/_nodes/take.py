"""`take`: epochs of a chosen length."""

from jax_loader._base.checks import whole_number
from jax_loader._nodes.subset import Slice
from jax_loader._plan.facts import Traits
from jax_loader._plan.node import BeforeTheStart, Node, Stream
from jax_loader._plan.resuming import Resumed, Resuming, combined
from jax_loader._plan.rows import RowRange
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor


def taken(node: Node, count: int) -> Node:
    count, length = whole_number("take's n", count, 1), node.length()
    if min(count, length or count) % (facts := node.facts()).run:
        facts.refuse_to_break_runs(f"take({count})", f"Take a multiple of {facts.run}")
    if length is None:
        return TakeNext(node, count)
    return Slice(node, range(min(count, length)), "take") if node.indexed else TakeFirst(node, min(count, length))


class _Take(Stream):
    kind = "take"
    traits = Traits(selects=True)
    upstream: Node

    def __init__(self, upstream: Node, rows: int) -> None:
        self.upstream, self.rows = upstream, rows

    def signature(self) -> str:
        return f"take({self.rows})"

    def length(self) -> int:
        return self.rows


class TakeNext(_Take):
    """Each epoch carries on in the upstream where the last one stopped."""

    def resume(self, scope: Scope, resuming: Resuming) -> Resumed:
        (inner,) = resuming.inputs([resuming.held])
        return combined(resuming.saved.cursor, [""], [inner])._replace(gone=inner.gone_among(resuming.held))

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        span, inner = self.upstream.cycle(scope, cursor.children[0], min(count, self.rows - cursor.offset))
        return span, self._moved(cursor, span.size, inner)

    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        if cursor.epoch * self.rows + cursor.offset + count < 0:
            raise BeforeTheStart
        return self._moved(cursor, count, self.upstream.skip(scope, cursor.children[0], count))

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        return self.skip(scope, cursor, (epoch - cursor.epoch) * self.rows - cursor.offset)

    def _moved(self, cursor: Cursor, count: int, inner: Cursor) -> Cursor:
        epochs, offset = divmod(cursor.offset + count, self.rows)
        return Cursor(cursor.epoch + epochs, offset, b"", (inner,))


class TakeFirst(_Take):
    """Each epoch is the first rows of the upstream's."""

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        span, inner = self.upstream.take(scope, cursor.children[0], min(count, self.rows - cursor.offset))
        after = Cursor(cursor.epoch, cursor.offset + span.size, b"", (inner,))
        return span, self.to_epoch(scope, after, cursor.epoch + 1) if after.offset == self.rows else after
