"""Walking, naming, copying and drawing a source's graph."""

import copy
from collections.abc import Callable, Iterator, Mapping

from jax_loader._base.columns import Kind
from jax_loader._fingerprint.data import marks_of
from jax_loader._plan.node import Node, cursor_owner, named_inputs
from jax_loader._state.cursor import Outline


def inputs(node: Node) -> list[Node]:
    return [node.upstream] if node.upstream else list(node.children.values())


def walk(node: Node) -> Iterator[Node]:
    yield node
    for inner in inputs(node):
        yield from walk(inner)


def node_name(node: Node) -> str:
    """Its id within its chain: "map", then "map2". Steps of other kinds do not change it."""
    earlier, before = 0, node.upstream
    while before is not None:
        earlier, before = earlier + (before.kind == node.kind), before.upstream
    return f"{node.kind}{earlier + 1}" if earlier else node.kind


def varies(node: Node) -> bool:
    """Whether the record at an offset can differ between epochs."""
    return any(step.traits.reorders for step in walk(node))


def is_random(node: Node) -> bool:
    """Whether a record's values can differ between epochs."""
    return any(step.traits.randomises for step in walk(node))


def has_substitutes(node: Node) -> bool:
    return not any(step.traits.reads_to_plan for step in walk(node))


def classes_of(node: Node) -> tuple[str, ...] | None:
    return node.facts().classes


def outline(node: Node, name: str) -> Outline:
    """The fingerprints that a state stores of this node and all before it."""
    if node.upstream and cursor_owner(node) is not node:
        shared = outline(node.upstream, name)
        steps = *shared.steps, *filter(None, [node.signature()])
        whole = shared.whole and (node.is_stage or node.traits.permutes)
        order = shared.order if node.is_stage else (*shared.order, node.signature())
        return shared._replace(steps=steps, marks=marks_of(node.user_code, shared.marks), order=order, whole=whole)
    named, order = named_inputs(node), (node.kind if node.traits.adapts else node.signature(),)
    children = tuple(map(outline, named.values(), named))
    return Outline(
        name, (node.signature(),), node.identity(), children, marks_of(node.user_code), order, node.indexed, not named
    )


def with_upstream(node: Node, upstream: Node) -> Node:
    """The same step on another input, which is as indexed and as endless as its own."""
    node = copy.copy(node)
    node.upstream = upstream
    return node


def with_leaves(node: Node, replace: Callable[[Node], Node]) -> Node:
    """A copy of the graph, with `replace(leaf)` for each node that has no input."""
    if node.upstream:
        return with_upstream(node, with_leaves(node.upstream, replace))
    if not node.children:
        return replace(node)
    node = copy.copy(node)
    node.children = {name: with_leaves(child, replace) for name, child in node.children.items()}
    return node


def by_name(children: Mapping[str, Node], action: str) -> dict[str, Node]:
    """Sorted, so that the order of the user's dict changes nothing."""
    if not children:
        raise ValueError(f"{action} needs at least one source")
    for name in children:
        if not isinstance(name, str) or not name or "/" in name:
            raise ValueError(f"{action}'s names must be strings, not empty and without '/', not {name!r}")
    return dict(sorted(children.items()))


def common_fields(node: Node) -> Mapping[str, Kind] | None:
    """The fields of a node whose rows come from one child or another."""
    fields: dict[str, Kind] = {}
    for child in node.children.values():
        if (own := child.fields()) is None:
            return None
        fields.update(own)
    return fields


def steps(node: Node, path: str = "", depth: int = 0) -> Iterator[tuple[int, str, Node]]:
    """(depth, node id, node) for each step, in the order in which records pass through them."""
    if node.upstream:
        yield from steps(node.upstream, path, depth)
    if node.traits.striped:
        yield from steps(inputs(node)[0], path, depth)
    else:
        for name, child in node.children.items():
            yield from steps(child, f"{path}{name}/", depth + 1)
    yield depth, path + node_name(node), node


def draw(node: Node) -> str:
    lines = [("  " * depth + ("-> " if inputs(step) else "") + step.label(), id_) for depth, id_, step in steps(node)]
    width = max(len(text) for text, _ in lines)
    return "\n".join(f"{text:<{width}}  # {node_id}" for text, node_id in lines)
