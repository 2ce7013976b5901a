"""`split`: random parts of an indexed source, by position, by name, by group or by stratum."""

import itertools
import math
from collections.abc import Mapping
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from jax_loader._nodes.keys import keys_of, name_keys
from jax_loader._nodes.passes import Version
from jax_loader._nodes.shuffle import before_shuffles, unshuffled
from jax_loader._nodes.subset import Listed, Subset
from jax_loader._plan.graph import node_name, varies, walk
from jax_loader._plan.indexed import index_length
from jax_loader._plan.node import Node
from jax_loader._plan.permutation import Keys, permute
from jax_loader._state.keys import fold, host_key, seed_number, split_words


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


def split(
    node: Node,
    shares: Mapping[str, float],
    seed: Any,
    stable: bool,
    by: str | None,
    stratify: str | None,
    version: Version,
) -> dict[str, Node]:
    length, seed = index_length(node, "split"), seed_number(seed)
    if not isinstance(shares, Mapping) or not all(isinstance(share, Real) for share in shares.values()):
        raise TypeError(f'split takes a dict of shares, such as {{"train": 0.9, "val": 0.1}}, not {shares!r}')
    if not all(share > 0 for share in shares.values()) or not math.isclose(sum(shares.values()), 1, abs_tol=1e-6):
        raise ValueError(f"split's shares must be positive and add up to 1, not {dict(shares)}")
    if stratify is not None and (stable or by is not None):
        raise ValueError("stratify deals each value's records anew as they change, so it cannot go with stable or by")
    if varies(records := unshuffled(node)):
        raise ValueError("split cannot fix its members after a shuffle inside zip, concat or take. Split first")
    names = sorted(shares)  # So that the dict's order cannot move a record.
    cuts = list(itertools.accumulate(Fraction(float(shares[name])) for name in names))[:-1]
    members: list[Any]
    if stable or by is not None or stratify is not None:
        sides = np.searchsorted(list(map(float, cuts)), _fractions(records, seed, by, stratify, version), "right")
        members = [np.flatnonzero(sides == side) for side in range(len(names))]
    else:
        edges = [0, *(min(round(cut * length), length) for cut in cuts), length]
        members = [range(start, stop) for start, stop in itertools.pairwise(edges)]

    def part(name: str) -> Node:
        if not len(kept := members[names.index(name)]):
            fix = "Raise its share" + ", or try another seed" * (not isinstance(kept, range))
            raise ValueError(f"split's {name!r} would be empty: {shares[name]} of {length} records. {fix}")
        if isinstance(kept, range):
            return before_shuffles(node, lambda inner: Split(inner, kept, seed))
        return before_shuffles(node, lambda inner: Listed(inner, kept, "split"))

    return {name: part(name) for name in shares}


def _fractions(node: Node, seed: int, by: str | None, stratify: str | None, version: Version) -> np.ndarray:
    """A number in [0, 1) for each record, which decides its side."""
    # Counting earlier splits keeps a split of a part independent of the one that made it.
    purpose = f"split by key {sum(step.kind == 'split' for step in walk(node))}"

    def hashed(keys: np.ndarray, salt: str = "") -> np.ndarray:
        return fold(host_key(seed, purpose + salt), split_words(keys))[0] / 2**32

    if stratify is None:
        return hashed((name_keys(node) if by is None else keys_of(node, by, "split", version)).each())
    keys = keys_of(node, stratify, "split", version).each()
    order = np.lexsort((hashed(np.arange(len(keys)), " order"), keys))
    values, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    # Evenly spaced within each value, from a random start: rare values then add up to the right shares too.
    fractions = np.empty(len(keys))
    fractions[order] = (np.arange(len(keys)) + (hashed(values) - starts).repeat(counts)) / counts.repeat(counts)
    return fractions
