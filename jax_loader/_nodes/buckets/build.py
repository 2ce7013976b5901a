"""Puts buckets in the place of the shuffles and mixtures before `bucket`."""

from collections.abc import Callable, Iterator
from typing import Any, cast

from jax_loader._nodes.buckets.indexed import IndexedBuckets
from jax_loader._nodes.buckets.mixture import MixedBuckets
from jax_loader._nodes.buckets.table import Rule
from jax_loader._nodes.runs.repeat import repeated
from jax_loader._nodes.shuffle import Shuffle
from jax_loader._plan.buckets.node import Bucketing
from jax_loader._plan.graph import is_random, varies, walk
from jax_loader._plan.node import Node
from jax_loader._plan.stage import Stage

Later = Callable[[Node], Node]  # Adds the steps that follow a node, to another input.


def bucketed(node: Node, rule: Rule) -> Node:
    if any(isinstance(step, Bucketing) for step in walk(node)):
        raise ValueError("This source has buckets already. Bucket once, by a function that gives both values")
    if is_random(node):
        raise ValueError(
            "bucket cannot follow a random step, such as random_map: a record's bucket would change with the seed. "
            "Bucket first"
        )
    found = list(_sources(node, lambda inner: inner, None, rule))
    if not node.endless:
        return found[0][1]
    rows = sorted({row for *_, weights in found for row in weights})
    by_row = [(row, tuple(weights.get(row, weights[0]) for *_, weights in found)) for row in rows]
    return MixedBuckets({name[:-1]: source for name, source, _ in found}, by_row)


def _sources(
    node: Node, later: Later, shuffle: Shuffle | None, rule: Rule, outermost: bool = True
) -> Iterator[tuple[str, Node, dict[int, float]]]:
    """The buckets of each indexed source, with its path and its weight from each row of a schedule on.

    Steps after a mixture move into each of its sources, where a pass can see their results.
    """
    inner = node.upstream
    if node.indexed and not varies(node):
        yield "", IndexedBuckets(later(node), shuffle, rule), {0: 1.0}
    elif inner and node.traits.permutes:
        yield from _sources(inner, later, shuffle or cast(Shuffle, node), rule)
    elif isinstance(node, Stage):
        yield from _sources(node.upstream, lambda own: later(node.after(own)), shuffle, rule, outermost)
    elif inner and (copies := node.facts().copies // inner.facts().copies) > 1:
        for name, source, weights in _sources(
            inner, lambda own: later(repeated(own, copies, True)), shuffle, rule, outermost
        ):
            yield name, source, {row * copies: weight for row, weight in weights.items()}
    elif node.children and node.tunables:
        schedule = cast(Any, node.tunables)
        if len(schedule) > 1 and not outermost:
            raise ValueError("bucket cannot follow a schedule of weights inside another mix. Make them one mix")
        for at, (name, child) in enumerate(node.children.items()):
            for path, source, own in _sources(child, later, None, rule, False):
                yield f"{name}/{path}", source, {row: weights[at] * own[0] for row, weights in schedule}
    elif (indexed := node.as_index()) and not varies(indexed):
        yield from _sources(indexed, later, shuffle, rule)
    else:
        raise TypeError(
            f"bucket cannot follow {node.label()} here. It needs records that keep their numbers, or a mix of such "
            "sources, with only shuffle, repeat_each and steps that change each row after them. Do that step before "
            "the shuffle, or write the stream down with .cache(folder)"
        )
