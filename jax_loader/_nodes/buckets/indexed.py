"""The buckets of one indexed source. Each has epochs of its own, in an order that the shuffle's key decides."""

from collections.abc import Hashable, Mapping

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._nodes.buckets.table import Rule, Table, Unmeasured
from jax_loader._nodes.shuffle import Shuffle
from jax_loader._plan.buckets.node import Bucketing, Drawn
from jax_loader._plan.buckets.schedule import Schedule, epoch_of
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.node import Node
from jax_loader._plan.permutation import Keys, permute, permute_blocks
from jax_loader._plan.rows import RowRange, Rows
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor
from jax_loader._state.keys import Words, fold, join_words, split_words

_ORDER, _SUBSTITUTE, _SCHEDULE = 2, 3, 4  # What a key is for.


class IndexedBuckets(Bucketing):
    """It takes the place of `shuffle`. Its cursor holds the rows that each bucket has given."""

    kind = "bucket"
    upstream: Node

    def __init__(self, upstream: Node, shuffle: Shuffle | None, rule: Rule) -> None:
        self.upstream, self._shuffle, self._table = upstream, shuffle, Table(upstream, rule)
        self.edges, self.user_code = rule.edges, rule.code
        self.traits = Traits(reorders=shuffle is not None, passes_columns=not rule.code)

    def label(self) -> str:
        edges = f", {list(self.edges)}" if self.edges else ""
        shuffle = f", in place of {self._shuffle.signature()}" if self._shuffle else ""
        return f"{self._table.rule.name[:-1]}{edges}{shuffle})"

    def signature(self) -> str:
        shuffle = f", {self._shuffle.signature()}" if self._shuffle else ""
        return f"bucket(digest {self._table.members.digest:08x}{shuffle})"

    def facts(self) -> Facts:
        return self.upstream.facts().but(units=None, starts="bucket")

    def length(self) -> int:
        return self.upstream.length() or 0

    @property
    def keys(self) -> tuple[int, ...]:
        return self._table.members.keys

    def values(self) -> Mapping[int, Hashable]:
        return self._table.values

    def lengths(self) -> Indices:
        return np.diff(self._table.members.bounds) * self._table.run

    def given(self, cursor: Cursor) -> Indices:
        return np.frombuffer(cursor.extra, "<i8")

    def moved(self, cursor: Cursor, given: Indices) -> Cursor:
        epoch = epoch_of(given, lengths := self.lengths())
        offset = int(np.minimum(given - epoch * lengths, lengths).sum())
        return Cursor(epoch, offset, given.astype("<i8").tobytes(), cursor.children)

    def start(self, scope: Scope) -> Cursor:
        return self.to_epoch(scope, super().start(scope), 0)

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        return self.moved(cursor, epoch * self.lengths())

    def is_valid(self, cursor: Cursor) -> bool:
        fits = len(cursor.extra) == 8 * len(self.keys)
        return fits and cursor == self.moved(cursor, self.given(cursor))

    def schedule(self, scope: Scope, cursor: Cursor, sizes: Indices, policy: str) -> Schedule:
        return Schedule(self.given(cursor), self.lengths(), join_words(self._key(scope, _SCHEDULE)), sizes, policy)

    def _key(self, scope: Scope, purpose: int, bucket: int = 0) -> Words:
        return fold(self._shuffle.key(scope) if self._shuffle else (0, 0), (purpose, bucket))

    def draw(self, scope: Scope, cursor: Cursor, key: int, count: int) -> Drawn:
        bucket, run = self.keys.index(key), self._table.run
        first, last = self._table.members.bounds[bucket : bucket + 2].tolist()
        epochs, offsets = np.divmod(np.arange(count) + self.given(cursor)[bucket], (last - first) * run)

        def at(rows: Indices, attempt: int) -> Rows:
            own, (runs, within) = epochs[rows], np.divmod(offsets[rows], run)
            if attempt:
                key = fold(fold(self._key(scope, _SUBSTITUTE, bucket), (0, attempt)), split_words(own))
                runs = (runs + 1 + fold(key, split_words(runs))[0] % max(last - first - 1, 1)) % (last - first)
            runs = self._shuffled(scope, bucket, own, runs, last - first)
            return self._located(scope, own, self._table.members.runs[first + runs] * run + within)

        return Drawn(RowRange(count, at), epochs, first * run + offsets)

    def _shuffled(self, scope: Scope, bucket: int, epochs: Indices, runs: Indices, count: int) -> Indices:
        if not self._shuffle:
            return runs
        key, first = self._key(scope, _ORDER, bucket), int(epochs[0])
        words = np.array([fold(key, split_words(epoch)) for epoch in range(first, int(epochs[-1]) + 1)], np.uint32)
        keys = Keys((words[:, 0], words[:, 1]), epochs - first if len(words) > 1 else None)
        # A bucket's share of each block lies together, so its reads stay local too.
        block = self._shuffle.block and self._shuffle.block * count // len(self._table.members.runs)
        return permute_blocks(runs, count, block, keys) if block else permute(runs, count, keys)

    def examples(self, scope: Scope, key: int, numbers: Indices) -> Rows:
        (_, runs, bounds, *_), bucket = self._table.members, self.keys.index(key)
        own = runs[bounds[bucket] : bounds[bucket + 1]]
        return self._located(scope, 0 * numbers, own[numbers % len(own)] * self._table.run)

    def _located(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        rows, bad = self.upstream.locate(scope, epochs, offsets), self._table.members.bad
        if bad.size and (found := bad[bad.searchsorted(offsets) % len(bad)] == offsets).any():
            return Unmeasured(rows, found, self._table.rule, scope)
        return rows
