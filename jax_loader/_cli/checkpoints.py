"""Finds loader states in an Orbax checkpoint, without reading the model beside them."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_loader._state.description import describe
from jax_loader._state.table import Leaves

_TREE = "_METADATA"


def saved_trees(path: Path) -> list[Path]:
    """The folders of the pytrees in a checkpoint, or in the newest of a manager's. None if it is something else."""
    if not path.is_dir():
        return []
    if (path / _TREE).exists():
        return [path]
    if (path / "_CHECKPOINT_METADATA").exists():
        return sorted(file.parent for file in path.glob(f"*/{_TREE}"))
    finished = [file.parent for file in path.glob("*/_CHECKPOINT_METADATA") if "-tmp" not in file.parent.suffix]
    return saved_trees(max(finished, key=lambda step: (len(step.name), step.name))) if finished else []


def states_in(folder: Path) -> Iterator[dict[str, Any]]:
    import orbax.checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns that one item is not a whole checkpoint.

    with ocp.PyTreeCheckpointer() as checkpointer:
        stored = checkpointer.metadata(folder.resolve()).item_metadata.tree

        def only_states(node: Any) -> Any:
            return (
                {name: np.zeros(node[name].shape, np.uint32) for name in node} if _is_state(node) else ocp.PLACEHOLDER
            )

        wanted = jax.tree.map(only_states, stored, is_leaf=_is_state)
        if not any(map(_is_state, jax.tree.leaves(wanted, is_leaf=_is_state))):
            return
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), wanted)
        tree = checkpointer.restore(folder.resolve(), args=ocp.args.PyTreeRestore(wanted, restore_args=as_numpy))
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=_is_state):
        if _is_state(node):
            yield {"path": str(folder) + jax.tree_util.keystr(keys), **describe(Leaves(**node))}


def _is_state(node: Any) -> bool:
    return isinstance(node, Mapping) and set(node) == set(Leaves._fields)
