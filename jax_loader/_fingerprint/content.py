"""Digests of the bytes in files: of a sample, which states store, and of them all."""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.reporting import progress_bar
from jax_loader._base.threads import run_all
from jax_loader._state.cursor import digest

Read = Callable[[Indices, Indices, Indices], Sequence[Any]]  # From files' numbers, starts and stops to those bytes.

_RANGES, _RANGE_BYTES = 16, 16 << 10
_PIECE, _PIECES_AT_ONCE, _BYTES_AT_ONCE = 8 << 20, 1024, 128 << 20


def sample_digest(sizes: Indices, read: Read) -> int:
    """Of up to 16 ranges, spread over the files. Data that is small enough is covered whole."""
    filled = np.flatnonzero(sizes > 0)
    files, ranges = min(len(filled), _RANGES), set()
    for turn in range(files):
        number, each = int(filled[turn * (len(filled) - 1) // max(1, files - 1)]), _RANGES // files
        last = max(0, (size := int(sizes[number])) - _RANGE_BYTES)
        starts = [last * at // (each - 1) for at in range(each)] if each > 1 else [last * turn // files]
        ranges |= {(number, start, min(size, start + _RANGE_BYTES)) for start in starts}
    return digest(*map(zlib.crc32, read(*np.array(sorted(ranges), np.int64).T))) if ranges else 0


def whole_digest(sizes: Indices, read: Read, location: str) -> str:
    """Reads in pieces, so that one large file and many small ones are both hashed side by side."""
    sizes = sizes.clip(0)
    ends = (counts := -(-sizes // _PIECE)).cumsum()
    hasher, done, total = hashlib.sha256(), 0, int(counts.sum())
    with progress_bar(f"Fingerprinting {location}", int(sizes.sum()), unit="B") as bar:
        while done < total:
            pieces = np.arange(done, min(done + _PIECES_AT_ONCE, total))
            numbers = ends.searchsorted(pieces, "right")
            starts = (pieces - ends[numbers] + counts[numbers]) * _PIECE
            stops = np.minimum(starts + _PIECE, sizes[numbers])
            own = (stops - starts).cumsum() <= _BYTES_AT_ONCE
            found = read(numbers[own], starts[own], stops[own])
            hasher.update(b"".join(run_all(lambda data: hashlib.sha256(data).digest(), found, 8)))
            bar.update(sum(map(len, found)))
            done += len(found)
    return hasher.hexdigest()[:32]
