"""`filter`: a new index where records keep their offsets, and a stream where they do not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_loader._base.arguments import function, name_of
from jax_loader._base.columns import Columns, Indices, Record, to_records
from jax_loader._base.cores import usable_cores
from jax_loader._base.limits import beyond, limits
from jax_loader._base.progress import progress_bar
from jax_loader._plan.indexed import locate_records
from jax_loader._plan.node import Node, varies
from jax_loader._plan.reorder import Subset, before_shuffles, unshuffled
from jax_loader._plan.rows import Rows, Stretch, chain
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._read.held import Held
from jax_loader._read.user_code import for_each, origin_of, own_copy
from jax_loader._state.cursor import Cursor
from jax_loader._state.identity import digest

_AT_ONCE = 256
Test = Callable[[Record], Any]


def filtered(node: Node, fn: Test) -> Node:
    function("filter's fn", fn)
    if any(step.randomises for step in node.walk()):
        raise ValueError("filter cannot follow random_map: the records kept would change with the seed. Filter first")
    tested = unshuffled(node)
    if node.indexed and not varies(tested):
        return before_shuffles(node, lambda inner: Kept(inner, tested, fn))
    return Sieve(node, fn)


def _passing(scope: Scope, rows: Rows, fn: Test, node_id: str) -> tuple[Columns, Indices]:
    columns = rows.read(None)
    records = to_records(columns, len(rows))
    with scope.runtime.meter.timing(node_id, len(rows)):
        what = f"filter({name_of(fn)})"
        verdicts = for_each(
            scope, len(rows), lambda row: bool(fn(own_copy(records[row]))), what, lambda row: origin_of(rows, row)
        )
    return columns, np.flatnonzero(verdicts)


class Kept(Subset):
    kind = "filter"

    def __init__(self, upstream: Node, tested: Node, fn: Test) -> None:
        self.upstream, self._tested, self._fn = upstream, tested, fn

    @functools.cached_property
    def offsets(self) -> Indices:
        total, kept = self.upstream.length() or 0, []
        with Runtime(usable_cores()) as runtime, progress_bar(self.label(), total) as bar:
            for start in range(0, total, _AT_ONCE):
                rows = locate_records(self._tested, Scope(runtime), np.arange(start, min(start + _AT_ONCE, total)))
                kept.append(start + _passing(Scope(runtime), rows, self._fn, self.kind)[1])
                bar.update(len(rows))
        if not sum(map(len, kept)):
            raise ValueError(
                f"{self.label()} keeps none of the {total:,} records. It must return True for those to keep"
            )
        return np.concatenate(kept)

    def length(self) -> int:
        return len(self.offsets)

    def label(self) -> str:
        return f"filter({name_of(self._fn)})"

    def signature(self) -> str:
        return f"filter(keeping {len(self.offsets)} records, digest {digest(self.offsets):08x})"

    def choose(self, offsets: Any) -> Any:
        return (jax.numpy.asarray(self.offsets) if isinstance(offsets, jax.Array) else self.offsets)[offsets]


class Sieve(Node):
    """Inside an epoch, its upstream's cursor rests on the next record that passes, so it knows there is one."""

    kind = "filter"
    upstream: Node

    def __init__(self, upstream: Node, fn: Test) -> None:
        self.upstream, self._fn, self.endless = upstream, fn, upstream.endless

    def label(self) -> str:
        return f"filter({name_of(self._fn)})"

    def accepts(self, cursor: Cursor) -> bool:
        return not cursor.extra and cursor.children[0].epoch == cursor.epoch

    def start(self, scope: Scope) -> Cursor:
        return Cursor(children=(self.upstream.start(scope),))

    def regrown(self, scope: Scope, cursor: Cursor) -> Cursor:
        return cursor if cursor.children[0].offset else self.start(scope)

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        return Cursor(epoch, children=(self.upstream.to_epoch(scope, cursor.children[0], epoch),))

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[Stretch, Cursor]:
        inner, stretches, left, rejected = cursor.children[0], [], count, 0
        while inner.epoch == cursor.epoch:
            stretch, after = self.upstream.take(scope, inner, max(left + 1, min(2 * rejected + 8, _AT_ONCE)))
            rows = stretch.whole()
            columns, kept = _passing(scope, rows, self._fn, scope.path + self.name())
            if left and kept.size:
                stretches.append(Held(columns, kept[:left], functools.partial(origin_of, rows)).stretch())
            if len(kept) > left:
                inner = self.upstream.skip(scope, inner, int(kept[left]))
                return chain(stretches), Cursor(cursor.epoch, cursor.offset + count, b"", (inner,))
            inner, left, rejected = after, left - len(kept), 0 if kept.size else rejected + stretch.size
            if rejected > limits.rejected_in_a_row:
                raise ValueError(
                    beyond("rejected_in_a_row", f"{self.label()} keeps nothing: its run of rejections", rejected)
                )
        if not stretches:
            raise ValueError(
                f"{self.label()} keeps no record of epoch {cursor.epoch}. It must return True for those to keep"
            )
        return chain(stretches), Cursor(inner.epoch, children=(inner,))
