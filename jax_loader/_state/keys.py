"""Key derivation. The order of samples rests on it, so it never changes.

A 64-bit value is a pair of 32-bit words, high first. Words may be Python integers, or `uint32` arrays of NumPy or
JAX, and give the same answers.
"""

import functools
import hashlib
from typing import Any, TypeAlias

import jax
import numpy as np

from jax_loader._base.checks import whole_number

Words: TypeAlias = tuple[Any, Any]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def split_words(value: Any) -> Words:
    if isinstance(value, np.ndarray):
        return (value >> 32).astype(np.uint32), value.astype(np.uint32)
    return value >> 32, value & 0xFFFFFFFF


def join_words(words: Any) -> int:
    return int(words[0]) << 32 | int(words[1])


def fold(key: Words, value: Words) -> Words:
    """A new key from `key` and `value`: Threefry-2x32 with 20 rounds (Salmon et al., 2011)."""
    words: list[Any] = [*key, *value]
    mask: Any = 0xFFFFFFFF
    if not all(type(word) is int for word in words):
        # NumPy warns when scalars overflow, but not when arrays do.
        traced = any(isinstance(word, jax.Array) for word in words)
        words = [np.array(word, np.uint32, ndmin=0 if traced else 1) if type(word) is int else word for word in words]
        mask = np.uint32(mask)
    schedule = (words[0], words[1], words[0] ^ words[1] ^ 0x1BD11BDA)
    left, right = (words[2] + schedule[0]) & mask, (words[3] + schedule[1]) & mask
    for group in range(1, 6):
        for bits in _ROTATIONS[1 - group % 2]:
            left = (left + right) & mask
            right = ((right << bits) & mask | right >> (32 - bits)) ^ left
        left = (left + schedule[group % 3]) & mask
        right = (right + schedule[(group + 1) % 3] + group) & mask
    return left, right


def named_key(seed: Words, purpose: str) -> Words:
    """The key for one use of the seed, such as one node's shuffle."""
    salt = hashlib.blake2s(purpose.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return fold(seed, split_words(int.from_bytes(salt, "big")))


@functools.lru_cache(maxsize=4096)
def host_key(seed: int, purpose: str) -> Words:
    return named_key(split_words(seed), purpose)


def seed_number(seed: Any) -> int:
    """All 64 bits of an integer or a JAX key. `jax.random.key(n)` and `n` agree."""
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        if seed.shape:
            raise ValueError(f"seed must be one key, not an array of keys with shape {seed.shape}")
        seed = jax.random.key_data(seed)
    if getattr(seed, "dtype", None) == np.uint32 and seed.shape in ((2,), (4,)):
        words = np.asarray(seed).tolist()
        if len(words) == 4:  # Salted, since a bare fold is what `jax.random.split` computes.
            words = named_key(fold((words[0], words[1]), (words[2], words[3])), "wide key")
        return join_words(words)
    return whole_number("seed", seed, 0, 2**64 - 1)


def jax_key(words: Words) -> jax.Array:
    data = jax.numpy.stack([jax.numpy.asarray(np.uint32(word) if type(word) is int else word) for word in words])
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def add_words(number: Words, amount: Any) -> Words:
    """A 64-bit number plus a 32-bit one."""
    low = number[1] + jax.numpy.asarray(amount).astype(jax.numpy.uint32)
    return number[0] + (low < number[1]).astype(jax.numpy.uint32), low
