"""The order of an epoch during which records were added at the end of an indexed source.

The rows that were still to come keep their order, and the added ones are spread evenly among them. Later epochs are
shuffled whole. The source's cursor holds a `Growth` from then on.
"""

from __future__ import annotations

import functools
import struct
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._plan.node import Node
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor

_HEAD, _STEP = struct.Struct("<3Q"), struct.Struct("<2Q")


class Growth(NamedTuple):
    epoch: int = 0
    shortfall: int = 0  # The rows that earlier epochs lacked, in all.
    pending: int = 0  # If not 0, the earlier length, which holds until a later `pack` has used up its window.
    steps: tuple[tuple[int, int], ...] = ()  # For each addition in `epoch`: the length before it, and its offset.

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(extra: bytes) -> Growth:
        if not extra:
            return Growth()
        epoch, shortfall, pending = _HEAD.unpack_from(extra)
        return Growth(epoch, shortfall, pending, tuple(_STEP.iter_unpack(extra[_HEAD.size :])))

    def pack(self) -> bytes:
        return _HEAD.pack(*self[:3]) + b"".join(_STEP.pack(*step) for step in self.steps)

    def added(self, cursor: Cursor, before: int, after: int, offset: int) -> Growth:
        """With the length going from `before` to `after`, from that offset of the cursor's epoch on."""
        steps = self.steps if self.epoch == cursor.epoch else ()
        return Growth(cursor.epoch, self.shortfall + cursor.epoch * (after - before), 0, (*steps, (before, offset)))

    def records(self, shuffle: Any, scope: Scope, epochs: Indices, offsets: Indices) -> Indices:
        """The shuffle's input at these places."""
        length, changed = self.pending or shuffle.length(), epochs == self.epoch
        records, rows = offsets.copy(), np.flatnonzero(changed)
        if not changed.all():
            records[~changed] = shuffle.permuted(scope, epochs[~changed], offsets[~changed], length)
        for turn, (before, start) in reversed(list(enumerate(self.steps, 1))):
            since = np.maximum(records[rows] - start, -1)
            earlier, through = (_scaled(it.clip(0), length - before, length - start) for it in (since, since + 1))
            new = through > earlier
            records[rows] -= earlier
            if new.any():
                added = shuffle.permuted(scope, epochs[rows[new]], earlier[new], length - before, turn, before)
                records[rows[new]] = before + added
            rows, length = rows[~new], before
        if rows.size:
            records[rows] = shuffle.permuted(scope, epochs[rows], records[rows], length)
        return records

    def offsets(self, shuffle: Any, scope: Scope, epoch: int, records: Indices) -> Indices:
        """The inverse of `records`."""
        steps = self.steps if epoch == self.epoch else ()
        lengths = [*(before for before, _ in steps), self.pending or shuffle.length()]
        offsets, epochs = np.zeros_like(records), np.full_like(records, epoch)
        if (old := records < lengths[0]).any():
            offsets[old] = shuffle.permuted(scope, epochs[old], records[old], lengths[0], inverse=True)
        for turn, ((before, start), length) in enumerate(zip(steps, lengths[1:], strict=True), 1):
            if (moved := (records < before) & (offsets >= start)).any():
                offsets[moved] = start + _scaled(offsets[moved] - start, length - start, before - start)
            if (new := (records >= before) & (records < length)).any():
                rank = shuffle.permuted(
                    scope, epochs[new], records[new] - before, length - before, turn, before, inverse=True
                )
                offsets[new] = start - _scaled(-rank - 1, length - start, length - before) - 1
        return offsets


def _scaled(values: Indices, factor: int, divisor: int) -> Indices:
    """`values * factor // divisor`, without overflow."""
    wide = values if max(factor, divisor) < 2**31 else values.astype(object)
    return (wide * factor // divisor).astype(np.int64)


def is_growth(extra: bytes, length: int) -> bool:
    """Whether a stored cursor's words are a `Growth` that ends at this length."""
    if len(extra) < _HEAD.size or (len(extra) - _HEAD.size) % _STEP.size:
        return False
    growth = Growth.of(extra)
    lengths = [*(before for before, _ in growth.steps), *filter(None, [growth.pending]), length]
    return lengths == sorted(lengths) and all(0 < before < length and at <= before for before, at in growth.steps)


def epoch_rows(node: Node, cursor: Cursor) -> int:
    """The length of an indexed node's epochs, at this cursor."""
    return (Growth.of(cursor.extra).pending if cursor.extra else 0) or node.length() or 0


def rows_given(node: Node, cursor: Cursor) -> int:
    """All that an indexed node has given before this cursor."""
    return cursor.epoch * epoch_rows(node, cursor) + cursor.offset - Growth.of(cursor.extra).shortfall
