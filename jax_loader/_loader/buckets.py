"""Matches the batch sizes and transforms that `compiled` is given to a source's buckets."""

import contextlib
from collections.abc import Hashable, Mapping
from typing import Any

from jax_loader._nodes.buckets.table import bucket_key
from jax_loader._plan.buckets.node import Bucketing, bucketing_of
from jax_loader._plan.graph import walk
from jax_loader._plan.node import Node


def check_buckets_come_last(root: Node) -> None:
    if not bucketing_of(root) and any(isinstance(step, Bucketing) for step in walk(root)):
        raise ValueError(
            "bucket chooses whole batches, so only steps that change each row, such as map and pad, may follow it. "
            "Put mix, filter, repeat_each and the like before it"
        )


def by_key(name: str, given: Mapping[Any, Any], root: Node) -> dict[int, Any]:
    """An argument that has an entry for each bucket, by the keys of those that hold records."""
    if not (buckets := bucketing_of(root)):
        raise TypeError(f"{name} is a dict by bucket, and this source has no buckets. End it with .bucket(by, edges)")
    found = {bucket_key(value): entry for value, entry in given.items()}
    if buckets.edges and found.keys() - set(map(bucket_key, buckets.edges)):
        raise ValueError(f"{name} names the buckets {list(given)}, but their edges are {list(buckets.edges)}")
    if lacking := [key for key in buckets.keys if key not in found]:
        values = [buckets.values()[key] for key in lacking]
        raise ValueError(f"{name} has no entry for the buckets {values!r:.500}. Add them, or .filter their records out")
    return {key: found[key] for key in buckets.keys}


def in_order(root: Node) -> dict[int | None, Hashable]:
    """Each bucket's value by its key, least first. A source without buckets has one, `None`."""
    values: list[Any] = list(buckets.values().items()) if (buckets := bucketing_of(root)) else [(None, None)]
    with contextlib.suppress(TypeError):  # Text and numbers have no order between them.
        values = sorted(values, key=lambda item: item[1])
    return dict(values)


def padded_widths(root: Node) -> dict[int | None, int]:
    """Where `pad(buckets=...)` has a width for each of `bucket`'s edges: those widths, by the buckets' keys."""
    buckets, widths = bucketing_of(root), root.buckets.widths if root.buckets else ()
    found = {bucket_key(width): width for width in widths}
    return {key: found[key] for key in buckets.keys} if buckets and found.keys() >= set(buckets.keys) else {}
