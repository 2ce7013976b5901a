"""The large values of a published index, which are fetched shard by shard."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import LoaderError
from jax_loader._base.threads import Lock
from jax_loader._storage.array_file import Found
from jax_loader._storage.arrays import Strings, bounds_of
from jax_loader._storage.files import FileSet

Load = Callable[[Indices], list[Found]]
_PARTS_AT_ONCE = 1024


class Parts:
    """An index's large values at their full size, in a sparse temporary file that fills as shards are first used.

    Args:
        files: The shards.
        types: Each value, with no rows.
        sizes: For each value, the rows and the bytes that each shard has of it.
        load: Gives what was found in some shards.
    """

    def __init__(self, files: FileSet, types: Found, sizes: dict[str, Indices], load: Load) -> None:
        self._files, self._sizes, self._load = files, sizes, load
        self._held, self._lock = np.zeros(len(files), bool), Lock()
        self._bounds = {name: (bounds_of(own[:, 0]), bounds_of(own[:, 1])) for name, own in sizes.items()}
        layouts: dict[str, tuple[np.ndarray, int]] = {}  # An array like each, and its rows.
        for name, (rows, nbytes) in self._bounds.items():
            if isinstance(like := types[name], Strings):
                layouts |= {
                    f"text:{name}": (like.data, int(nbytes[-1])),
                    f"ends:{name}": (like.bounds, int(rows[-1]) + 1),
                }
            else:
                layouts[f"array:{name}"] = like, int(rows[-1])
        edges = bounds_of(-(-count * _row_bytes(like) // 64) * 64 for like, count in layouts.values()).tolist()
        self._offsets = dict(zip(layouts, edges, strict=False))
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(edges[-1] + 1)
        mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        self.arrays = {f"bounds:{name}": rows for name, (rows, _) in self._bounds.items()}
        for key, (like, count) in layouts.items():
            self.arrays[key] = np.ndarray((count, *like.shape[1:]), like.dtype, mapped, self._offsets[key])

    def fetch(self, numbers: Indices) -> None:
        if self._held[numbers].all():
            return
        with self._lock:
            lacking = np.unique(numbers[~self._held[numbers]])
            for at in range(0, len(lacking), _PARTS_AT_ONCE):
                some = lacking[at : at + _PARTS_AT_ONCE]
                for number, found in zip(some.tolist(), self._load(some), strict=True):
                    self._fill(number, found)
                self._held[some] = True

    def _fill(self, number: int, found: Found) -> None:
        for name, (rows, nbytes) in self._bounds.items():
            value = found.get(name, np.zeros(0))
            if [len(value), bytes_of(value).nbytes] != self._sizes[name][number].tolist():
                raise LoaderError(
                    f"{self._files.path(number)} does not match its published index. Delete the index, "
                    "and run `jax-loader index` again"
                )
            if isinstance(value, Strings):
                self._put(f"text:{name}", nbytes[number], value.data)
                self._put(f"ends:{name}", rows[number], value.bounds + nbytes[number])
            elif len(value):
                self._put(f"array:{name}", rows[number], value)

    def _put(self, key: str, row: int, array: np.ndarray) -> None:
        """Not through the mapping, where a full disk would kill the process."""
        data = np.ascontiguousarray(array, self.arrays[key].dtype).reshape(-1).view(np.uint8)
        offset = self._offsets[key] + int(row) * _row_bytes(array)
        try:
            while len(data):
                done = os.pwrite(self._file.fileno(), data.data, offset)
                data, offset = data[done:], offset + done
        except OSError as error:
            raise LoaderError(
                f"Cannot keep an index in {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space, or set TMPDIR to another folder"
            ) from error


def bytes_of(value: Any) -> np.ndarray:
    return value.data if isinstance(value, Strings) else value  # type: ignore[no-any-return]


def _row_bytes(array: np.ndarray) -> int:
    return array.itemsize * int(np.prod(array.shape[1:]))
