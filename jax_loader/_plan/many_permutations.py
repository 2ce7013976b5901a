"""`permute` for rows of many permutations at once, each with a size and a key of its own. NumPy only."""

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._plan.permutation import SORTED_UP_TO, Keys, permute_halves
from jax_loader._state.keys import fold


def permute_each(index: Indices, sizes: Indices, keys: Keys) -> Indices:
    """Rows that share a key must share a size."""
    moved, small = np.empty_like(index), sizes <= SORTED_UP_TO
    if small.any():
        used, first, of_row = np.unique(keys.of_row[small], return_index=True, return_inverse=True)
        counts = sizes[small][first]
        starts, owner = counts.cumsum() - counts, np.arange(len(used)).repeat(counts)
        items = np.arange(len(owner)) - starts[owner]
        hashes = fold((keys.words[0][used][owner], keys.words[1][used][owner]), (0, items.astype(np.uint32)))[0]
        # One sort does for all: by permutation, then by hash, then by item.
        moved[small] = np.sort(owner << 40 | hashes.astype(np.int64) << 8 | items)[starts[of_row] + index[small]] & 255
    if (large := ~small).any():
        own, size = index[large], sizes[large]
        bits = np.frexp(size - 1)[1].astype(np.int64) // 2
        halves = (own >> bits).astype(np.uint32), (own & (1 << bits) - 1).astype(np.uint32)
        left, right = permute_halves(*halves, size, Keys(keys.words, keys.of_row[large]), bits)
        moved[large] = left.astype(np.int64) << bits | right
    return moved
