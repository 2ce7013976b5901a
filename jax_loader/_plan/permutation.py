"""Keyed permutations that are computed, not stored. Their order is frozen.

Only 32-bit words meet the key, so NumPy and JAX give the same order.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_loader._state.keys import Words, fold

MOST_RECORDS = 2**48
SORTED_UP_TO = 256  # A Feistel network on a few bits is far from uniform.
_ROUNDS = 8
_ROUND_NUMBERS = np.arange(_ROUNDS, dtype=np.uint32)[:, None]
_BLOCKS_IN_A_WINDOW = 8


class Keys(NamedTuple):
    """A few keys, and which of them each row uses."""

    words: Words  # Two arrays of shape (keys,).
    of_row: Any  # `None` if there is one key.

    def folded(self, purpose: int) -> Keys:
        return Keys(fold(self.words, (1, purpose)), self.of_row)

    def by_row(self, values: Any) -> Any:
        return values if self.of_row is None else values[..., self.of_row]


def permute(index: Any, size: int, keys: Keys) -> Any:
    """Where each `index` goes in a permutation of `range(size)`. NumPy indices are `int64`; JAX's are `int32`."""
    xp: Any = jnp if isinstance(index, jax.Array) else np
    if size <= SORTED_UP_TO:
        high, low = (word[:, None] for word in keys.words)
        order = xp.argsort(fold((high, low), (0, np.arange(size, dtype=np.uint32)))[0], axis=1, stable=True)
        return order[0 if keys.of_row is None else keys.of_row, index].astype(index.dtype)
    bits = low_bits(size)
    left, right = permute_halves((index >> bits).astype(np.uint32), (index & 2**bits - 1).astype(np.uint32), size, keys)
    return left.astype(index.dtype) << bits | right.astype(index.dtype)


def unpermute(moved: Any, size: int, keys: Keys) -> Any:
    """The inverse of `permute`. NumPy only."""
    if size <= SORTED_UP_TO:
        high, low = (word[:, None] for word in keys.words)
        order = np.argsort(fold((high, low), (0, np.arange(size, dtype=np.uint32)))[0], axis=1, stable=True)
        return order.argsort(1)[0 if keys.of_row is None else keys.of_row, moved].astype(moved.dtype)
    bits, round_keys = low_bits(size), _round_keys(keys)
    lefts, mask = np.uint32(((size - 1) >> bits) + 1), np.uint32((1 << bits) - 1)
    index, rows = moved.copy(), np.arange(len(moved))
    while rows.size:
        own = round_keys if keys.of_row is None else round_keys[:, rows]
        left, right = (index[rows] >> bits).astype(np.uint32), (index[rows] & int(mask)).astype(np.uint32)
        for at in range(_ROUNDS - 2, -1, -2):
            right = (right - _scramble(left ^ own[at + 1])) & mask
            left = (left + lefts - (_scramble(right ^ own[at]) >> 1) % lefts) % lefts
        index[rows] = left.astype(np.int64) << bits | right
        rows = rows[index[rows] >= size]
    return index


def low_bits(size: int) -> int:
    return (size - 1).bit_length() // 2


def permute_halves(left: Any, right: Any, size: Any, keys: Keys, bits: Any = None) -> tuple[Any, Any]:
    """A Feistel network on `left << low_bits(size) | right`. The few results past `size` go through it again.

    With `bits`, it and `size` are arrays with an entry for each row.
    """
    bits = low_bits(size) if bits is None else bits
    shape = tuple(map(np.uint32, ((size - 1) >> bits, (size - 1) & (1 << bits) - 1, (1 << bits) - 1)))
    round_keys = _round_keys(keys)

    def network(left: Any, right: Any, round_keys: Any, shape: Any = shape) -> tuple[Any, Any]:
        last_left, _, mask = shape
        for at in range(0, _ROUNDS, 2):
            left = (left + (_scramble(right ^ round_keys[at]) >> 1)) % (last_left + np.uint32(1))
            right = (right + _scramble(left ^ round_keys[at + 1])) & mask
        return left, right

    def outside(halves: tuple[Any, Any]) -> Any:
        return (halves[0] == shape[0]) & (halves[1] > shape[1])

    def walk(halves: tuple[Any, Any]) -> tuple[Any, Any]:
        again, moved = outside(halves), network(*halves, round_keys)
        return jnp.where(again, moved[0], halves[0]), jnp.where(again, moved[1], halves[1])

    left, right = network(left, right, round_keys)
    if isinstance(left, jax.Array):
        return jax.lax.while_loop(lambda halves: outside(halves).any(), walk, (left, right))
    while (rows := np.flatnonzero(outside((left, right)))).size:
        own_keys = round_keys if keys.of_row is None else round_keys[:, rows]
        left[rows], right[rows] = network(
            left[rows], right[rows], own_keys, [it[rows] if it.ndim else it for it in shape]
        )
    return left, right


def _round_keys(keys: Keys) -> Any:
    if keys.of_row is None and all(type(word) is np.ndarray and word.size == 1 for word in keys.words):
        return _round_keys_of_one(keys.words[0].item(), keys.words[1].item())
    return keys.by_row(fold(keys.words, (0, _ROUND_NUMBERS))[0])


@functools.lru_cache(maxsize=1024)  # A key lasts an epoch, and deriving these takes over 100 calls of NumPy.
def _round_keys_of_one(high: int, low: int) -> np.ndarray:
    return fold((high, low), (0, _ROUND_NUMBERS))[0]


def _scramble(word: Any) -> Any:
    """MurmurHash3's 32-bit finaliser."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16


def permute_blocks(index: Any, size: int, block: int, keys: Keys, *, inverse: bool = False) -> Any:
    """Shuffles blocks of neighbouring records, then the rows in each window of a few blocks. NumPy only."""
    window, move = block * _BLOCKS_IN_A_WINDOW, unpermute if inverse else permute
    if size <= window:
        return move(index, size, keys)
    windows, within = np.divmod(_return_blocks(index, size, block, keys) if inverse else index, window)
    within = permute_windows(within, windows, np.minimum(window, size - windows * window), size, keys, move)
    return windows * window + within if inverse else _move_blocks(windows * window + within, size, block, keys)


class Stripes(NamedTuple):
    """Every batch of `batch_size` rows is cut into `number` equal runs."""

    number: int
    batch_size: int

    @property
    def width(self) -> int:
        return self.batch_size // self.number

    def of_row(self, rows: Any) -> Any:
        """The stripe of each of a stream's rows."""
        return rows % self.batch_size // self.width

    def rows_before(self, rows: Any, stripe: Any) -> Any:
        """How many of a stream's first `rows` lie in a stripe."""
        batches, rest = divmod(rows, self.batch_size)
        return batches * self.width + np.clip(rest - stripe * self.width, 0, self.width)


def blocks_in_a_window(stripes: Stripes | None) -> int:
    return -(-_BLOCKS_IN_A_WINDOW // (stripes.number if stripes else 1))


def permute_stripes(
    index: Any, epochs: Any, size: int, block: int, stripes: Stripes, keys: Keys, *, inverse: bool = False
) -> Any:
    """Shuffles blocks and deals an equal share to each stripe, which then shuffles its own windows. NumPy only."""
    (number, batch), move = stripes, unpermute if inverse else permute
    if size < batch or size <= block:
        return move(index, size, keys)
    # An epoch begins in the row of the batch after that in which the one before it ended.
    first_row, width = epochs % batch * (size % batch), batch // number
    share, window = size // batch * width, block * blocks_in_a_window(stripes)
    if inverse:
        places = _return_blocks(index, size, block, keys)
    else:
        stripe, column = np.divmod((first_row + index) % batch, width)
        places = np.where(index < share * number, stripe * share + index // batch * width + column, index)
    # A window is whole blocks, cut at the ends of its stripe's share. They are counted as if the short one were full.
    short_start, lacking, stripe = _short_start(size, block, keys), block - size % block, places // share
    edges = (places + lacking * (places >= short_start + block - lacking)) // window * window + [[0], [window]]
    starts, stops = np.clip(edges - lacking * (edges > short_start), stripe * share, (stripe + 1) * share)
    # The records left over, fewer than a batch, are one more window.
    left_over = stripe >= number
    starts[left_over], stops[left_over] = share * number, size
    places = starts + permute_windows(places - starts, starts, stops - starts, size, keys, move)
    if not inverse:
        return _move_blocks(places, size, block, keys)
    row, column = np.divmod(places - stripe * share, width)
    return np.where(left_over, places, row * batch + (stripe * width + column - first_row) % batch)


def permute_windows(within: Any, windows: Any, extents: Any, size: int, keys: Keys, move: Any) -> Any:
    """Where `move` takes each row in its window, which has a number below `size` and `extents` rows."""
    key_of_row = np.zeros_like(within) if keys.of_row is None else keys.of_row
    mixed = np.empty_like(within)
    for extent in np.unique(extents).tolist():
        rows = extents == extent
        pairs, of_row = np.unique(key_of_row[rows] * size + windows[rows], return_inverse=True)
        key, number = np.divmod(pairs, size)
        counter = 2 + (number >> 32).astype(np.uint32), number.astype(np.uint32)
        words = fold((keys.words[0][key], keys.words[1][key]), counter)
        mixed[rows] = move(within[rows], extent, Keys(words, of_row))
    return mixed


def _short_start(size: int, block: int, keys: Keys) -> Any:
    """The short last block takes a random slot among the whole ones."""
    return keys.by_row(keys.folded(0).words[0]).astype(np.int64) % (size // block + 1) * block


def _move_blocks(mixed: Any, size: int, block: int, keys: Keys) -> Any:
    (whole, short), short_start = divmod(size, block), _short_start(size, block, keys)
    in_short = (mixed >= short_start) & (mixed < short_start + short)
    slot, rest = np.divmod(np.where(in_short, 0, np.where(mixed < short_start, mixed, mixed - short)), block)
    return np.where(in_short, whole * block + mixed - short_start, permute(slot, whole, keys.folded(1)) * block + rest)


def _return_blocks(records: Any, size: int, block: int, keys: Keys) -> Any:
    """The inverse of `_move_blocks`."""
    (whole, short), short_start = divmod(size, block), _short_start(size, block, keys)
    in_short, (slot, rest) = records >= whole * block, np.divmod(records, block)
    mixed = unpermute(np.where(in_short, 0, slot), whole, keys.folded(1)) * block + rest
    return np.where(in_short, short_start + rest, mixed + short * (mixed >= short_start))
