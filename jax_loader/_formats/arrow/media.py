"""Media files that a Hugging Face table names by their paths instead of storing them."""

import posixpath
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jax_loader._base.errors import BadRecord
from jax_loader._fingerprint.data import Data, Unknown
from jax_loader._formats.linked_files import portable
from jax_loader._storage.confinement import DatasetFolder, OutsideFolder
from jax_loader._storage.listing import is_url, named_files


def fetch_media(folder: DatasetFolder, table: str, path: str) -> bytes:
    """The bytes of `path`, which is relative to the file `table` or else to `folder`, the dataset that holds it."""
    options = folder.options
    if is_url(path) and (folder.local or _scheme(path) != _scheme(folder.path)):
        if _scheme(path) not in ("http", "https"):
            raise BadRecord(f"its media file is on {_scheme(path)} storage, which is not where the table is")
        options = None  # They hold credentials for another service.
    for name in _places(folder, table, path):
        folder.check([name], table)
        if (media := named_files(folder.path, [name], options)).size(0) >= 0:
            break
    return bytes(media.read_files(np.zeros(1, np.int64))[0])


def named_media(folder: DatasetFolder, table: str, paths: Sequence[str]) -> Any:
    """Every file that `fetch_media` may read for these paths."""
    if any(map(is_url, paths)):
        return Unknown(f"the media at the URLs in {table}")
    try:
        return folder.files([name for path in paths for name in _places(folder, table, path)], table)
    except OutsideFolder:  # They are refused if they are read.
        return tuple(paths)


class NamedMedia(Data):
    """Calls `find` for the files only when a pass or a cache asks, since that reads the table."""

    def __init__(self, find: Callable[[], Iterable[Any]]) -> None:
        self._find = find

    def sample(self) -> int:
        return 0

    def parts(self) -> Iterable[Any]:
        return self._find()


def _places(folder: DatasetFolder, table: str, path: str) -> Iterable[str]:
    if is_url(name := portable(path)):
        return [name]
    beside = posixpath.join(posixpath.dirname(folder.relative(table)), name)
    return [beside] if ".." in name.split("/") else dict.fromkeys([beside, name])


def _scheme(url: str) -> str:
    return url.partition("://")[0]
