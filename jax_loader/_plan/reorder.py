"""Steps that choose and order an indexed source's records: shuffle, slice and split."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from jax_loader._base.arguments import whole_number
from jax_loader._base.columns import Indices
from jax_loader._plan.indexed import Indexed
from jax_loader._plan.node import Node, varies
from jax_loader._plan.permutation import MOST_RECORDS, Keys, permute, permute_blocks
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Scope
from jax_loader._plan.stage import Stage
from jax_loader._state.keys import fold, host_key, seed_number, split_words


def index_length(node: Node, action: str) -> int:
    """The length of a node that must have an index."""
    length = node.length() if node.indexed else None
    if length is None:
        raise TypeError(
            f"{action} needs an index, and this source is a stream. Do it earlier in the chain, "
            "or write the stream down with .cache(folder), after .take(n) if it is endless"
        )
    return length


class Shuffle(Indexed):
    kind = "shuffle"
    reorders = True
    upstream: Node

    def __init__(self, upstream: Node, seed: Any, block: int | None) -> None:
        if not upstream.indexed:
            index_length(upstream, "shuffle")
        self.seed = None if seed is None else seed_number(seed)
        self.block = None if block is None else whole_number("block", block, 1, MOST_RECORDS)
        self.upstream = upstream if self.block is None else upstream.for_blocks(self.block)

    def signature(self) -> str:
        given = [f"{name}={value}" for name, value in (("seed", self.seed), ("block", self.block)) if value is not None]
        return f"shuffle({', '.join(given)})"

    def length(self) -> int:
        return whole_number("The length of a shuffled source", self.upstream.length(), 0, MOST_RECORDS)

    def purpose(self, path: str) -> str:
        # With a seed of its own the order ignores the path, so two sources can be shuffled alike.
        return self.name() if self.seed is not None else path + self.name()

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        key = host_key(scope.seed if self.seed is None else self.seed, self.purpose(scope.path))
        first, last = int(epochs.min()), int(epochs.max())
        if first == last:
            high, low = fold(key, split_words(first))
            keys = Keys((np.array([high], np.uint32), np.array([low], np.uint32)), None)
        elif last - first < len(epochs) // 8:
            keys = Keys(fold(key, split_words(np.arange(first, last + 1))), epochs - first)
        else:
            distinct, of_row = np.unique(epochs, return_inverse=True)
            keys = Keys(fold(key, split_words(distinct)), of_row)
        size = self.length()
        moved = permute(offsets, size, keys) if self.block is None else permute_blocks(offsets, size, self.block, keys)
        return self.upstream.locate(scope, epochs, moved)


class Subset(Indexed):
    """The same records of `upstream` in every epoch."""

    upstream: Node

    @abc.abstractmethod
    def choose(self, offsets: Any) -> Any:
        """The upstream offsets. Takes NumPy or JAX arrays."""

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        return self.upstream.locate(scope, epochs, self.choose(offsets))


class Slice(Subset):
    def __init__(self, upstream: Node, kept: range, kind: str = "slice") -> None:
        self.upstream, self.kept, self.kind = upstream, kept, kind

    def signature(self) -> str:
        return f"{self.kind}({self.kept.start}:{self.kept.stop}:{self.kept.step})"

    def length(self) -> int:
        return len(self.kept)

    def choose(self, offsets: Any) -> Any:
        return self.kept.start + offsets * self.kept.step


class Part(Subset):
    """A range of one fixed permutation."""

    kind = "split"

    def __init__(self, upstream: Node, kept: range, seed: int) -> None:
        self.upstream, self.kept, self.seed = upstream, kept, seed
        self._whole = index_length(upstream, "split")

    def signature(self) -> str:
        return f"split({self.kept.start}:{self.kept.stop}, seed={self.seed})"

    def length(self) -> int:
        return len(self.kept)

    def choose(self, offsets: Any) -> Any:
        high, low = (np.array([word], np.uint32) for word in host_key(self.seed, self.name()))
        return permute(offsets + self.kept.start, self._whole, Keys((high, low), None))


def sliced(node: Node, part: slice) -> Node:
    length = index_length(node, "Slicing")
    if varies(node):
        raise ValueError(
            "A slice after .shuffle() would hold other records in each epoch, and leak held-out data into training. "
            'Use .split({"train": 0.9, "val": 0.1}), or slice before you shuffle'
        )
    return Slice(node, range(length)[part])


def unshuffled(node: Node) -> Node:
    """The chain without its trailing shuffles."""
    if isinstance(node, Shuffle):
        return unshuffled(node.upstream)
    return node.after(unshuffled(node.upstream)) if isinstance(node, Stage) and varies(node) else node


def before_shuffles(node: Node, narrow: Callable[[Node], Node]) -> Node:
    """The chain with `narrow` applied ahead of its shuffles, where a record's offset does not change by epoch."""
    if isinstance(node, Shuffle | Stage) and varies(node):
        return node.after(before_shuffles(node.upstream, narrow))
    return narrow(node)


def split(node: Node, shares: Mapping[str, float], seed: Any) -> dict[str, Node]:
    length, seed = index_length(node, "split"), seed_number(seed)
    if not isinstance(shares, Mapping) or not all(isinstance(share, Real) for share in shares.values()):
        raise TypeError(f'split takes a dict of shares, such as {{"train": 0.9, "val": 0.1}}, not {shares!r}')
    if not all(share > 0 for share in shares.values()) or not math.isclose(sum(shares.values()), 1, abs_tol=1e-6):
        raise ValueError(f"split's shares must be positive and add up to 1, not {dict(shares)}")
    if varies(unshuffled(node)):
        raise ValueError("split cannot fix its members after a shuffle inside zip, concat or take. Split first")
    parts, start, so_far = {}, 0, Fraction(0)
    for at, name in enumerate(sorted(shares)):  # By name, so that the dict's order cannot move a record.
        so_far += Fraction(float(shares[name]))
        kept = range(start, length if at == len(shares) - 1 else min(round(so_far * length), length))
        if not kept:
            raise ValueError(f"split's {name!r} would be empty: {shares[name]} of {length} records. Raise its share")
        parts[name] = before_shuffles(node, lambda inner, kept=kept: Part(inner, kept, seed))  # type: ignore[misc]
        start = kept.stop
    return {name: parts[name] for name in shares}
