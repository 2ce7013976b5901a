"""From a record to the places at which it comes, by inverting each step that can be inverted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import Origin
from jax_loader._plan.graph import inputs, steps, varies
from jax_loader._plan.growth import Growth
from jax_loader._plan.indexed import Indexed, locate_records
from jax_loader._plan.node import Node
from jax_loader._plan.rows import flat_origins
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._plan.stage import split_stages

_AT_ONCE = 1 << 14


def offsets_in_epoch(node: Node, scope: Scope, growth: Growth, epoch: int, records: Indices) -> Indices:
    """Where records come in an epoch of a chain that ends in shuffles. They are numbered as before those."""
    top = cast(Indexed, split_stages(node)[1])
    if not records.size or not varies(top):
        return records
    inner = offsets_in_epoch(cast(Node, top.upstream), scope, Growth(), epoch, records)
    return cast(Indices, top.places_of(scope, growth, epoch, inner))


def records_named(node: Node, origins: Sequence[Origin]) -> dict[str, Indices]:
    """By the path of each leaf of an indexed chain, the records of it that these origins name."""
    leaves = {id_[: id_.rfind("/") + 1]: step for _, id_, step in steps(node) if not inputs(step)}
    named: dict[str, list[int]] = {}
    with Runtime(1) as runtime:
        for origin in origins:
            path = max((it for it in leaves if f"/{origin.source}/".endswith(f"/{it}")), key=len, default=None)
            known = path is not None and 0 <= origin.index < (leaves[path].length() or 0)
            if path is None or not known or origin.key not in (None, _key(leaves[path], runtime, origin.index)):
                raise ValueError(f"{origin} is not a record of this source")
            named.setdefault(path, []).append(origin.index)
    return {path: np.array(own) for path, own in named.items()}


def _key(leaf: Node, runtime: Runtime, record: int) -> str | None:
    return flat_origins(locate_records(leaf, Scope(runtime), np.array([record])).origins())[0].key


class Finder:
    """Finds the rows of an indexed chain that come from some records, given as by `records_named`."""

    def __init__(self, scope: Scope, records: Mapping[str, Indices]) -> None:
        self._scope, self._records = scope, records
        self._fixed: dict[tuple[int, str], Indices] = {}

    def rows(self, node: Node, growth: Growth = Growth(), epoch: int = 0, scope: Scope | None = None) -> Indices:  # noqa: B008
        top, scope = cast(Indexed, split_stages(node)[1]), scope or self._scope
        if (found := self._fixed.get((id(top), scope.path))) is None:
            found = self._inverted(top, growth, epoch, scope)
            if not varies(top):
                self._fixed[id(top), scope.path] = found
        return found

    def _inverted(self, top: Indexed, growth: Growth, epoch: int, scope: Scope) -> Indices:
        if top.upstream:
            inner = self.rows(top.upstream, Growth(), epoch, scope)
            found = top.places_of(scope, growth, epoch, inner) if inner.size else inner
            return self._scanned(top, epoch, scope) if found is None else found
        if not top.children:
            return self._records.get(scope.path.removeprefix(self._scope.path), np.arange(0))
        parts, start = [], 0
        for name, child in top.children.items():
            parts.append(start + self.rows(child, Growth(), epoch, scope.child(name)))
            start += (child.length() or 0) * top.traits.selects  # End to end, or else side by side.
        return np.unique(np.concatenate(parts))

    def _scanned(self, top: Indexed, epoch: int, scope: Scope) -> Indices:
        wanted = {(self._scope.path + path, at) for path, own in self._records.items() for at in own.tolist()}
        found = [np.arange(0)]
        for start in range(0, top.length(), _AT_ONCE):
            offsets = np.arange(start, min(top.length(), start + _AT_ONCE))
            rows = top.locate(scope, np.full_like(offsets, epoch), offsets).origins()
            has = [
                any({(it.source + "/", it.index), ("", it.index)} & wanted for it in flat_origins([row]))
                for row in rows
            ]
            found.append(offsets[has])
        return np.concatenate(found)
