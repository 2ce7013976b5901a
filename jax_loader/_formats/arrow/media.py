"""Media files that a Hugging Face table names by their paths instead of storing them."""

import posixpath

import numpy as np

from jax_loader._base.errors import BadRecord
from jax_loader._formats.linked_files import portable
from jax_loader._storage.confinement import DatasetFolder
from jax_loader._storage.listing import is_url, named_files


def fetch_media(folder: DatasetFolder, table: str, path: str) -> bytes:
    """The bytes of `path`, which is relative to the file `table` or else to `folder`, the dataset that holds it."""
    name, options = portable(path), folder.options
    if is_url(name) and (folder.local or _scheme(name) != _scheme(folder.path)):
        if _scheme(name) not in ("http", "https"):
            raise BadRecord(f"its media file is on {_scheme(name)} storage, which is not where the table is")
        options = None  # They hold credentials for another service.
    beside = name if is_url(name) else posixpath.join(posixpath.dirname(folder.relative(table)), name)
    folder.check([beside], table)
    if (media := named_files(folder.path, [beside], options)).size(0) < 0 and name != beside and ".." not in name:
        media = folder.files([name], table)
    return bytes(media.read_files(np.zeros(1, np.int64))[0])


def _scheme(url: str) -> str:
    return url.partition("://")[0]
