"""Reading single records outside a loader."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from jax_loader._base.columns import Kind, Record, kind_of
from jax_loader._base.errors import RecordError
from jax_loader._plan.indexed import locate_records
from jax_loader._plan.node import Node
from jax_loader._plan.reorder import index_length
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._read.user_code import own_records

PROBES = 64


def known_length(node: Node) -> int:
    if (length := node.length()) is None:
        raise TypeError(
            "This source is a stream of unknown length. Give it one with .take(n), or index it with .cache(folder)"
        )
    return length


def records_of(node: Node) -> Iterator[Record]:
    with Runtime(1) as runtime:
        cursor = node.start(scope := Scope(runtime))
        while cursor.epoch == 0 and node.length() != 0:
            stretch, cursor = node.take(scope, cursor, min(cursor.offset + 1, 256))
            yield from own_records(stretch.whole().read(None), stretch.size)


def record_at(node: Node, index: int) -> Record:
    length = index_length(node, "Indexing")
    if not -length <= index < length:
        raise IndexError(f"There is no record {index} in a source of {length:,}")
    with Runtime(1) as runtime:
        return own_records(locate_records(node, Scope(runtime), np.array([index % length])).read(None), 1)[0]


def fields_of(node: Node) -> Mapping[str, Kind]:
    """The fields: as the graph states them, or else those of the first record that can be read."""
    if (known := node.fields()) is not None:
        return known
    with Runtime(1) as runtime:
        scope, failure = Scope(runtime), None
        cursor = node.start(scope)
        for _ in range(min(PROBES, node.length() or PROBES)):
            stretch, cursor = node.take(scope, cursor, 1)
            try:
                return {name: kind_of(column[0]) for name, column in stretch.whole().read(None).items()}
            except RecordError as error:
                failure = failure or error
    assert failure is not None
    raise failure
