"""Memory for blocks that are costly to fetch or decode."""

from __future__ import annotations

import itertools
import math
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.limits import limits
from jax_loader._base.reporting import warn
from jax_loader._base.threads import Lock
from jax_loader._storage.files import FileSet
from jax_loader._storage.store import Data

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
Extents: TypeAlias = Callable[[Indices], tuple[Indices, Indices, Indices]]  # Records' files, first bytes and ends.
ReadRanges: TypeAlias = Callable[[Indices, Indices, Indices], list[Data]]

_EVIDENCE = 32  # Blocks loaded again before thrashing is judged.
_PAGE_BYTES = 4 << 20
_LARGEST_PAGE = 64 << 20


class _Pool:
    """Every cache shares one budget, `limits.block_cache_bytes`."""

    def __init__(self) -> None:
        self.lock = Lock()  # A finaliser may run while it is held.
        self.blocks: OrderedDict[tuple[int, Any], tuple[Any, int]] = OrderedDict()
        self.loading: dict[tuple[int, Any], Lock] = {}  # Each is held while its block loads.
        self.bytes = 0

    def put(self, key: tuple[int, Any], value: Any, size: int) -> None:
        self.blocks[key] = value, size
        self.bytes += size
        while self.bytes > limits.block_cache_bytes and len(self.blocks) > 1:
            self._remove(next(iter(self.blocks)))

    def _remove(self, key: tuple[int, Any]) -> None:
        # The block is freed last, since that can run a finaliser which changes `bytes` too.
        _block, size = self.blocks.pop(key, (None, 0))
        self.bytes -= size

    def drop(self, owner: int) -> None:
        with self.lock:
            for key in list(self.blocks):
                if key[0] == owner:
                    self._remove(key)
            for key in list(self.loading):
                if key[0] == owner:
                    self.loading.pop(key, None)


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
        self._enough = (block or 8) / 4  # Records used for each load, below which it was wasted.
        self._reloads, self._rows = 0, 0.0
        self._warned = False
        weakref.finalize(self, _pool.drop, self._owner).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, (self._location, self._block)

    def get(self, key: Hashable, load: Callable[[], T], size: Callable[[T], int], rows: int | None = None) -> T:
        """The block, from `load()` if it is not held. Threads that ask together load once.

        `size` gives a block's bytes. `rows` is how many records the caller wants of it, which shows up thrashing.
        """
        (value,) = self._fetch([key], lambda _: [load()], size)
        self._note_use(self._enough / 2 if rows is None else rows)
        return value

    def get_many(self, keys: Sequence[K], load: Callable[[list[K]], Sequence[T]], size: Callable[[T], int]) -> list[T]:
        """As `get`, with a key for each record, and one call of `load` for all the blocks that are not held."""
        values = self._fetch(keys, load, size)
        self._note_use(len(keys))
        return values

    def _fetch(self, keys: Sequence[K], load: Callable[[list[K]], Sequence[T]], size: Callable[[T], int]) -> list[T]:
        found: dict[K, T] = {}
        while missing := [key for key in dict.fromkeys(keys) if key not in found]:
            loads: dict[K, Lock] = {}
            with (busy := Lock()):
                with _pool.lock:
                    for key in missing:
                        if (held := _pool.blocks.get((self._owner, key))) is not None:
                            _pool.blocks.move_to_end((self._owner, key))
                            found[key] = held[0]
                        else:
                            loads[key] = _pool.loading.setdefault((self._owner, key), busy)
                if mine := [key for key, lock in loads.items() if lock is busy]:
                    found.update(zip(mine, load(mine), strict=True))
                    with _pool.lock:
                        for key in mine:
                            _pool.put((self._owner, key), found[key], size(found[key]))
                            self._reloads += key in self._seen
                            self._seen.add(key)
            # Whoever sees that a load has ended clears it, so one that failed or was interrupted blocks nobody.
            for key, lock in loads.items():
                with lock, _pool.lock:
                    if _pool.loading.get((self._owner, key)) is lock:
                        del _pool.loading[self._owner, key]
        return [found[key] for key in keys]

    def _note_use(self, rows: float) -> None:
        """A pass in order also loads each block again every epoch, but then it uses all of it."""
        with _pool.lock:
            if self._warned or not self._reloads:
                return
            self._rows += rows
            if self._reloads < _EVIDENCE:
                return
            self._warned = thrashing = self._rows < self._enough * self._reloads
            self._reloads, self._rows = 0, 0.0
        if thrashing:
            warn(
                f"Reading {self._location} keeps loading the same blocks again, since they do not all fit in memory. "
                f"Use shuffle(block={self._block or repr('auto')}) to read neighbouring records together, "
                "or raise jl.limits.block_cache_bytes"
            )


class Pages:
    """Cuts each block of `shuffle(block=...)` into pages of some megabytes, which are fetched whole and kept.

    Attributes:
        size: The records in a page. The last of a block may have fewer.
    """

    def __init__(self, files: FileSet, bounds: Indices, block: int) -> None:
        self._bounds, self._block = bounds, block
        self.size = math.ceil(block / math.ceil(block * int(files.sizes.sum()) / int(bounds[-1]) / _PAGE_BYTES))
        self.cache = BlockCache(files.location, self.size)

    @staticmethod
    def if_remote(files: FileSet, bounds: Indices, block: int) -> Pages | None:
        return None if files.local or not bounds[-1] else Pages(files, bounds, block)

    def around(self, indices: Indices) -> tuple[Indices, Indices]:
        """The first record of each record's page, and the one after its last."""
        firsts = indices - indices % self._block % self.size
        block_ends = np.minimum(indices - indices % self._block + self._block, self._bounds[-1])
        return firsts, np.minimum(firsts + self.size, block_ends)

    def read(self, indices: Indices, extents: Extents, read_ranges: ReadRanges) -> list[Data]:
        """The bytes of records that lie in order in their files, so that a page is one range of each file."""
        numbers, starts, stops = extents(indices)
        firsts, ends = self.around(indices)
        lows = extents(np.maximum(firsts, self._bounds[numbers]))[1]
        highs = extents(np.minimum(ends, self._bounds[numbers + 1]) - 1)[2]
        huge = highs - lows > _LARGEST_PAGE  # A neighbour may even be past `limits.record_bytes`.
        lows, highs = np.where(huge, starts, lows), np.where(huge, stops, highs)
        keys = list(zip(numbers.tolist(), lows.tolist(), highs.tolist(), strict=True))
        # Copies, since a view would keep its whole download alive, outside the cache's budget.
        pages = self.cache.get_many(keys, lambda lacking: list(map(bytes, read_ranges(*np.array(lacking).T))), len)
        places = zip(pages, (starts - lows).tolist(), (stops - lows).tolist(), strict=True)
        return [memoryview(page)[start:stop] for page, start, stop in places]
