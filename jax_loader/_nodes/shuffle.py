"""`shuffle`: a new permutation of an indexed source in each epoch."""

import copy
import math
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from jax_loader._base.checks import whole_number
from jax_loader._base.columns import Columns, Indices, Wanted
from jax_loader._nodes.leaves.leaf import for_blocks, leaves_of, with_readers
from jax_loader._nodes.stripes.ahead import Leading
from jax_loader._nodes.stripes.order import BlockOrder
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.graph import node_name, varies, with_upstream
from jax_loader._plan.growth import Extent, Growth
from jax_loader._plan.indexed import Indexed, index_length
from jax_loader._plan.node import Node
from jax_loader._plan.permutation import (
    MOST_RECORDS,
    Keys,
    Stripes,
    blocks_in_a_window,
    permute,
    permute_blocks,
    permute_stripes,
    unpermute,
)
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Scope, TraceScope
from jax_loader._plan.stage import Stage, before_growth
from jax_loader._state.keys import Words, fold, host_key, named_key, seed_number, split_words
from jax_loader._state.table import damaged

_MOST_STRIPES = 64


class Shuffle(Indexed):
    kind = "shuffle"
    upstream: Node
    _order: BlockOrder | None = None  # For `block="auto"`.

    def __init__(
        self, upstream: Node, seed: Any, block: Any, stripes: int | None = None, batch_size: int | None = None
    ) -> None:
        if not upstream.indexed:
            index_length(upstream, "shuffle")
        self.seed = None if seed is None else seed_number(seed)
        (facts := upstream.facts()).refuse_to_break_runs("shuffle", "Shuffle first")
        self._by_chunks, self._reads_ahead = block is None and facts.chunk_rows is not None, facts.reads_ahead
        if isinstance(block, str):
            if block != "auto":
                raise ValueError(f'block must be a number of records, "auto" or False, not {block!r}')
            self.block, self.stripes, self._order = None, _chosen_stripes(stripes, batch_size), _stored_order(upstream)
            self.stripes = self.stripes if self._order else None
            self.upstream = with_readers(upstream, lambda reader: reader._for_own_blocks()) if self._order else upstream
            self._earlier = _EarlierOrders(upstream)
        else:
            block = facts.chunk_rows if block is None else None if block is False else block
            self.block = None if block is None else whole_number("block", block, 1, MOST_RECORDS)
            self.stripes = (
                None if stripes is None and batch_size is None else _checked_stripes(block, stripes, batch_size)
            )
            self.upstream = for_blocks(self.block, upstream) if self.block else upstream
        is_global = not (self.block or self._order)
        self.traits = Traits(traceable=is_global, selects=True, permutes=True, passes_columns=True, reorders=True)

    def length_at(self, records: int) -> int:
        """Its length under `block="auto"`, when its leaves had so many records."""
        return int(self._earlier.at(records).bounds[-1])

    def after(self, upstream: Node) -> "Shuffle":
        """The same step on some of its input's rows."""
        node = cast(Shuffle, with_upstream(self, upstream))
        if self._order:
            node._order, node._earlier = _stored_order(upstream), _EarlierOrders(upstream)
            node.stripes = self.stripes if node._order else None
        return node

    def in_turns(self) -> Node:
        """The same shuffle, whose stripes take turns row by row."""
        node = copy.copy(self)
        node.stripes = self.stripes and Stripes(self.stripes.number, self.stripes.number)
        return node

    def signature(self) -> str:
        given = [f"{name}={value}" for name, value in (("seed", self.seed), ("block", self.block)) if value is not None]
        given += [f"{len(self._order.bounds) - 1} blocks, digest {self._order.digest:08x}"] if self._order else []
        given += [f"stripes={self.stripes.number}, batch_size={self.stripes.batch_size}"] if self.stripes else []
        return f"shuffle({', '.join(given)})"

    @property
    def changed_default(self) -> str | None:
        given_as_arrays = self._by_chunks and all(leaf.traits.traceable for leaf in leaves_of(self))
        return "Pass block=False to shuffle, which then ignores the arrays' chunks" if given_as_arrays else None

    def facts(self) -> Facts:
        return self.upstream.facts().but(
            units=None, starts="shuffle", blocks=lambda: None, stripes=self.stripes if self._order else None
        )

    def length(self) -> int:
        return whole_number("The length of a shuffled source", self.upstream.length(), 0, MOST_RECORDS)

    def purpose(self, path: str) -> str:
        # With a seed of its own the order ignores the path, so two sources can be shuffled alike.
        return node_name(self) if self.seed is not None else path + node_name(self)

    def key(self, scope: Scope) -> Words:
        return host_key(scope.seed if self.seed is None else self.seed, self.purpose(scope.key_path))

    def keys(self, scope: Scope, epochs: Indices) -> Keys:
        """The key of each row's epoch."""
        key, first, last = self.key(scope), int(epochs.min()), int(epochs.max())
        if first == last:
            high, low = fold(key, split_words(first))
            return Keys((np.array([high], np.uint32), np.array([low], np.uint32)), None)
        if last - first < len(epochs) // 8:
            return Keys(fold(key, split_words(np.arange(first, last + 1))), epochs - first)
        distinct, of_row = np.unique(epochs, return_inverse=True)
        return Keys(fold(key, split_words(distinct)), of_row)

    def permuted(
        self,
        scope: Scope,
        epochs: Indices,
        offsets: Indices,
        rows: range,
        records: int | None = None,
        *,
        inverse: bool = False,
    ) -> Indices:
        """In its order of these `rows` of its input, as it was when its leaves had so many `records`."""
        keys, size = self.keys(scope, epochs), len(rows)
        keys = keys.folded(3 + rows.start % 2**30) if rows.start else keys
        if self._order:
            order = self._order if records is None else self._earlier.at(records)
            return order.permuted(offsets, epochs, rows, self.stripes, keys, inverse=inverse)
        if self.block is None:
            return (unpermute if inverse else permute)(offsets, size, keys)
        if self.stripes is None:
            return permute_blocks(offsets, size, self.block, keys, inverse=inverse)
        return permute_stripes(offsets, epochs, size, self.block, self.stripes, keys, inverse=inverse)

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        size = self.length()
        return self._located(scope, epochs, offsets, size, lambda own: self.permuted(scope, epochs, own, range(size)))

    def locate_grown(self, scope: Scope, growth: Growth, epochs: Indices, offsets: Indices) -> Rows:
        size = growth.length(self)
        return self._located(scope, epochs, offsets, size, lambda own: growth.records(self, scope, epochs, own))

    def _located(
        self, scope: Scope, epochs: Indices, offsets: Indices, size: int, records: Callable[[Indices], Indices]
    ) -> Rows:
        rows = self.upstream.locate(scope, epochs, records(offsets))
        if not (self._reads_ahead and (block := self._order.block if self._order else self.block)):
            return rows
        # A quarter of a window on, and in the same stripe.
        stripes = self.stripes or Stripes(1, 1)
        later = offsets + block * blocks_in_a_window(stripes) // (4 * stripes.width) * stripes.batch_size
        return Leading(rows, self.upstream.locate(scope, epochs, records(np.where(later < size, later, offsets))))

    def places_of(self, scope: Scope, growth: Growth, epoch: int, inner: Indices) -> Indices:
        return growth.offsets(self, scope, epoch, inner)

    def before_growth(self, extent: Extent) -> Node | None:
        if (earlier := before_growth(self.upstream, extent)) is None:
            return None
        node = self.after(earlier)
        return node if not self._order or node._order else None

    def added_from(self, offset: int, length: int) -> int:
        return length if self.stripes else offset  # Rows in between would push each host off its stripe.

    def locate_chosen(self, scope: Scope, epochs: Indices, offsets: Indices, records: Indices) -> Rows:
        return self.upstream.locate_chosen(scope, epochs, offsets, records)

    def trace(self, scope: TraceScope, offsets: jax.Array, wanted: Wanted) -> Columns:
        key = named_key(scope.seed if self.seed is None else split_words(self.seed), self.purpose(scope.path))
        keys = Keys(fold(key, scope.epochs), scope.epoch_of_row)
        return self.upstream.trace(scope, permute(offsets, self.length(), keys), wanted)


class _EarlierOrders:
    """The blocks that a source had before records were added. They may have had another size."""

    def __init__(self, source: Node) -> None:
        self._source, self._known = source, dict[int, BlockOrder | None]()

    def at(self, records: int) -> BlockOrder:
        if records not in self._known:
            earlier = before_growth(self._source, Extent(records))
            self._known[records] = _stored_order(earlier) if earlier else None
        if (order := self._known[records]) is None:
            raise damaged(f"its source never had {records:,} records")
        return order


def _stored_order(node: Node) -> BlockOrder | None:
    bounds = node.facts().blocks_of(length) if (length := node.length()) else None
    return None if bounds is None else BlockOrder(bounds)


def _chosen_stripes(stripes: int | None, batch_size: int | None) -> Stripes | None:
    """By default a power of two, as numbers of hosts are. It is part of the order, so the rule never changes."""
    if stripes is None and batch_size is not None:
        batch_size = whole_number("batch_size", batch_size, 1, 2**31)
        most = min(_MOST_STRIPES, max(8, batch_size // 64))
        stripes = math.gcd(batch_size, 1 << most.bit_length() - 1)
    return None if stripes is None else _checked_stripes("auto", stripes, batch_size)


def _checked_stripes(block: object, stripes: int | None, batch_size: int | None) -> Stripes:
    if None in (block, stripes, batch_size):
        raise ValueError(
            "block, stripes and batch_size go together, as in shuffle(block=1024, stripes=32, batch_size=256). "
            'To have the first two chosen, use shuffle(block="auto", batch_size=256)'
        )
    found = Stripes(whole_number("stripes", stripes, 1), whole_number("batch_size", batch_size, 1, 2**31))
    if found.batch_size % found.number:
        raise ValueError(f"stripes={stripes} must divide batch_size={batch_size}, so that all stripes are equally wide")
    return found


def unshuffled(node: Node) -> Node:
    """The chain without its trailing shuffles."""
    if node.upstream and node.traits.permutes:
        return unshuffled(node.upstream)
    return with_upstream(node, unshuffled(node.upstream)) if isinstance(node, Stage) and varies(node) else node


def before_shuffles(node: Node, narrow: Callable[[Node], Node]) -> Node:
    """The chain with `narrow` applied ahead of its shuffles, where a record's offset does not change by epoch."""
    if node.upstream and (node.traits.permutes or isinstance(node, Stage)) and varies(node):
        return cast(Shuffle | Stage, node).after(before_shuffles(node.upstream, narrow))
    return narrow(node)
