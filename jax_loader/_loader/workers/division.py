"""Divides a graph between the training process and its workers.

A step that reads in order to plan, or keeps records or downloads, runs once, in the training process. What it reads
comes from the workers, and later steps go back to them with its rows. In `tokenize().pack().map(f)`, only `pack` stays.
"""

import copy
from collections.abc import Callable

from jax_loader._base.columns import Columns, Indices, Wanted
from jax_loader._plan.batches import Batching
from jax_loader._plan.graph import walk, with_upstream
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.stage import Stage, Staged


class Local(Stage):
    """Its rows are read in the training process, and go to a worker as values."""

    kind = "local"

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        return rows.inner.read(wanted)

    def lengths(self, inner: Rows, field: str) -> Indices | None:
        return inner.lengths(field)


class _Remote(Stage):
    """Its rows are read by workers."""

    kind = "remote"
    lengths = Local.lengths

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        read = rows.scope.runtime.read_rows
        return read(rows.inner, wanted) if read else rows.inner.read(wanted)


def divided(batching: Batching, *, on_gpu: bool) -> Batching:
    """The same batches. For a transform `on_gpu`, workers only read."""
    return batching.remade(list(map(_read_here if on_gpu else _sent, batching.nodes.values())), batching.policy)


def stays(node: Node) -> bool:
    return node.traits.reads_to_plan or node.traits.keeps_records


def _sent(node: Node) -> Node:
    """The node, for rows that are sent to a worker to be read."""
    if not any(map(stays, walk(node))):
        return node
    return _with_inputs(node, _sent) if _is_heavy(node) else Local(_read_here(node))


def _read_here(node: Node) -> Node:
    """The node, for rows whose values the training process needs."""
    if _is_heavy(node) or not any(map(stays, walk(node))):
        return _Remote(_sent(node))
    return _with_inputs(node, _read_here)


def _is_heavy(node: Node) -> bool:
    """The stages that can be traced only choose or rename fields."""
    return isinstance(node, Stage) and not node.traits.traceable and not stays(node)


def _with_inputs(node: Node, change: Callable[[Node], Node]) -> Node:
    if node.upstream:
        return with_upstream(node, change(node.upstream))
    node = copy.copy(node)
    node.children = {name: change(child) for name, child in node.children.items()}
    return node
