"""Reading single records outside a loader."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from jax_loader._base.columns import Columns, Kind, Record, flat_columns, is_files, kind_of
from jax_loader._base.errors import RecordError
from jax_loader._plan.indexed import index_length, locate_records
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._plan.user_code import own_records

T = TypeVar("T")
_PROBES = 64


def length_of(node: Node) -> int | None:
    """Rows in every epoch, even if that takes a pass."""
    return (node.as_index() or node).length() if (length := node.length()) is None else length


def known_length(node: Node) -> int:
    if (length := length_of(node)) is None:
        raise TypeError(
            "This source is a stream of unknown length. Give it a length with .take(n), or index it with .cache(folder)"
        )
    return length


def records_of(node: Node) -> Iterator[Record]:
    with Runtime(1) as runtime:
        cursor = node.start(scope := Scope(runtime))
        while cursor.epoch == 0 and node.length() != 0:
            span, cursor = node.take(scope, cursor, min(cursor.offset + 1, 256))
            yield from own_records(span.whole().read(None), span.size)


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
    return _kinds(first_record(node))


def flat_fields_of(node: Node) -> Mapping[str, Kind]:
    """As `fields_of`, with the fields inside any that hold dicts."""
    known = node.fields()
    if known is not None and "object" not in known.values():
        return known
    found = _kinds(flat_columns(first_record(node)))
    return found | {name: kind for name, kind in (known or {}).items() if kind != "object"}


def first_record(node: Node) -> Columns:
    with Runtime(1) as runtime:
        return first_good_row({Scope(runtime): node}, lambda rows: rows[0].read(None))


def _kinds(columns: Columns) -> dict[str, Kind]:
    return {name: "bytes" if is_files(column[0]) else kind_of(column[0]) for name, column in columns.items()}


def first_good_row(nodes: Mapping[Scope, Node], read: Callable[[list[Rows]], T]) -> T:
    """`read` of a row from each node, for the first place where it raises no `RecordError`."""
    cursors, failures = [node.start(scope) for scope, node in nodes.items()], []
    for _ in range(_PROBES):
        taken = [node.take(scope, cursor, 1) for (scope, node), cursor in zip(nodes.items(), cursors, strict=True)]
        cursors = [cursor for _, cursor in taken]
        try:
            return read([span.whole() for span, _ in taken])
        except RecordError as error:
            failures.append(error)
    raise failures[0]
