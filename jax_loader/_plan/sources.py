"""The sources of a graph: its chains that have no named inputs with cursors of their own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from jax_loader._plan.node import Node, Stream, named_inputs
from jax_loader._plan.scope import Scope
from jax_loader._plan.stage import split_stages
from jax_loader._state.cursor import Cursor


class Placed(NamedTuple):
    node: Node
    scope: Scope
    cursor: Cursor


def source_paths(node: Node, path: str = "") -> list[str]:
    if node.traits.striped:
        return source_paths(next(iter(node.children.values())), path)
    inputs = {} if node.indexed else named_inputs(node)
    return [own for name, child in inputs.items() for own in source_paths(child, path + name + "/" * bool(name))] or [
        path
    ]


def placed_inputs(at: Placed) -> list[Placed]:
    """The inputs that have cursors of their own."""
    owner = split_stages(at.node)[1]
    if owner.indexed or not isinstance(owner, Stream):
        return []
    inputs = named_inputs(owner).values()
    return list(map(Placed, inputs, owner.input_scopes(at.scope, at.cursor), at.cursor.children))


def placed_steps(at: Placed) -> Iterator[Placed]:
    """The chain and all its inputs, each with its cursor."""
    yield at
    for inner in placed_inputs(at):
        yield from placed_steps(inner)


def placed_sources(at: Placed) -> list[Placed]:
    return [own for own in placed_steps(at) if not placed_inputs(own)]
