"""Every way in which an index that an earlier release stored still serves.

The functions named `earlier_*` give the `released` argument of `shard_index`, and `upgrade_tar` its `upgrade`.
"""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from jax_loader._fingerprint.hashing import fingerprint
from jax_loader._storage.array_file import Arrays, Found, map_arrays, write_arrays
from jax_loader._storage.arrays import Strings
from jax_loader._storage.files import FileSet

if TYPE_CHECKING:
    from jax_loader._storage.unpack import Unpacked

Address: TypeAlias = tuple[str, int, FileSet]  # A kind of index, its version, and its files.
_TAR_BLOCK, _LONGEST_PADDING = 512, 1 << 15


def restamped(path: Path, stamp: str, files: FileSet) -> Arrays | None:
    """An index whose stamp lacks change times holds if it was written after them all. It then takes this `stamp`."""
    arrays = None
    with contextlib.suppress(OSError):
        is_later = not files.may_have_changed(path.stat().st_mtime_ns)
        if is_later and (arrays := map_arrays(path, fingerprint(files.sizes, files.stamps))):
            write_arrays(path, stamp, {name: [array] for name, array in arrays.items()})
    return arrays


def earlier_compression(kind: str, files: FileSet) -> list[Address]:
    """Version 1 took zstd for plain."""
    return [] if b".zst" in files.names.data.tobytes() else [(kind, 1, files)]


def earlier_surveyed_lines(lines: Address, survey: str) -> list[Address]:
    """Version 1 kept a survey of the lines apart from their offsets."""
    return [lines, (survey, 1, lines[2])]


def earlier_megatron(data: FileSet, indexes: FileSet) -> list[Address]:
    """Version 1 was one index of all the files."""
    sizes, stamps = np.concatenate([indexes.sizes, data.sizes]), np.concatenate([indexes.stamps, data.stamps])
    names = Strings.of([*indexes.names, *data.names])
    return [("megatron", 1, dataclasses.replace(indexes, names=names, sizes=sizes, stamps=stamps))]


def upgrade_tar(shards: Unpacked, old: Found, number: int) -> Found | None:
    """Version 1 passed over symbolic links. It still holds for a shard whose members leave no room for one."""
    starts, first = np.unique(old["starts"], return_index=True)
    ends = -(old["stops"][first][starts > 0] // -_TAR_BLOCK) * _TAR_BLOCK
    edges = np.append(0, ends)
    if (starts[starts > 0] != edges[:-1] + _TAR_BLOCK).any() or shards.size(number) - edges[-1] > _LONGEST_PADDING:
        return None
    return None if any(shards.read(number, int(edges[-1]))) else {**old, "links": Strings.of([])}
