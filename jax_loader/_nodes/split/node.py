"""The parts of a split, as nodes."""

import dataclasses
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._nodes.shuffle import before_shuffles, unshuffled
from jax_loader._nodes.split.sides import Request, sides_of
from jax_loader._nodes.subset import Listed, Subset
from jax_loader._plan.facts import Facts
from jax_loader._plan.graph import node_name, varies
from jax_loader._plan.growth import Growth
from jax_loader._plan.indexed import index_length
from jax_loader._plan.node import Node
from jax_loader._plan.permutation import Keys, permute, unpermute
from jax_loader._plan.scope import Scope
from jax_loader._state.keys import host_key

_TRAITS = dataclasses.replace(Subset.traits, splits=True)


class PermutedPart(Subset):
    """A range of one fixed permutation, which takes no memory however many rows there are."""

    kind = "split"
    traits = _TRAITS

    def __init__(self, upstream: Node, kept: range, seed: int) -> None:
        self.upstream, self.kept, self.seed = upstream, kept, seed
        self._whole = index_length(upstream, "split")

    def signature(self) -> str:
        return f"split({self.kept.start}:{self.kept.stop}, seed={self.seed})"

    def facts(self) -> Facts:
        return (facts := super().facts()).but(starts="split", splits=facts.splits + 1)

    def length(self) -> int:
        return len(self.kept)

    def choose(self, offsets: Any) -> Any:
        return permute(offsets + self.kept.start, self._whole, self._keys())

    def places_of(self, scope: Scope, growth: Growth, epoch: int, inner: Indices) -> Indices:
        offsets = unpermute(inner, self._whole, self._keys()) - self.kept.start
        return offsets[(offsets >= 0) & (offsets < self.length())]

    def _keys(self) -> Keys:
        high, low = (np.array([word], np.uint32) for word in host_key(self.seed, node_name(self)))
        return Keys((high, low), None)


class ListedPart(Listed):
    """Its members, in the order in which they are stored."""

    traits = _TRAITS

    def __init__(self, upstream: Node, members: Indices, name: str, request: Request, keeps_sequences: bool) -> None:
        super().__init__(upstream, members, "split")
        self._name, self._request, self._keeps_sequences = name, request, keeps_sequences

    def facts(self) -> Facts:
        facts = super().facts()
        return facts.but(starts=facts.starts if self._keeps_sequences else "split", splits=facts.splits + 1)

    @property
    def changed_default(self) -> str | None:
        request = self._request
        earlier = dataclasses.replace(request, stable="origin" if request.stable else False, allow_overlap=True)
        members = sides_of(self.upstream, earlier).members[self._name]
        if not isinstance(members, range) and np.array_equal(members, self.offsets):
            return None
        overlap = ", allow_overlap=True" * bool(self.upstream.facts().overlap)
        return f"Pass stable={earlier.stable!r}{overlap} to split, and judge the model only on those sides"


def split(node: Node, request: Request) -> dict[str, Node]:
    length = index_length(node, "split")
    if varies(records := unshuffled(node)):
        raise ValueError(
            "split cannot follow a shuffle inside zip, concat or take, since its parts would change with each epoch. "
            "Split first"
        )
    records.facts().refuse_to_break_runs("split", "Split first")
    sides = sides_of(records, request)

    def part(name: str) -> Node:
        if not len(kept := sides.members[name]):
            groups = (
                f"values of {request.by!r}" if request.by is not None else "episodes or other groups that stay whole"
            )
            whole = f"{sides.groups} {groups}" if sides.keeps_sequences else f"{length} records"
            raise ValueError(
                f"split's {name!r} would be empty: {request.shares[name]} of {whole}. Raise its share"
                + ", or try another seed" * (not isinstance(kept, range))
                + ". Equal records go to the same part; stable=False gives exact shares by position"
                * (request.lasting and request.by is None)
            )
        if isinstance(kept, range):
            return before_shuffles(node, lambda inner: PermutedPart(inner, kept, request.seed))
        return before_shuffles(node, lambda inner: ListedPart(inner, kept, name, request, sides.keeps_sequences))

    return {name: part(name) for name in request.shares}
