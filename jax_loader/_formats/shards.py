"""What the readers of tar, TFRecord and ArrayRecord shards share."""

from __future__ import annotations

import abc
import copy
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices, Wanted
from jax_loader._base.warning import warn
from jax_loader._formats.splits import warn_of_splits
from jax_loader._read.reader import Reader
from jax_loader._state.identity import Identity
from jax_loader._storage.blocks import BlockCache
from jax_loader._storage.files import FileSet
from jax_loader._storage.listing import Options, Paths, find_files
from jax_loader._storage.rows import locate

_SIDECAR = re.compile(
    r"(^|/)(licen[cs]e|readme|notice|copying|\w*sums)$"
    r"|\.(jsonl?|txt|md|rst|html|pdf|csv|tsv|ya?ml|pbtxt|idx|index|tfindex|crc|md5|sha\d+|log|py|sh|parquet|jpe?g|png)$",
    re.IGNORECASE,
)
_PAGE_BYTES = 4 << 20


def find_shards(paths: Paths, storage_options: Options, what: str) -> FileSet:
    """Shards have all sorts of names, so only what is clearly something else is passed over."""
    files = find_files(paths, storage_options, keep=lambda name: not _SIDECAR.search(name), what=what)
    warn_of_splits(files)
    return files


def without_empty(files: FileSet) -> FileSet:
    """For a format in which a file of no bytes is not valid: a writer had nothing to write, or a copy failed."""
    empty = np.flatnonzero(files.sizes == 0)
    if len(empty) in (0, len(files)):
        return files
    others = f" and {len(empty) - 1:,} more" * (len(empty) > 1)
    warn(f"Left out {files.path(int(empty[0]))}{others}, for having no bytes. If a copy failed, copy it again")
    return files.subset(np.flatnonzero(files.sizes))


class ShardReader(Reader):
    """Records laid end to end over files. Shard `i` holds records `bounds[i]` up to `bounds[i + 1]`."""

    def __init__(self, files: FileSet, bounds: Indices) -> None:
        self.location = files.location
        self._files = files
        self._bounds = np.array(bounds)
        self._pages: tuple[BlockCache, int, int] | None = None

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def identity(self) -> Identity:
        return self._files.identity(len(self))

    def key(self, index: int) -> str:
        shard = int(locate(self._bounds, np.array(index)))
        return f"{self._files.names[shard]}:{index - self._bounds[shard]}"

    def expect_blocks(self, block: int) -> Reader:
        if self._files.local or not len(self):
            return self
        page = math.ceil(block / math.ceil(block * int(self._files.sizes.sum()) / len(self) / _PAGE_BYTES))
        reader = copy.copy(self)
        reader._pages = BlockCache(self.location, page), block, page
        return reader

    @abc.abstractmethod
    def _load(self, indices: Indices, parts: Wanted) -> Sequence[Sequence[Any]]:
        """For each part, what is stored for each record. It must not raise for a bad one, which may be a neighbour."""

    def _stored(self, indices: Indices, parts: Wanted = None) -> Sequence[Sequence[Any]]:
        """`_load`, by way of whole pages of neighbours if blocks are expected. No page spans two blocks."""
        if self._pages is None:
            return self._load(indices, parts)
        cache, block, page = self._pages
        places = indices % block % page
        keys = [(first, parts) for first in (indices - places).tolist()]
        pages = cache.get_many(keys, functools.partial(self._load_pages, block, page), _page_bytes)
        rows = list(zip(pages, places.tolist(), strict=True))
        return [[held[part][place] for held, place in rows] for part in range(len(pages[0]))]

    def _load_pages(self, block: int, page: int, keys: list[tuple[int, Wanted]]) -> list[list[list[Any]]]:
        runs = [np.arange(first, min(first + page, first - first % block + block, len(self))) for first, _ in keys]
        loaded = [iter(part) for part in self._load(np.concatenate(runs), keys[0][1])]
        return [[[_owned(next(part)) for _ in range(len(run))] for part in loaded] for run in runs]


def _owned(value: Any) -> Any:
    """A view would keep its whole download alive, outside the cache's budget."""
    return bytes(value) if isinstance(value, memoryview) else value


def _page_bytes(page: list[list[Any]]) -> int:
    return sum(48 + (len(value) if isinstance(value, bytes) else 0) for part in page for value in part)
