"""Reads gzip chunks without h5py, whose global lock lets only one thread fetch or decompress at a time."""

import functools
import itertools
import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_loader._formats.chunked.hdf5.files import StoredFile
from jax_loader._nodes.leaves.stored_arrays import Read, Region, Rows

_DEFLATE, _SHUFFLE = 1, 2
_SMALLEST = 16 << 10  # Bytes. For a smaller chunk, the Python around it costs more than threads gain.
_MOST_CHUNKS = 1 << 16  # In one dataset, since all their addresses are listed at its first read.


@dataclass
class GzipChunks:
    """For a dataset of numbers that are stored as NumPy holds them."""

    file: StoredFile
    place: bytes
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    filters: tuple[int, ...]
    by_h5py: Read

    def is_worthwhile(self) -> bool:
        is_large = math.prod(self.chunks) * self.dtype.itemsize >= _SMALLEST
        return (
            is_large
            and math.prod(self._counts()) <= _MOST_CHUNKS
            and self.filters in ((_DEFLATE,), (_SHUFFLE, _DEFLATE))
        )

    def read(self, rows: Rows, region: Region) -> np.ndarray:
        """h5py reads scattered rows, and decides what an unwritten, unfiltered or damaged chunk means."""
        if not isinstance(rows, slice):
            return self.by_h5py(rows, region)
        try:
            return self._box((rows, *region, *(slice(0, size) for size in self.shape[1 + len(region) :])))
        except (ValueError, zlib.error):
            return self.by_h5py(rows, region)

    def _box(self, box: Region) -> np.ndarray:
        starts = (
            range(cut.start - cut.start % side, cut.stop, side) for cut, side in zip(box, self.chunks, strict=True)
        )
        corners = list(itertools.product(*starts))
        offsets, sizes = self._addresses[*(np.reshape(corners, (-1, len(box))) // self.chunks).T].T
        if not sizes.all():
            raise ValueError("A chunk is unwritten, or stored without some filter")
        packed = self.file.files.copy_ranges(np.full(len(corners), self.file.number), offsets, offsets + sizes)
        values = np.empty([cut.stop - cut.start for cut in box], self.dtype)
        for corner, data in zip(corners, packed, strict=True):
            within = [slice(max(cut.start - at, 0), cut.stop - at) for cut, at in zip(box, corner, strict=True)]
            target = [
                slice(max(at - cut.start, 0), at + side - cut.start)
                for cut, at, side in zip(box, corner, self.chunks, strict=True)
            ]
            values[*target] = self._unpacked(data)[*within]
        return values

    def _counts(self) -> list[int]:
        return [-(-size // side) for size, side in zip(self.shape, self.chunks, strict=True)]

    @functools.cached_property
    def _addresses(self) -> np.ndarray:
        """Each chunk's offset and size in the file, or zeros for one that h5py must read."""
        listed: list[Any] = []
        with self.file.open() as opened:
            if hasattr(dataset := opened[self.place].id, "chunk_iter"):  # HDF5 has it from 1.12.3.
                dataset.chunk_iter(listed.append)
        table, end = np.zeros((*self._counts(), 2), np.int64), self.file.files.size(self.file.number)
        for corner, skipped_filters, offset, size in listed:
            is_inside = all(at < length for at, length in zip(corner, self.shape, strict=True))
            if is_inside and not skipped_filters and offset + size <= end:
                table[*(at // side for at, side in zip(corner, self.chunks, strict=True))] = offset, size
        return table

    def _unpacked(self, data: Any) -> np.ndarray:
        unpacker, size = zlib.decompressobj(), math.prod(self.chunks) * self.dtype.itemsize
        flat = np.frombuffer(unpacker.decompress(data, size + 1), np.uint8)
        if not unpacker.eof or len(flat) != size:
            raise ValueError("It has another size")
        if _SHUFFLE in self.filters:  # The first bytes of all values come first.
            flat = np.stack(list(flat.reshape(self.dtype.itemsize, -1)), axis=1).reshape(-1)
        return flat.view(self.dtype).reshape(self.chunks)
