"""Puts buckets in the place of the shuffles and mixtures before `bucket`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._nodes.buckets.indexed import IndexedBuckets
from jax_loader._nodes.buckets.mixture import MixedBuckets
from jax_loader._nodes.buckets.table import Rule
from jax_loader._nodes.exclude import Exclude
from jax_loader._nodes.mix.node import Mix
from jax_loader._nodes.runs.repeat import repeated
from jax_loader._nodes.shuffle import Shuffle
from jax_loader._plan.buckets.node import Bucketing
from jax_loader._plan.graph import is_random, varies, walk
from jax_loader._plan.node import Node
from jax_loader._plan.stage import Stage


class _After(NamedTuple):
    """What lies between a node and `bucket`."""

    steps: Callable[[Node], Node] = lambda node: node  # Adds those that stay, to another input.
    shuffle: Shuffle | None = None
    excluded: Indices = np.arange(0)
    mixed: bool = False


def bucketed(node: Node, rule: Rule) -> Node:
    if any(isinstance(step, Bucketing) for step in walk(node)):
        raise ValueError("This source has buckets already. Bucket once, by a function that gives both values")
    if is_random(node):
        raise ValueError(
            "bucket cannot follow a random step, such as random_map: a record's bucket would change with the seed. "
            "Bucket first"
        )
    found = list(_sources(node, _After(), rule))
    if not node.endless:
        return found[0][1]
    by_row = [(row, tuple(weights[row] for *_, weights in found)) for row in found[0][2]]
    return MixedBuckets({path[:-1]: source for path, source, _ in found}, by_row)


def _sources(node: Node, after: _After, rule: Rule) -> Iterator[tuple[str, Node, dict[int, float]]]:
    """The buckets of each indexed source, with its path and its weight from each row of a schedule on.

    Steps after a mixture move into each of its sources, where a pass can see their results.
    """
    inner, steps = node.upstream, after.steps
    if node.indexed and not varies(node):
        yield "", IndexedBuckets(steps(node), rule, after.shuffle, after.excluded), {0: 1.0}
    elif inner and node.traits.permutes:
        yield from _sources(inner, after._replace(shuffle=after.shuffle or cast(Shuffle, node)), rule)
    elif inner and node.is_stage:
        yield from _sources(inner, after._replace(steps=lambda own: steps(cast(Stage, node).after(own))), rule)
    elif inner and (copies := node.facts().copies // inner.facts().copies) > 1:
        repeating = after._replace(steps=lambda own: steps(repeated(own, copies, True)))
        for path, source, weights in _sources(inner, repeating, rule):
            yield path, source, {row * copies: weight for row, weight in weights.items()}
    elif inner and node.traits.adopts:
        yield from _sources(inner, after._replace(excluded=cast(Exclude, node).records), rule)
    elif node.traits.adopts:
        if len(schedule := cast(Mix, node).tunables) > 1 and after.mixed:
            raise ValueError("bucket cannot follow a schedule of weights inside another mix. Make them one mix")
        for at, (name, child) in enumerate(node.children.items()):
            for path, source, own in _sources(child, after._replace(mixed=True), rule):
                yield f"{name}/{path}", source, {row: weights[at] * own[0] for row, weights in schedule}
    elif (indexed := node.as_index()) and not varies(indexed):
        yield from _sources(indexed, after, rule)
    elif any(step.endless and step.traits.adopts for step in walk(node)):
        raise TypeError(
            f"bucket cannot follow {node.label()} on a mixture. Do that step in each source before its shuffle. "
            "A bucketed mixture has no epochs, so count its steps with loader.iterate(state, steps)"
        )
    else:
        raise TypeError(
            f"bucket cannot follow {node.label()} here. It needs records that keep their numbers, or a mix of such "
            "sources, with only shuffle, exclude, repeat_each and steps that change each row after them. Do that step "
            "before the shuffle, or store the stream with .cache(folder)"
        )
