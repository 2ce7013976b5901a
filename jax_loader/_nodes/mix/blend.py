"""What a mixture's cursor remembers, beside its children's places."""

from __future__ import annotations

import functools
import struct
from typing import NamedTuple

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._nodes.mix.quotas import QuotaTree, RunQuotas, quotas

_TAIL, _GHOST = struct.Struct("<IiI"), struct.Struct("<Id")


class Blend(NamedTuple):
    since: int  # The row at which these weights came into force.
    edited: int  # The row at which a user last changed weights or children. What came before cannot be worked out.
    weights: tuple[float, ...]
    # The rest is stored only where it is used.
    frozen: bool = False  # These weights hold, whatever the schedule, until a later `pack` has used up its window.
    heir: int = -1  # The child that was the whole source when the run began.
    turns: int = 0  # A digest of the schedule's changes within such a window.
    ghosts: tuple[tuple[int, float], ...] = ()  # While frozen: each lost child's slot in the turns, and its weight.

    def pack(self) -> bytes:
        head = struct.pack(f"<2Q{len(self.weights)}d", self.since, self.edited, *self.weights)
        if self[3:] == (False, -1, 0, ()):
            return head
        return b"".join([head, _TAIL.pack(*self[3:6]), *(_GHOST.pack(*ghost) for ghost in self.ghosts)])

    @staticmethod
    def of(extra: bytes, children: int) -> Blend:
        """Raises `struct.error` for words that are not one."""
        since, edited, *weights = struct.unpack_from(f"<2Q{children}d", extra)
        if not (tail := extra[16 + 8 * children :]):
            return Blend(since, edited, tuple(weights))
        frozen, heir, turns = _TAIL.unpack_from(tail)
        ghosts = tuple(_GHOST.iter_unpack(tail[_TAIL.size :]))
        return Blend(since, edited, tuple(weights), bool(frozen), heir, turns, ghosts)

    def is_valid(self, row: int) -> bool:
        weights = [*self.weights, *(weight for _, weight in self.ghosts)]
        in_range = -1 <= self.heir < len(self.weights) and all(slot < len(weights) for slot, _ in self.ghosts)
        return in_range and self.edited <= self.since <= row and all(0 <= it <= 1 for it in weights) and any(weights)

    def slots(self) -> tuple[tuple[int, float], ...]:
        """The child and the weight of each slot in the turns. A ghost's child is -1."""
        slots = list(enumerate(self.weights))
        for slot, weight in self.ghosts:
            slots.insert(slot, (-1, weight))
        return tuple(slots)

    def quotas(self, run: int) -> QuotaTree | RunQuotas | _WithGhosts:
        return _with_ghosts(self.slots(), run) if self.ghosts else quotas(self.weights, run)


class _WithGhosts:
    """The same turns as before some children were lost. Theirs go to the child -1."""

    def __init__(self, slots: tuple[tuple[int, float], ...], run: int) -> None:
        self._children = np.array([child for child, _ in slots])
        self._tree = quotas(tuple(weight for _, weight in slots), run)

    def shares(self, start: int, stop: int) -> list[int]:
        return [
            share for share, child in zip(self._tree.shares(start, stop), self._children, strict=True) if child >= 0
        ]

    def assign(self, first: int, rows: Indices) -> tuple[Indices, Indices]:
        slots, given = self._tree.assign(first, rows)
        return self._children[slots], given


_with_ghosts = functools.lru_cache(maxsize=8)(_WithGhosts)
