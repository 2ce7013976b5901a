"""Tells whether the chunks of a local Zarr array have changed, without listing what may be millions of files."""

import itertools
import os
import time
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._storage.store import FileChanged


class ChunkFiles:
    """A chunk has changed if its file was written after this was made, or if it is absent and its folder was."""

    def __init__(self, folder: str, array: Any, since: int | None = None) -> None:
        self.folder, self._metadata, self._since = os.path.abspath(folder), array.metadata, since or time.time_ns()
        self._shape, self._sides = array.shape, array.shards or array.chunks

    def check(self, rows: slice | Indices, region: tuple[slice, ...]) -> None:
        cuts = [rows, *region, *(slice(0, size) for size in self._shape[1 + len(region) :])]
        for chunk in itertools.product(*map(_touched, cuts, self._sides)):
            path = os.path.join(self.folder, self._metadata.encode_chunk_key(chunk))
            if self._written(path) > self._since:
                raise FileChanged(f"{path} has changed or vanished since the source was made. Make the source again")

    def _written(self, path: str) -> int:
        """A copy may keep a time from the future, and a change of permissions moves only `ctime`."""
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return time.time_ns() if path == self.folder else self._written(os.path.dirname(path))
        return min(status.st_mtime_ns, status.st_ctime_ns)


def _touched(cut: slice | Indices, side: int) -> Any:
    if isinstance(cut, slice):
        return range(cut.start // side, -(-cut.stop // side)) if cut.start < cut.stop else ()
    return np.unique(cut // side).tolist()
