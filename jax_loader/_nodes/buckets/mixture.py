"""The buckets of a mixture. Each bucket is a mixture of the sources' own buckets, so the weights hold over all rows."""

import bisect
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import cast

import numpy as np

from jax_loader._base.columns import Indices, Kind
from jax_loader._nodes.buckets.indexed import IndexedBuckets
from jax_loader._nodes.buckets.table import bucket_key
from jax_loader._nodes.mix.quotas import QuotaTree, RunQuotas, quotas
from jax_loader._plan.buckets.node import Bucketing, Drawn, Examples, bucketing_of, drawn
from jax_loader._plan.buckets.schedule import Schedule
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.graph import common_fields
from jax_loader._plan.node import Node, scoped_inputs
from jax_loader._plan.resuming import Change, Resumed, Resuming, combined
from jax_loader._plan.rows import RowRange, Rows, gather
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor, digest
from jax_loader._state.keys import fold, host_key, join_words, split_words

Weights = tuple[float, ...]
_EPOCH = 2**50  # An endless schedule is that of one epoch which no run finishes.


class MixedBuckets(Bucketing):
    """It takes the place of `mix`. `weights` has the children's shares, from each row of the mixture's schedule on.

    Its cursor holds the row at which the weights came into force, their digest, and each bucket's rows since then.
    """

    kind = "mix_buckets"
    traits = Traits(selects=True, reorders=True)
    endless = True

    def __init__(self, children: Mapping[str, Node], weights: Sequence[tuple[int, Weights]]) -> None:
        self.children, self.tunables = children, tuple(weights)
        self._turns, self._weights = zip(*weights, strict=True)
        self._sources = [cast(IndexedBuckets, bucketing_of(child)) for child in children.values()]
        self.edges, self._run = self._sources[0].edges, self.facts().run

    def label(self) -> str:
        shares = ", ".join(f"{name}={weight:.3g}" for name, weight in zip(self.children, self._weights[0], strict=True))
        return f"mix within buckets({shares}{f', and {len(self._turns) - 1} later' if self._turns[1:] else ''})"

    def facts(self) -> Facts:
        return (facts := super().facts()).but(overlap=facts.overlap or "mix", repeats=True, starts="bucket")

    def fields(self) -> Mapping[str, Kind] | None:
        return common_fields(self)

    @functools.cached_property
    def keys(self) -> tuple[int, ...]:
        found = {key for source in self._sources for key in source.keys}
        return tuple(filter(found.__contains__, map(bucket_key, self.edges)) if self.edges else sorted(found))

    @functools.cached_property
    def _columns(self) -> list[Indices]:
        """Where each child's buckets lie among all."""
        return [np.array([*map(self.keys.index, source.keys)]) for source in self._sources]

    @functools.cached_property
    def _shares(self) -> np.ndarray:
        """By child and bucket, the share of the child's rows."""
        shares = np.zeros((len(self._sources), len(self.keys)))
        for own, columns, source in zip(shares, self._columns, self._sources, strict=True):
            own[columns] = source.lengths() / source.length()
        return shares

    def values(self) -> Mapping[int, Hashable]:
        return {key: value for source in self._sources for key, value in source.values().items()}

    def lengths(self) -> None:
        return None

    def _weights_at(self, row: int) -> Weights:
        return cast(Weights, self._weights[bisect.bisect_right(self._turns, row) - 1])

    def _quotas(self, cursor: Cursor, bucket: int) -> QuotaTree | RunQuotas:
        return quotas(tuple((self._shares[:, bucket] * self._weights_at(cursor.offset)).tolist()), self._run)

    def _begun(self, scope: Scope, cursor: Cursor) -> Cursor:
        """With a new schedule from here on. A run that a batch has cut ends there."""
        children = tuple(
            source.moved(scope.child(name), own, (given := source.given(own)) + -given % source.facts().run)
            for name, source, own in zip(self.children, self._sources, cursor.children, strict=True)
        )
        words = [cursor.offset, self._digest(cursor.offset), *[0] * len(self.keys)]
        return Cursor(0, cursor.offset, np.array(words, "<i8").tobytes(), children)

    def _digest(self, row: int) -> int:
        return digest(np.array(self._weights_at(row), "<f8").tobytes(), *self.children, *self.keys)

    def start(self, scope: Scope) -> Cursor:
        return self._begun(scope, super().start(scope))

    def is_valid(self, cursor: Cursor) -> bool:
        fits = not cursor.epoch and len(cursor.extra) == 16 + 8 * len(self.keys)
        return fits and _words(cursor)[0] + self.given(cursor).sum() == cursor.offset

    def resume(self, scope: Scope, resuming: Resuming) -> Resumed:
        inputs, saved = resuming.inputs([0] * len(self.children)), resuming.saved
        change = Change(len(saved.children) != len(inputs))
        resumed = combined(saved.cursor, list(self.children), inputs, change)
        return resumed._replace(cursor=self._begun(scope, resumed.cursor)) if resumed.change else resumed

    def apply_tunables(self, scope: Scope, cursor: Cursor) -> Cursor:
        return cursor if _words(cursor)[1] == self._digest(cursor.offset) else self._begun(scope, cursor)

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        if epoch:
            raise ValueError("A mixture is endless and stays in epoch 0. Seek by step=")
        return self.start(scope)

    def given(self, cursor: Cursor) -> Indices:
        return _words(cursor)[2:]

    def schedule(self, scope: Scope, cursor: Cursor, sizes: Indices, policy: str) -> Schedule:
        rates = map(math.fsum, (self._shares.T * self._weights_at(cursor.offset)).tolist())
        key = fold(host_key(scope.seed, scope.key_path + self.kind), split_words(int(_words(cursor)[0])))
        lengths = np.array([math.ceil(rate * _EPOCH) for rate in rates])
        return Schedule(self.given(cursor), lengths, join_words(key), sizes, policy)

    def steady_rows(self, cursor: Cursor) -> float:
        turn = bisect.bisect_right(self._turns, cursor.offset)
        return self._turns[turn] - cursor.offset if turn < len(self._turns) else math.inf

    def moved(self, scope: Scope, cursor: Cursor, given: Indices) -> Cursor:
        before, moves = self.given(cursor), np.zeros(self._shares.shape, np.int64)
        for bucket in np.flatnonzero(given != before).tolist():
            moves[:, bucket] = self._quotas(cursor, bucket).shares(int(before[bucket]), int(given[bucket]))
        names, children, rows = list(self.children), list(cursor.children), int(moves.sum())
        for at in np.flatnonzero(moves.any(1)).tolist():
            source, own = self._sources[at], moves[at, self._columns[at]]
            children[at] = source.moved(scope.child(names[at]), children[at], source.given(children[at]) + own)
        after = Cursor(0, cursor.offset + rows, cursor.extra[:16] + given.astype("<i8").tobytes(), tuple(children))
        return self._begun(scope, after) if rows >= self.steady_rows(cursor) else after

    def draw(self, scope: Scope, cursor: Cursor, key: int, count: int) -> Drawn:
        bucket, inputs = self.keys.index(key), scoped_inputs(self, scope)
        tree, first = self._quotas(cursor, bucket), int(self.given(cursor)[bucket])

        def at(rows: Indices, attempt: int) -> Rows:
            def of_child(child: int, own: Indices) -> Rows:
                span = drawn(*inputs[child], cursor.children[child], key, int(given[own[-1]]) + 1).span
                return span.at(given[own], attempt)

            which, given = tree.assign(first, rows)
            return gather(which, of_child)

        # A bucket stands for an epoch, and its rows count on from where its schedule began. So no place comes twice.
        return Drawn(RowRange(count, at), np.full(count, bucket), np.arange(count) + _words(cursor)[0] + first)

    def examples(self, scope: Scope, key: int, numbers: Indices) -> Rows:
        child, inner = scoped_inputs(self, scope)[[key in source.keys for source in self._sources].index(True)]
        return Examples(child, key).locate(inner, 0 * numbers, numbers)


def _words(cursor: Cursor) -> Indices:
    return np.frombuffer(cursor.extra, "<i8")
