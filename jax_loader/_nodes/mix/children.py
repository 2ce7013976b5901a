"""Moves and locates all the indexed children of a mixture at once, since NumPy's cost is mostly by the call."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._nodes.shuffle import Shuffle
from jax_loader._plan.many_permutations import permute_each
from jax_loader._plan.node import Node, scoped_inputs
from jax_loader._plan.permutation import Keys
from jax_loader._plan.rows import Interleaved, RowRange, Rows
from jax_loader._plan.scope import Scope
from jax_loader._plan.stage import Stage, Staged, split_stages
from jax_loader._state.cursor import Cursor
from jax_loader._state.keys import fold, split_words

Locate = Callable[[Indices, Indices, int], Rows]


def child_scopes(mix: Node, scope: Scope, heir: int) -> list[tuple[Node, Scope]]:
    """Child number `heir` was the whole source when its run began, and keeps the keys that it had then."""
    inputs = scoped_inputs(mix, scope)
    if heir >= 0:
        inputs[heir] = inputs[heir][0], inputs[heir][1]._replace(keyed=scope.key_path)
    return inputs


class Children:
    """A mixture's children under one scope."""

    def __init__(self, mix: Node, scope: Scope, heir: int) -> None:
        self._inputs = child_scopes(mix, scope, heir)
        self._lengths = [child.length() or 0 if child.indexed else 0 for child, _ in self._inputs]
        self._routes = [_route(child) for child, _ in self._inputs]
        pairs = zip(self._routes, self._inputs, strict=True)
        self._keys = np.array([it.key(inner) if it else (0, 0) for (_, it), (_, inner) in pairs], np.uint32).T
        self._shuffled = np.array([shuffle is not None for _, shuffle in self._routes])
        self._sizes = np.maximum(self._lengths, 1)

    def take(self, cursors: Sequence[Cursor], shares: Sequence[int]) -> tuple[Locate, tuple[Cursor, ...]]:
        """Moves each child by its share. The function finds the rows of some children, counted from those cursors."""
        after, streams = list(cursors), {}
        for at, (cursor, share, length) in enumerate(zip(cursors, shares, self._lengths, strict=True)):
            if share and length and not cursor.extra:
                epochs, offset = divmod(cursor.offset + share, length)
                after[at] = Cursor(cursor.epoch + epochs, offset)
            elif share:
                child, scope = self._inputs[at]
                streams[at], after[at] = child.cycle(scope, cursor, share)

        def alone(at: int) -> RowRange:
            child, scope = self._inputs[at]
            return streams.get(at) or child.cycle(scope, cursors[at], shares[at])[0]

        def locate(which: Indices, given: Indices, attempt: int) -> Rows:
            order = np.argsort(which, kind="stable")
            which, given = which[order], given[order]
            used, starts, counts = np.unique(which, return_index=True, return_counts=True)
            before = [cursors[at] for at in used.tolist()]
            epochs, offsets = np.array([[it.epoch for it in before], [it.offset for it in before]]).repeat(counts, 1)
            passed, offsets = np.divmod(offsets + given, self._sizes[which])
            records = self._shuffled_records(which, epochs := epochs + passed, offsets)
            parts = []
            for at, own in zip(used.tolist(), map(slice, starts.tolist(), (starts + counts).tolist()), strict=True):
                (stages, shuffle), (child, scope) = self._routes[at], self._inputs[at]
                if attempt or at in streams:
                    rows = alone(at).at(given[own], attempt)
                elif shuffle:
                    rows = shuffle.upstream.locate(scope, epochs[own], records[own])
                    for stage in stages:
                        rows = Staged(stage, scope, rows, epochs[own], offsets[own])
                else:
                    rows = child.locate(scope, epochs[own], offsets[own])
                parts.append((order[own], rows))
            return Interleaved(parts, len(order))

        return locate, tuple(after)

    def _shuffled_records(self, which: Indices, epochs: Indices, offsets: Indices) -> Indices:
        records = offsets.copy()
        if (own := np.flatnonzero(self._shuffled[which])).size:
            which, epochs = which[own], epochs[own]
            new = np.append(True, (which[1:] != which[:-1]) | (epochs[1:] != epochs[:-1]))
            keys = Keys(fold(tuple(self._keys[:, which[new]]), split_words(epochs[new])), new.cumsum() - 1)
            records[own] = permute_each(offsets[own], self._sizes[which], keys)
        return records


def _route(node: Node) -> tuple[list[Stage], Shuffle | None]:
    """The plain shuffle that a chain ends in, but for some stages, which are listed first to last."""
    stages, node = split_stages(node)
    return stages, cast(Shuffle, node) if node.traits.permutes and node.traits.traceable else None
