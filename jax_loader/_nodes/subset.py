"""Slices and `split`: the same records of an indexed source in every epoch."""

import abc
import math
from collections.abc import Mapping
from fractions import Fraction
from numbers import Real
from typing import Any

import jax
import numpy as np

from jax_loader._base.columns import Columns, Indices, Wanted
from jax_loader._nodes.shuffle import before_shuffles, unshuffled
from jax_loader._plan.graph import node_name, varies
from jax_loader._plan.indexed import Indexed, index_length
from jax_loader._plan.node import Node
from jax_loader._plan.permutation import Keys, permute
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Scope, TraceScope
from jax_loader._state.keys import host_key, seed_number


class Subset(Indexed):
    """The same records of `upstream` in every epoch."""

    upstream: Node
    traceable = True

    @abc.abstractmethod
    def choose(self, offsets: Any) -> Any:
        """The upstream offsets. Takes NumPy or JAX arrays."""

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        return self.upstream.locate(scope, epochs, self.choose(offsets))

    def trace(self, scope: TraceScope, offsets: jax.Array, wanted: Wanted) -> Columns:
        return self.upstream.trace(scope, self.choose(offsets), wanted)


class Slice(Subset):
    def __init__(self, upstream: Node, kept: range, kind: str = "slice") -> None:
        self.upstream, self.kept, self.kind = upstream, kept, kind

    def signature(self) -> str:
        return f"{self.kind}({self.kept.start}:{self.kept.stop}:{self.kept.step})"

    def length(self) -> int:
        return len(self.kept)

    def choose(self, offsets: Any) -> Any:
        return self.kept.start + offsets * self.kept.step


class Split(Subset):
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
        high, low = (np.array([word], np.uint32) for word in host_key(self.seed, node_name(self)))
        return permute(offsets + self.kept.start, self._whole, Keys((high, low), None))


def sliced(node: Node, part: slice) -> Node:
    length = index_length(node, "Slicing")
    if varies(node):
        raise ValueError(
            "A slice after .shuffle() would hold other records in each epoch, and leak held-out data into training. "
            'Use .split({"train": 0.9, "val": 0.1}), or slice before you shuffle'
        )
    return Slice(node, range(length)[part])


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
        parts[name] = before_shuffles(node, lambda inner, kept=kept: Split(inner, kept, seed))  # type: ignore[misc]
        start = kept.stop
    return {name: parts[name] for name in shares}
