"""The order of an epoch during which records were added at the end of an indexed source.

The rows that were still to come keep their order, and the added ones are spread evenly among them. Later epochs are
shuffled whole. The source's cursor holds a `Growth` from then on.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._plan.node import Node
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor, Outline
from jax_loader._state.table import Saved

_HEAD, _ADDITION = struct.Struct("<2Q"), struct.Struct("<4Q")


class Extent(NamedTuple):
    """How much of a source there once was."""

    records: int  # In all its leaves.
    joined: bool = True  # Whether its `concat` was there already, if it has one.

    @classmethod
    def of(cls, row: Saved | Outline) -> Extent:
        own = sum(cls.of(child).records for child in row.children) if row.children else row.identity.records
        return cls(own, bool(row.children))


class Addition(NamedTuple):
    records: int  # Those of the leaves before it.
    length: int  # The rows of an epoch before it.
    epoch: int  # The last in which the added rows are shuffled apart from the others.
    offset: int = 0  # From here on, they come.


class Growth(NamedTuple):
    shortfall: int = 0  # The rows that earlier epochs lacked, in all.
    pending: int = 0  # So many of the last additions wait until a later `pack` has used up its window.
    additions: tuple[Addition, ...] = ()

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(extra: bytes) -> Growth:
        if not extra:
            return Growth()
        shortfall, pending = _HEAD.unpack_from(extra)
        return Growth(shortfall, pending, tuple(map(Addition._make, _ADDITION.iter_unpack(extra[_HEAD.size :]))))

    def pack(self) -> bytes:
        return _HEAD.pack(*self[:2]) + b"".join(_ADDITION.pack(*it) for it in self.additions)

    def length(self, node: Node) -> int:
        """That of the node's epochs, without the additions that wait."""
        return self.additions[-self.pending].length if self.pending else node.length() or 0

    def awaiting(self, addition: Addition) -> Growth:
        return Growth(self.shortfall, self.pending + 1, (*self.additions, addition))

    def begun(self, epoch: int, length: int, first_offset: Callable[[int], int]) -> Growth:
        """With the additions that wait in force, from `first_offset(the length before each)` of this epoch on."""
        waiting = self.additions[-self.pending :]
        kept = [it for it in self.additions[: -self.pending] if it.epoch >= epoch]
        begun = [it._replace(epoch=max(it.epoch, epoch), offset=first_offset(it.length)) for it in waiting]
        return Growth(self.shortfall + epoch * (length - waiting[0].length), 0, (*kept, *begun))

    def _stages(self, shuffle: Node) -> list[tuple[Addition | None, int, int | None]]:
        """Newest first: each addition in force, or at last `None`, with the length and the leaves' records after it."""
        after = [*((it.length, it.records) for it in self.additions), (shuffle.length() or 0, None)]
        in_force = [None, *self.additions[: len(self.additions) - self.pending]]
        return [(addition, *own) for addition, own in zip(in_force, after, strict=False)][::-1]

    def records(self, shuffle: Any, scope: Scope, epochs: Indices, offsets: Indices) -> Indices:
        """The shuffle's input at these places."""
        records, rows = offsets.copy(), np.arange(len(offsets))
        for addition, length, extent in self._stages(shuffle):
            whole = epochs[rows] > (addition.epoch if addition else -1)
            if (own := rows[whole]).size:
                records[own] = shuffle.permuted(scope, epochs[own], records[own], range(length), extent)
            rows = rows[~whole]
            if addition and (added := range(addition.length, length)):
                since, left = np.maximum(records[rows] - addition.offset, -1), length - addition.offset
                earlier, through = (_scaled(it.clip(0), len(added), left) for it in (since, since + 1))
                new = through > earlier
                records[rows] -= earlier
                if (own := rows[new]).size:
                    records[own] = added.start + shuffle.permuted(scope, epochs[own], earlier[new], added, extent)
                rows = rows[~new]
        return records

    def offsets(self, shuffle: Any, scope: Scope, epoch: int, records: Indices) -> Indices:
        """The inverse of `records`."""

        def inverted(rows: np.ndarray, among: range, extent: int | None) -> Indices:
            own = records[rows] - among.start
            return cast(Indices, shuffle.permuted(scope, np.full_like(own, epoch), own, among, extent, inverse=True))

        stages, offsets = self._stages(shuffle), np.zeros_like(records)
        apart = list(itertools.takewhile(lambda it: it[0] and epoch <= it[0].epoch, stages))
        _, length, extent = stages[len(apart)]
        if (old := records < length).any():
            offsets[old] = inverted(old, range(length), extent)
        for addition, length, extent in reversed(apart):
            assert addition
            before, start = addition.length, addition.offset
            if (moved := (records < before) & (offsets >= start)).any():
                offsets[moved] = start + _scaled(offsets[moved] - start, length - start, before - start)
            if (new := (records >= before) & (records < length)).any():
                rank = inverted(new, range(before, length), extent)
                offsets[new] = start - _scaled(-rank - 1, length - start, length - before) - 1
        return offsets


def _scaled(values: Indices, factor: int, divisor: int) -> Indices:
    """`values * factor // divisor`, without overflow."""
    wide = values if max(factor, divisor) < 2**31 else values.astype(object)
    return (wide * factor // divisor).astype(np.int64)


def is_growth(extra: bytes, length: int) -> bool:
    """Whether a stored cursor's words are a `Growth` that ends at this length."""
    if len(extra) < _HEAD.size or (len(extra) - _HEAD.size) % _ADDITION.size:
        return False
    _, pending, additions = Growth.of(extra)
    lengths = [1, *(it.length for it in additions), length]
    return lengths == sorted(lengths) and pending <= len(additions) and all(it.offset <= it.length for it in additions)


def epoch_rows(node: Node, cursor: Cursor) -> int:
    """The length of an indexed node's epochs, at this cursor."""
    return Growth.of(cursor.extra).length(node) if cursor.extra else node.length() or 0


def rows_given(node: Node, cursor: Cursor) -> int:
    """All that an indexed node has given before this cursor."""
    return cursor.epoch * epoch_rows(node, cursor) + cursor.offset - Growth.of(cursor.extra).shortfall
