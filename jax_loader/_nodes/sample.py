"""`sample`: endless draws with replacement, by Walker's alias method. The draws for a seed are frozen."""

from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Indices, is_numeric
from jax_loader._nodes.keys import keys_of
from jax_loader._nodes.passes import Version
from jax_loader._nodes.shuffle import unshuffled
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.graph import node_name
from jax_loader._plan.indexed import fixed_length
from jax_loader._plan.node import BeforeTheStart, Node, Stream
from jax_loader._plan.rows import RowRange, Rows
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor, digest
from jax_loader._state.keys import host_key, join_words
from jax_loader._storage.arrays import bounds_of


def sampled(node: Node, weights: Any, balance: str | None, version: Version) -> Node:
    if (weights is None) == (balance is None):
        raise TypeError('sample takes either weights, one for each record, or a field to balance: balance="label"')
    node.facts().refuse_to_break_runs("sample", "Sample without them")
    if balance is not None:
        keys = keys_of(node := unshuffled(node), balance, "sample", version).each()
        _, value_of, counts = np.unique(keys, return_inverse=True, return_counts=True)
        weights = 1 / counts[value_of]
    return Sample(node, _checked(weights, fixed_length(node, "sample")))


def _checked(given: Any, length: int) -> np.ndarray:
    if not is_numeric((weights := np.asarray(given)).dtype) or weights.dtype.kind == "c":
        raise TypeError(f'weights must be an array of numbers, not {given!r:.60}. For a field, use balance="label"')
    if weights.shape != (length,):
        raise ValueError(f"weights needs an entry for each of the {length:,} records, not the shape {weights.shape}")
    weights = weights.astype(np.float64)
    if (bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
        raise ValueError(f"weights[{bad[0]}] is {weights[bad[0]]}. Each must be a finite number, zero or more")
    if not weights.any():
        raise ValueError(f"weights[0] to weights[{length - 1}] are all zero. At least one must be positive")
    return weights


class AliasTable(NamedTuple):
    """Slot `i` gives record `i` if a coin from 0 to `height` falls below `own[i]`, and else `alias[i]`."""

    own: Indices
    alias: Indices
    height: int


def alias_table(weights: np.ndarray) -> AliasTable:
    """In integers, so that every host builds the same table, and a weight of zero is never drawn."""
    count, scaled = len(weights), weights / weights.max()
    height = 2**61 // count
    own = (scaled * (count * height / scaled.cumsum()[-1])).astype(np.int64)
    own[own.argmax()] += count * height - own.sum()
    light, heavy = np.flatnonzero(own < height), np.flatnonzero(own >= height)
    lacking, spare = bounds_of(height - own[light]), (own[heavy] - height).cumsum()
    # Heavy records top up light slots in turn. One that gives too much is topped up by the next.
    alias = np.empty(count, np.int64)
    alias[light], alias[heavy] = heavy[spare.searchsorted(lacking[:-1], "right")], np.roll(heavy, -1)
    own[heavy] = height - (lacking[lacking.searchsorted(spare)] - spare)
    return AliasTable(own, alias, height)


class Sample(Stream):
    """Its cursor is the number of draws so far. A draw takes two words of Philox, which gives four for each count."""

    kind = "sample"
    traits = Traits(selects=True, reorders=True)
    endless = True
    upstream: Node

    def __init__(self, upstream: Node, weights: np.ndarray) -> None:
        self.upstream, (own, alias, self._height) = upstream, alias_table(weights)
        self._slots = np.stack([own, alias], 1)  # Side by side, so that a draw touches one cache line.
        self._digest = digest(self._slots)

    def signature(self) -> str:
        return f"sample(weights {self._digest:08x})"

    def facts(self) -> Facts:
        return self.upstream.facts().but(overlap="sample", repeats=True, starts="sample")

    def is_valid(self, cursor: Cursor) -> bool:
        return not cursor.extra and not cursor.epoch

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        if epoch:
            raise ValueError("sample is endless and stays in epoch 0. Give it epochs with .take(n)")
        return cursor._replace(offset=0)

    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        if cursor.offset + count < 0:
            raise BeforeTheStart
        return cursor._replace(offset=cursor.offset + count)

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        def at(rows: Indices, attempt: int) -> Rows:
            key, low, high = (
                join_words(host_key(scope.seed, scope.key_path + node_name(self))),
                int(rows[0]),
                int(rows[-1]),
            )
            bits = np.random.Philox(key=key, counter=(first := cursor.offset + low) // 2 + (attempt << 64))
            words = bits.random_raw(2 * (first % 2 + high + 1 - low)).reshape(-1, 2).take(rows + (first % 2 - low), 0)
            slots = (words[:, 0] % len(self._slots)).view(np.int64)
            own, alias = self._slots.take(slots, 0).T
            records = np.where(words[:, 1] * (self._height / 2**64) < own, slots, alias)
            return self.upstream.locate_chosen(scope, np.zeros_like(rows), cursor.offset + rows, records)

        return RowRange(count, at), self.skip(scope, cursor, count)
