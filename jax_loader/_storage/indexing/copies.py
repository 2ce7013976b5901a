"""Checksums by which a published index knows its shards in a copy, where their times and ETags are others."""

import zlib

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._storage.files import FileSet

NONE = -1  # In place of a checksum that was not taken.
_RANGE_BYTES, _FILES_AT_ONCE = 1024, 1024
_WHOLE_LOCAL, _WHOLE_REMOTE = 256 << 20, 1 << 20  # The bytes of a dataset that is compared in full.


def checksums(files: FileSet, numbers: Indices) -> Indices:
    """A row for each of these files: the checksum of a sample, and of all of it if the dataset is small."""
    files = _described(files)
    whole = _of_whole(files, numbers) if files.nbytes <= _WHOLE_LOCAL else np.full(len(numbers), NONE)
    return np.stack([_of_samples(files, numbers), whole], 1)


def are_compared_whole(files: FileSet, stored: Indices) -> bool:
    return _described(files).nbytes <= (_WHOLE_LOCAL if files.local else _WHOLE_REMOTE) and bool(
        (stored[:, 1] != NONE).all()
    )


def agree(files: FileSet, numbers: Indices, stored: Indices) -> np.ndarray:
    """Which of these files have the `checksums` that were stored for them."""
    if are_compared_whole(files, stored):
        return _of_whole(_described(files), numbers) == stored[:, 1]  # type: ignore[no-any-return]
    return _of_samples(_described(files), numbers) == stored[:, 0]  # type: ignore[no-any-return]


def _described(files: FileSet) -> FileSet:
    """The index of a pair of files comes from the partner."""
    return files if files.partners is None else files.partners


def _of_samples(files: FileSet, numbers: Indices) -> Indices:
    """Of each file's start, middle and end. Compressed files and tables have checksums or footers at the end."""
    sizes = files.sizes[numbers, None].clip(0)
    starts = (sizes - _RANGE_BYTES).clip(0) * np.arange(3) // 2
    return _of_ranges(files, numbers, starts, np.minimum(starts + _RANGE_BYTES, sizes))


def _of_whole(files: FileSet, numbers: Indices) -> Indices:
    sizes = files.sizes[numbers, None].clip(0)
    return _of_ranges(files, numbers, sizes * 0, sizes)


def _of_ranges(files: FileSet, numbers: Indices, starts: Indices, stops: Indices) -> Indices:
    found, each = [], starts.shape[1]
    for first in range(0, len(numbers), _FILES_AT_ONCE):
        own = slice(first, first + _FILES_AT_ONCE)
        data = files.copy_ranges(numbers[own].repeat(each), starts[own].ravel(), stops[own].ravel())
        found += [zlib.crc32(b"".join(data[at : at + each])) for at in range(0, len(data), each)]
    return np.array(found, np.int64)
