"""`filter`: a new index where records keep their offsets, and a stream where they do not."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_loader._base.checks import function, name_of
from jax_loader._base.columns import Columns, Indices, Record, to_records
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._nodes.passes import Pass, Version
from jax_loader._nodes.shuffle import before_shuffles, unshuffled
from jax_loader._nodes.subset import Listed
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.graph import node_name, varies, walk
from jax_loader._plan.node import Node, Stream
from jax_loader._plan.purity import Generators, for_each_pure
from jax_loader._plan.rows import BufferedRows, RowRange, Rows, chain
from jax_loader._plan.scope import Scope
from jax_loader._plan.user_code import origin_of, own_copy
from jax_loader._state.cursor import Cursor

_AT_ONCE = 256
Test = Callable[[Record], Any]


def filtered(node: Node, fn: Test, version: Version) -> Node:
    function("filter's fn", fn)
    if random := next((step for step in walk(node) if step.traits.randomises), None):
        raise ValueError(
            f"filter cannot follow {random.label()}: the records kept would change with the seed. Filter first"
        )
    node.facts().refuse_to_break_runs("filter", "Filter first")
    tested = unshuffled(node)
    if node.indexed and not varies(tested):
        return before_shuffles(node, lambda inner: IndexedFilter(inner, tested, fn, version))
    if version is not None:
        raise ValueError(
            "filter's version= is a cache key for a pass over an index, and this source is a stream. Leave version= "
            "out, or filter earlier in the chain"
        )
    return StreamFilter(node, fn)


def _passing(scope: Scope, rows: Rows, fn: Test, node_id: str) -> tuple[Columns, Indices]:
    columns = rows.read(None)
    records = to_records(columns, len(rows))
    with scope.runtime.meter.timing(node_id, len(rows)):
        what = f"filter({name_of(fn)})"
        origin = functools.partial(origin_of, rows)
        verdicts = for_each_pure(
            scope, node_id, fn, len(rows), lambda row: bool(fn(own_copy(records[row]))), what, origin
        )
    return columns, np.flatnonzero(verdicts)


class IndexedFilter(Listed):
    kind = "filter"

    def __init__(self, upstream: Node, tested: Node, fn: Test, version: Version) -> None:
        self.upstream, self._tested, self._fn, self._version = upstream, tested, fn, version

    @functools.cached_property
    def offsets(self) -> Indices:  # type: ignore[override]
        def verdicts(scope: Scope, rows: Rows) -> np.ndarray:
            before = (generators := Generators(self._fn)).states()
            kept = _passing(scope, rows, self._fn, self.kind)[1]
            if generators.states() != before and not np.array_equal(
                kept, _passing(scope, rows, self._fn, self.kind)[1]
            ):
                raise ValueError(
                    f"{self.label()} draws random numbers, so each host and each restart would keep other records. "
                    'For a random share of the records, use .split({"kept": 0.1, "rest": 0.9})["kept"]'
                )
            return np.isin(np.arange(len(rows)), kept, kind="table")

        passed = Pass(self._tested, self.label(), verdicts, self._version, (self._fn,)).result().each()
        if not passed.any():
            raise ValueError(
                f"{self.label()} keeps none of the {len(passed):,} records. It must return True for those to keep"
            )
        return np.flatnonzero(passed)

    def left_out(self) -> int:
        return (self.upstream.length() or 0) - self.length()

    def label(self) -> str:
        return f"filter({name_of(self._fn)})"


class StreamFilter(Stream):
    """Inside an epoch, its upstream's cursor rests on the next record that passes, so it knows there is one."""

    kind = "filter"
    traits = Traits(reads_to_plan=True)
    upstream: Node

    def __init__(self, upstream: Node, fn: Test) -> None:
        self.upstream, self._fn, self.endless, self.user_code = upstream, fn, upstream.endless, (fn,)

    def label(self) -> str:
        return f"filter({name_of(self._fn)})"

    def facts(self) -> Facts:
        return self.upstream.facts().but(starts="a filter on a stream")

    def is_valid(self, cursor: Cursor) -> bool:
        return not cursor.extra and cursor.children[0].epoch == cursor.epoch

    def realigned(self, scope: Scope, cursor: Cursor) -> Cursor:
        inner = cursor.children[0]
        return self.take(scope, cursor, 0)[1] if inner.epoch == cursor.epoch else Cursor(inner.epoch, children=(inner,))

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        inner, spans, left, rejected = cursor.children[0], [], count, 0
        while inner.epoch == cursor.epoch:
            span, after = self.upstream.take(scope, inner, max(left + 1, min(2 * rejected + 8, _AT_ONCE)))
            rows = span.whole()
            columns, kept = _passing(scope, rows, self._fn, scope.path + node_name(self))
            if left and kept.size:
                spans.append(BufferedRows(columns, kept[:left], functools.partial(origin_of, rows)).span())
            passed_over = int(kept[left]) - left if len(kept) > left else span.size - len(kept)
            scope.runtime.meter.count_dropped(scope.path + node_name(self), passed_over)
            if len(kept) > left:
                inner = self.upstream.skip(scope, inner, int(kept[left]))
                return chain(spans), Cursor(cursor.epoch, cursor.offset + count, b"", (inner,))
            inner, left, rejected = after, left - len(kept), 0 if kept.size else rejected + span.size
            if rejected > limits.rejected_in_a_row:
                raise ValueError(
                    beyond_limit("rejected_in_a_row", f"{self.label()} keeps nothing: its run of rejections", rejected)
                )
        if count and not spans:
            raise ValueError(
                f"{self.label()} keeps no record of epoch {cursor.epoch}. It must return True for those to keep"
            )
        return chain(spans), Cursor(inner.epoch, children=(inner,))
