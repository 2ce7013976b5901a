"""A folder with too many files to list at every start, such as the chunks of a Zarr array."""

import os
import posixpath
import time
import zlib
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from jax_loader._fingerprint import data
from jax_loader._storage.arrays import Strings, encode
from jax_loader._storage.files import FileSet
from jax_loader._storage.store import Data, FileChanged, Store


class Folder(data.Data):
    """The files below `root`. Only a pass or a cache has them listed. It pickles, and is thread-safe."""

    def __init__(self, store: Store, root: bytes) -> None:
        self._store, self._root, self._opened = store, root, time.time_ns()
        self._checksums: dict[Hashable, int | None] = {}

    def sample(self) -> int:
        """Its reader samples the values, since only that knows where they are."""
        return 0

    def parts(self) -> Iterable[Any]:
        found = sorted(self._store.walk(self._root, lambda _: True, lambda _: True))
        sizes, stamps = np.array([file[1:] for file in found], np.int64).reshape(-1, 2).T.copy()
        names = Strings.of([file.path for file in found])
        return [FileSet(self._store, self._root, names, sizes, stamps, self._store.shown(self._root))]

    def confirm(self, name: str, content: Data | None, part: Hashable = None) -> None:
        """Raises if what has just been read is not what the file held when the source was made.

        A local file tells when it changed. A remote one is compared with what this process first read of it.

        Args:
            name: The file's path below the root.
            content: Its bytes, or `None` if it does not exist.
            part: Which bytes those are, if not all.
        """
        path = posixpath.join(self._root, encode(name))
        if self._store.local:
            same = _change_time(path) <= self._opened
        else:
            checksum = None if content is None else zlib.crc32(content)
            same = self._checksums.setdefault((name, part), checksum) == checksum
        if not same:
            raise FileChanged(f"{self._store.shown(path)} has changed since the source was made. Make the source again")


def _change_time(path: bytes) -> int:
    """Deleting a file changes its folder."""
    try:
        return os.stat(path).st_ctime_ns
    except (FileNotFoundError, NotADirectoryError):
        return _change_time(os.path.dirname(path))
