"""The buckets of one indexed source. Each has epochs of its own."""

from collections.abc import Hashable, Mapping

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._nodes.buckets.order import SCHEDULE, SUBSTITUTE, Order
from jax_loader._nodes.buckets.table import Rule, Table, Unmeasured
from jax_loader._nodes.shuffle import Shuffle
from jax_loader._plan.buckets.node import Bucketing, Drawn
from jax_loader._plan.buckets.schedule import Schedule, epoch_of
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.node import Node
from jax_loader._plan.resuming import Change, Resumed, Resuming
from jax_loader._plan.rows import RowRange, Rows
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor, digest
from jax_loader._state.keys import fold, join_words, split_words


class IndexedBuckets(Bucketing):
    """It takes the place of `shuffle` and `exclude`.

    Its cursor holds a digest of the excluded records, the rows that each bucket has given, and the rows that each has
    passed, excluded ones too. The last keeps the place when other records are excluded.
    """

    kind = "bucket"
    upstream: Node

    def __init__(self, upstream: Node, rule: Rule, shuffle: Shuffle | None, excluded: Indices) -> None:
        self.upstream, self._table = upstream, Table(upstream, rule)
        self._order, self._run = Order(self._table, shuffle, excluded), self._table.run
        self.edges, self.user_code = rule.edges, rule.code
        self.tunables = self._digest = digest(excluded)
        self.traits = Traits(reorders=shuffle is not None, passes_columns=not rule.code)

    def label(self) -> str:
        shuffle, excluded = self._order.shuffle, len(self._order.excluded)
        parts = [f"{list(self.edges)}"] if self.edges else []
        parts += [f"in place of {shuffle.signature()}"] if shuffle else []
        parts += [f"excluding {excluded:,} records"] if excluded else []
        return ", ".join([self._table.rule.name[:-1], *parts]) + ")"

    def signature(self) -> str:
        shuffle = f", {self._order.shuffle.signature()}" if self._order.shuffle else ""
        return f"bucket(digest {self._table.members.digest:08x}{shuffle})"

    def facts(self) -> Facts:
        return self.upstream.facts().but(units=None, starts="bucket")

    def length(self) -> int:
        return (self.upstream.length() or 0) - len(self._order.excluded) * self._run

    @property
    def keys(self) -> tuple[int, ...]:
        return self._table.members.keys

    def values(self) -> Mapping[int, Hashable]:
        return self._table.values

    def lengths(self) -> Indices:
        return self._order.kept * self._run

    def records(self) -> Indices:
        """Its input's rows, bucket after bucket, less those that are excluded."""
        runs = np.concatenate([*map(self._order.stored, range(len(self.keys)))])
        return (runs[:, None] * self._run + np.arange(self._run)).reshape(-1)

    def given(self, cursor: Cursor) -> Indices:
        return np.frombuffer(cursor.extra, "<i8", len(self.keys), 8)

    def moved(self, scope: Scope, cursor: Cursor, given: Indices) -> Cursor:
        epoch = epoch_of(given, lengths := self.lengths())
        offset = int(np.minimum(given - epoch * lengths, lengths).sum())
        passed = self._passed(scope, given, epoch) if self._order.excluded.size else given
        words = np.concatenate([[self._digest], given, passed])
        return Cursor(epoch, offset, words.astype("<i8").tobytes(), cursor.children)

    def _passed(self, scope: Scope, given: Indices, epoch: int) -> Indices:
        passed, run, whole = given.copy(), self._run, np.diff(self._table.members.bounds) * self._run
        for bucket, length in enumerate(self.lengths().tolist()):
            own, row = divmod(int(given[bucket]), length) if length else (epoch, 0)
            gaps = self._order.gaps(scope, bucket, own).ranks.searchsorted(-(-row // run))
            passed[bucket] = own * whole[bucket] + row + gaps * run
        return passed

    def resume(self, scope: Scope, resuming: Resuming) -> Resumed:
        resumed = super().resume(scope, resuming)
        words = np.frombuffer(resumed.cursor.extra, "<i8", len(resumed.cursor.extra) // 8)
        if len(words) != 1 + 2 * len(self.keys) or words[0] == self._digest:
            return resumed
        epochs, rows = np.divmod(words[-len(self.keys) :], np.diff(self._table.members.bounds) * self._run)
        for bucket, (epoch, row) in enumerate(zip(epochs.tolist(), rows.tolist(), strict=True)):
            rows[bucket] -= (row - self._order.gaps(scope, bucket, epoch).places * self._run).clip(0, self._run).sum()
        cursor = self.moved(scope, resumed.cursor, epochs * self.lengths() + rows)
        return resumed._replace(cursor=cursor, change=Change.KEPT)

    def realigned(self, scope: Scope, cursor: Cursor) -> Cursor:
        return cursor  # Its signature has shown that every record is in the same bucket as before.

    def start(self, scope: Scope) -> Cursor:
        return self.to_epoch(scope, super().start(scope), 0)

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        return self.moved(scope, cursor, epoch * self.lengths())

    def is_valid(self, cursor: Cursor) -> bool:
        return len(cursor.extra) == 8 + 16 * len(self.keys) and cursor.epoch == epoch_of(
            self.given(cursor), self.lengths()
        )

    def schedule(self, scope: Scope, cursor: Cursor, sizes: Indices, policy: str) -> Schedule:
        return Schedule(self.given(cursor), self.lengths(), join_words(self._order.key(scope, SCHEDULE)), sizes, policy)

    def draw(self, scope: Scope, cursor: Cursor, key: int, count: int) -> Drawn:
        bucket, run = self.keys.index(key), self._run
        kept = int(self._order.kept[bucket])
        epochs, offsets = np.divmod(np.arange(count) + self.given(cursor)[bucket], kept * run)

        def at(rows: Indices, attempt: int) -> Rows:
            own, (ranks, within) = epochs[rows], np.divmod(offsets[rows], run)
            if attempt:
                key = fold(fold(self._order.key(scope, SUBSTITUTE, bucket), (0, attempt)), split_words(own))
                ranks = (ranks + 1 + fold(key, split_words(ranks))[0] % max(kept - 1, 1)) % kept
            return self._located(scope, own, self._order.runs(scope, bucket, own, ranks) * run + within)

        return Drawn(RowRange(count, at), epochs, self._order.kept[:bucket].sum() * run + offsets)

    def examples(self, scope: Scope, key: int, numbers: Indices) -> Rows:
        (_, runs, bounds, *_), bucket = self._table.members, self.keys.index(key)
        own = runs[bounds[bucket] : bounds[bucket + 1]]
        return self._located(scope, 0 * numbers, own[numbers % len(own)] * self._run)

    def _located(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        rows, bad = self.upstream.locate(scope, epochs, offsets), self._table.members.bad
        if bad.size and (found := bad[bad.searchsorted(offsets) % len(bad)] == offsets).any():
            return Unmeasured(rows, found, self._table.rule, scope)
        return rows
