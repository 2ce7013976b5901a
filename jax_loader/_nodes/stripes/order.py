"""A permutation of stored blocks of any sizes, and of the records in each few of them. The order is frozen."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._plan.permutation import Keys, Stripes, blocks_in_a_window, permute, permute_windows, unpermute
from jax_loader._state.cursor import digest
from jax_loader._storage.arrays import bounds_of

_MOST_BLOCKS = 1 << 20  # Each epoch makes a table of them.
_UNSTRIPED = Stripes(1, 1)


class _Epoch(NamedTuple):
    """The blocks end to end, in one epoch's order. A *place* is a record's number in that sequence."""

    bounds: Indices  # Of the blocks as they are stored.
    blocks: Indices  # The block in each slot.
    slots: Indices  # The slot of each block.
    starts: Indices  # The first place of each slot.
    shares: Indices  # The first place of each stripe.
    windows: Indices  # The first place of each window, within which records are shuffled.


class BlockOrder:
    """Block `i` holds the records from `bounds[i]` up to `bounds[i + 1]`."""

    def __init__(self, bounds: Indices) -> None:
        bounds = np.unique(bounds)
        self.bounds = np.union1d(bounds[:: -(-len(bounds) // _MOST_BLOCKS)], bounds[-1])
        self.digest = digest(self.bounds)
        self._epoch = functools.lru_cache(4)(self._laid_out)

    def __reduce__(self) -> tuple[type, tuple[Indices]]:
        return BlockOrder, (self.bounds,)

    @property
    def block(self) -> int:
        """The records in an average block."""
        return int(self.bounds[-1]) // max(1, len(self.bounds) - 1)

    def permuted(
        self, index: Indices, epochs: Indices, records: range, stripes: Stripes | None, keys: Keys, *, inverse: bool
    ) -> Indices:
        """A permutation of some of the records, which it counts from the first of them."""
        stripes, moved = stripes or _UNSTRIPED, np.empty_like(index)
        for key in [0] if keys.of_row is None else np.unique(keys.of_row).tolist():
            rows = slice(None) if keys.of_row is None else keys.of_row == key
            words = int(keys.words[0][key]), int(keys.words[1][key])
            # An epoch begins in the row of the batch after that in which the one before it ended.
            first_row = int(epochs[rows][0]) * len(records) % stripes.batch_size
            epoch = self._epoch(words, records, stripes, first_row)
            moved[rows] = (_offsets if inverse else _records)(index[rows], epoch, stripes, first_row, _keys(words))
        return moved

    def _laid_out(self, words: tuple[int, int], records: range, stripes: Stripes, first_row: int) -> _Epoch:
        bounds = np.unique(self.bounds.clip(records.start, records.stop)) - records.start
        blocks = permute(np.arange(len(bounds) - 1), len(bounds) - 1, _keys(words).folded(1))
        starts, each = bounds_of(np.diff(bounds)[blocks]), np.arange(stripes.number)
        shares = bounds_of(stripes.rows_before(first_row + len(records), each) - stripes.rows_before(first_row, each))
        windows = np.union1d(starts[:: blocks_in_a_window(stripes)], shares)
        return _Epoch(bounds, blocks, blocks.argsort(), starts, shares, windows)


def _records(offsets: Indices, epoch: _Epoch, stripes: Stripes, first_row: int, keys: Keys) -> Indices:
    stripe = stripes.of_row(rows := first_row + offsets)
    places = epoch.shares[stripe] + stripes.rows_before(rows, stripe) - stripes.rows_before(first_row, stripe)
    places = _within_windows(_turned(places, stripe, epoch), epoch, keys, permute)
    slots = epoch.starts.searchsorted(places, "right") - 1
    return epoch.bounds[epoch.blocks[slots]] + places - epoch.starts[slots]


def _offsets(records: Indices, epoch: _Epoch, stripes: Stripes, first_row: int, keys: Keys) -> Indices:
    blocks = epoch.bounds.searchsorted(records, "right") - 1
    places = _within_windows(epoch.starts[epoch.slots[blocks]] + records - epoch.bounds[blocks], epoch, keys, unpermute)
    stripe = epoch.shares.searchsorted(places, "right") - 1
    places = _turned(places, stripe, epoch)
    batches, columns = np.divmod(places - epoch.shares[stripe] + stripes.rows_before(first_row, stripe), stripes.width)
    return batches * stripes.batch_size + stripe * stripes.width + columns - first_row


def _turned(places: Indices, stripe: Indices, epoch: _Epoch) -> Indices:
    """Odd stripes run backwards, so the two stripes that share a block read it at the same time."""
    return np.where(stripe % 2, epoch.shares[stripe] + epoch.shares[stripe + 1] - 1 - places, places)


def _within_windows(places: Indices, epoch: _Epoch, keys: Keys, move: object) -> Indices:
    window = epoch.windows.searchsorted(places, "right") - 1
    starts, stops = epoch.windows[window], epoch.windows[window + 1]
    return starts + permute_windows(places - starts, starts, stops - starts, int(epoch.windows[-1]), keys, move)


def _keys(words: tuple[int, int]) -> Keys:
    return Keys((np.array(words[:1], np.uint32), np.array(words[1:], np.uint32)), None)
