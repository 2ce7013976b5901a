"""What readers of shards share: finding them, telling splits apart, and reading records by the page."""

from __future__ import annotations

import abc
import copy
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices, Wanted
from jax_loader._formats.finding.data_files import find_data
from jax_loader._nodes.leaves.reader import FileReader, Reader
from jax_loader._storage.blocks import Pages
from jax_loader._storage.files import FileSet
from jax_loader._storage.listing import Options, Paths

_SIDECAR = re.compile(
    r"(^|/)(licen[cs]e|readme|notice|copying|(md5|sha\d+|check)sums?)$"
    r"|\.(jsonl?|txt|md|rst|html|pdf|csv|tsv|ya?ml|pbtxt|idx|index|tfindex|crc|md5|sha\d+|log|py|sh|parquet|jpe?g|png)$",
    re.IGNORECASE,
)


def find_shards(paths: Paths, storage_options: Options, what: str, *, may_be_empty: bool = False) -> FileSet:
    """Shards have all sorts of names, so only what is clearly something else is passed over."""
    return find_data(
        paths,
        storage_options,
        keep=lambda name: not _SIDECAR.search(name),
        what=what,
        may_be_empty=lambda _: may_be_empty,
    )


class PagedReader(FileReader):
    """Has `_pages` if its files are remote and `shuffle(block=...)` follows."""

    _pages: Pages | None = None

    def expect_blocks(self, block: int) -> Reader:
        reader = copy.copy(self)
        reader._pages = Pages.if_remote(self.files, self.bounds, block)
        reader._traits = dataclasses.replace(self._traits, caches_blocks=True)
        return reader


class ShardReader(PagedReader):
    """Records of varying size, which are fetched from remote shards by the page."""

    def __init__(self, files: FileSet, bounds: Indices) -> None:
        super().__init__(files)
        self.bounds = np.array(bounds)

    def key(self, index: int) -> str:
        shard, row = self.place(index)
        return f"{self.files.names[shard]}:{row}"

    @abc.abstractmethod
    def _load(self, indices: Indices, parts: Wanted) -> Sequence[Sequence[Any]]:
        """For each part, what is stored for each record. It must not raise for a bad one, which may be a neighbour."""

    def _stored(self, indices: Indices, parts: Wanted = None) -> Sequence[Sequence[Any]]:
        """`_load`, by way of whole pages of neighbours if blocks are expected. No page spans two blocks."""
        if self._pages is None:
            return self._load(indices, parts)
        firsts, ends = self._pages.around(indices)
        keys = [(first, end, parts) for first, end in zip(firsts.tolist(), ends.tolist(), strict=True)]
        pages = self._pages.cache.get_many(keys, self._load_pages, _page_bytes)
        rows = list(zip(pages, (indices - firsts).tolist(), strict=True))
        return [[held[part][place] for held, place in rows] for part in range(len(pages[0]))]

    def _load_pages(self, keys: list[tuple[int, int, Wanted]]) -> list[list[list[Any]]]:
        runs = [np.arange(first, end) for first, end, _ in keys]
        loaded = [iter(part) for part in self._load(np.concatenate(runs), keys[0][2])]
        return [[[_owned(next(part)) for _ in range(len(run))] for part in loaded] for run in runs]


def _owned(value: Any) -> Any:
    """A view would keep its whole download alive, outside the cache's budget."""
    return bytes(value) if isinstance(value, memoryview) else value


def _page_bytes(page: list[list[Any]]) -> int:
    return sum(48 + (len(value) if isinstance(value, bytes) else 0) for part in page for value in part)
