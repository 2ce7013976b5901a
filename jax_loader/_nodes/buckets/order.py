"""The order of one source's records within each of its buckets, epoch by epoch. It is frozen."""

from __future__ import annotations

import functools

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._nodes.buckets.table import Table
from jax_loader._nodes.shuffle import Shuffle
from jax_loader._plan.permutation import Keys, permute, permute_blocks, unpermute
from jax_loader._plan.scope import Scope
from jax_loader._state.keys import Words, fold, split_words

ORDER, SUBSTITUTE, SCHEDULE = 2, 3, 4  # What a key is for.


class Order:
    """It counts in runs of rows, which are single records unless `repeat_each` came before.

    A run's *place* is its number in its bucket's epoch. Its *rank* leaves the `excluded` runs out of that count.
    """

    def __init__(self, table: Table, shuffle: Shuffle | None, excluded: Indices) -> None:
        self._table, self.shuffle, self.excluded = table, shuffle, excluded

    @functools.cached_property
    def _members(self) -> list[Indices]:
        return np.split(self._table.members.runs, self._table.members.bounds[1:-1])

    @functools.cached_property
    def _left_out(self) -> list[Indices]:
        """The excluded runs, numbered among each bucket's members."""
        found = [own.searchsorted(self.excluded) % len(own) for own in self._members]
        return [at[own[at] == self.excluded] for own, at in zip(self._members, found, strict=True)]

    @functools.cached_property
    def kept(self) -> Indices:
        return np.diff(self._table.members.bounds) - [*map(len, self._left_out)]

    def stored(self, bucket: int) -> Indices:
        """The runs that it keeps, in the order in which they are stored."""
        return np.delete(self._members[bucket], self._left_out[bucket])

    def key(self, scope: Scope, purpose: int, bucket: int = 0) -> Words:
        return fold(self.shuffle.key(scope) if self.shuffle else (0, 0), (purpose, bucket))

    def runs(self, scope: Scope, bucket: int, epochs: Indices, ranks: Indices) -> Indices:
        """The runs at these ranks. `epochs` rise."""
        places = ranks.copy()
        for epoch in np.unique(epochs).tolist() if self._left_out[bucket].size else ():
            gaps = self.gaps(scope, bucket, epoch)
            places[epochs == epoch] += gaps.ranks.searchsorted(ranks[epochs == epoch], "right")
        return self._members[bucket][self._permuted(scope, bucket, epochs, places)]

    def gaps(self, scope: Scope, bucket: int, epoch: int) -> Gaps:
        cached = scope.runtime.scratch((scope.path, "gaps"), lambda: functools.lru_cache(4 * len(self.kept))(Gaps))
        return cached(self, scope, bucket, epoch)

    def excluded_places(self, scope: Scope, bucket: int, epoch: int) -> Indices:
        own = self._left_out[bucket]
        return np.sort(self._permuted(scope, bucket, np.full_like(own, epoch), own, inverse=True)) if own.size else own

    def _permuted(self, scope: Scope, bucket: int, epochs: Indices, runs: Indices, *, inverse: bool = False) -> Indices:
        if not self.shuffle:
            return runs
        key, first, count = self.key(scope, ORDER, bucket), int(epochs[0]), len(self._members[bucket])
        words = np.array([fold(key, split_words(epoch)) for epoch in range(first, int(epochs[-1]) + 1)], np.uint32)
        keys = Keys((words[:, 0], words[:, 1]), epochs - first if len(words) > 1 else None)
        # A bucket's share of each block lies together, so its reads stay local too.
        if block := self.shuffle.block and self.shuffle.block * count // len(self._table.members.runs):
            return permute_blocks(runs, count, block, keys, inverse=inverse)
        return (unpermute if inverse else permute)(runs, count, keys)


class Gaps:
    """Where the excluded runs fall in one epoch of a bucket: their places, and how many kept runs come before each."""

    def __init__(self, order: Order, scope: Scope, bucket: int, epoch: int) -> None:
        self.places = order.excluded_places(scope, bucket, epoch)
        self.ranks = self.places - np.arange(len(self.places))
