"""Memory for blocks that are costly to fetch or decode."""

from __future__ import annotations

import itertools
import os
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from jax_loader._base.limits import limits

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

_EVIDENCE = 32  # Blocks loaded again before thrashing is judged.


class _Pool:
    """Every cache shares one budget, `limits.block_cache_bytes`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # A finaliser may run while it is held.
        self.blocks: OrderedDict[tuple[int, Any], tuple[Any, int]] = OrderedDict()
        self.loading: dict[tuple[int, Any], threading.Event] = {}
        self.bytes = 0

    def put(self, key: tuple[int, Any], value: Any, size: int) -> None:
        self.blocks[key] = value, size
        self.bytes += size
        while self.bytes > limits.block_cache_bytes and len(self.blocks) > 1:
            self.bytes -= self.blocks.popitem(last=False)[1][1]

    def drop(self, owner: int) -> None:
        with self.lock:
            for key in list(self.blocks):
                if key[0] == owner:
                    self.bytes -= self.blocks.pop(key, (None, 0))[1]


_pool = _Pool()
_owners = itertools.count()
os.register_at_fork(after_in_child=lambda: _Pool.__init__(_pool))


class BlockCache:
    """One reader's blocks, least recently used out first. Thread-safe; it pickles empty, and frees them when dropped.

    Args:
        location: The data's name, for the warning about thrashing.
        block: About how many records a block holds, which that warning suggests.
    """

    def __init__(self, location: str, block: int | None = None) -> None:
        self._location, self._block = location, block
        self._owner = next(_owners)
        self._seen: set[Any] = set()
        self._reloads = self._uses = 0
        self._warned = False
        weakref.finalize(self, _pool.drop, self._owner).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, (self._location, self._block)

    def get(self, key: Hashable, load: Callable[[], T], size: Callable[[T], int]) -> T:
        """The block, from `load()` if it is not held. `size` gives its bytes. Threads that ask together load once."""
        return self.get_many([key], lambda _: [load()], size)[0]

    def get_many(self, keys: Sequence[K], load: Callable[[list[K]], Sequence[T]], size: Callable[[T], int]) -> list[T]:
        """As `get`, with one call of `load` for all the keys that are not held."""
        found: dict[K, T] = {}
        while missing := [key for key in dict.fromkeys(keys) if key not in found]:
            mine, theirs, done = [], [], threading.Event()
            try:
                with _pool.lock:
                    for key in missing:
                        if (held := _pool.blocks.get((self._owner, key))) is not None:
                            _pool.blocks.move_to_end((self._owner, key))
                            found[key] = held[0]
                            self._count(key, loaded=False)
                        elif (self._owner, key) in _pool.loading:
                            theirs.append(_pool.loading[self._owner, key])
                        else:
                            mine.append(key)
                            _pool.loading[self._owner, key] = done
                if mine:
                    found.update(zip(mine, load(mine), strict=True))
                    with _pool.lock:
                        for key in mine:
                            _pool.put((self._owner, key), found[key], size(found[key]))
                            self._count(key, loaded=True)
            finally:
                with _pool.lock:
                    for key in mine:
                        _pool.loading.pop((self._owner, key), None)
                done.set()
            for event in theirs:
                event.wait()
        self._warn_if_thrashing()
        return [found[key] for key in keys]

    def _count(self, key: Any, *, loaded: bool) -> None:
        """A pass in order loads each block again every epoch too, but then uses it many times over."""
        if loaded:
            self._reloads += key in self._seen
            self._seen.add(key)
        self._uses += self._reloads > 0

    def _warn_if_thrashing(self) -> None:
        with _pool.lock:
            if self._warned or self._reloads < _EVIDENCE:
                return
            self._warned = thrashing = self._uses < 2 * self._reloads
            self._reloads = self._uses = 0
        if thrashing:
            warnings.warn(
                f"Reading {self._location} keeps loading the same blocks again, since they do not all fit in memory. "
                f"Use shuffle(block={self._block or '...'}) to read neighbouring records together, "
                "or raise jl.limits.block_cache_bytes",
                stacklevel=2,
            )
