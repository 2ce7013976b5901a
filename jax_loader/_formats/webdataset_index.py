"""Groups a tar file's members into records."""

from __future__ import annotations

import array
import re

import numpy as np

from jax_loader._base.errors import LoaderError
from jax_loader._formats.webdataset_tar import members
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found
from jax_loader._storage.patterns import is_clutter
from jax_loader._storage.strings import Strings, decode
from jax_loader._storage.unpack import Unpacked
from jax_loader._storage.window import Window

_METADATA = re.compile(rb"__[^/]*__(/|$)|(.*/)?(__MACOSX|\.ipynb_checkpoints)/")
_MOST_FIELDS = 4096
_MOST_GAPS = 1 << 22
_BLOCK, _LONGEST_PADDING = 512, 1 << 15


def scan_tar(shards: Unpacked, files: FileSet, number: int) -> Found:
    return index_tar(shards.window(number), files.path(number))


def index_tar(window: Window, shown: str) -> Found:
    """The records' `keys`, the shard's `fields`, and a row by row table of `starts` and `stops`; 0 where one lacks.

    `links` names those that lead to no file of the archive.
    """
    keys: list[bytes] = []
    links: list[bytes] = []
    columns: dict[bytes, int] = {}
    latest: dict[bytes, tuple[int, int]] = {}  # A key's newest row, and a bit for each field that it has.
    cells = array.array("q")
    for name, place in members(window, shown):
        name = name.removeprefix(b"./")
        base = name.rpartition(b"/")[2]
        _, _, field = base.partition(b".")
        if is_clutter(base) or ((b"__" in name or b"/." in b"/" + name) and _METADATA.match(name)):
            continue
        if place is None:
            links.append(name)
        if place is None or not field:
            continue
        key, (start, length) = name[: -len(field) - 1], place
        column = columns.setdefault(field.lower(), len(columns))
        row, held = latest.get(key, (0, -1))
        if held >> column & 1:  # A new key, or one that comes round again.
            row, held = len(keys), 0
            keys.append(key)
        latest[key] = row, held | 1 << column
        cells.extend((row, column, start, start + length))
        if column >= _MOST_FIELDS or len(keys) * len(columns) > _MOST_GAPS + 4 * len(cells):
            raise LoaderError(
                f"{shown} has {len(columns):,} different fields or more. A member's field is all that follows the "
                f"first dot of its name, so {decode(name)} gives {decode(field)!r}. Rename the members without dots"
            )
    rows, places, starts, stops = np.frombuffer(cells, np.int64).reshape(-1, 4).T
    table = np.zeros((2, len(keys) * len(columns)), np.int64)
    table[:, rows * len(columns) + places] = starts, stops
    return {
        "keys": Strings.of(keys),
        "fields": Strings.of(columns),
        "starts": table[0],
        "stops": table[1],
        "links": Strings.of(links),
    }


def upgrade_tar(shards: Unpacked, old: Found, number: int) -> Found | None:
    """Version 1 passed over symbolic links. It still holds for a shard whose members leave no room for one."""
    starts, first = np.unique(old["starts"], return_index=True)
    ends = -(old["stops"][first][starts > 0] // -_BLOCK) * _BLOCK
    edges = np.append(0, ends)
    if (starts[starts > 0] != edges[:-1] + _BLOCK).any() or shards.size(number) - edges[-1] > _LONGEST_PADDING:
        return None
    return None if any(shards.read(number, int(edges[-1]))) else {**old, "links": Strings.of([])}
