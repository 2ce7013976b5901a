"""A source's graph as text."""

from __future__ import annotations

from collections.abc import Iterator

from jax_loader._plan.node import Node


def steps(node: Node, path: str = "", depth: int = 0) -> Iterator[tuple[int, str, Node]]:
    """(depth, node id, node) for each step, in the order in which records pass through them."""
    if node.upstream:
        yield from steps(node.upstream, path, depth)
    for name, child in node.children.items():
        yield from steps(child, f"{path}{name}/", depth + 1)
    yield depth, path + node.name(), node


def draw(node: Node) -> str:
    lines = [("  " * depth + ("-> " if step.inputs() else "") + step.label(), id_) for depth, id_, step in steps(node)]
    width = max(len(text) for text, _ in lines)
    return "\n".join(f"{text:<{width}}  # {node_id}" for text, node_id in lines)
