"""Decompresses gzip chunks outside h5py, whose global lock lets only one thread do that at a time."""

import itertools
import math
import zlib
from typing import Any, NamedTuple

import numpy as np

from jax_loader._formats.chunked.hdf5.files import StoredFile
from jax_loader._nodes.leaves.stored_arrays import Read, Region, Rows

_DEFLATE, _SHUFFLE = 1, 2
_SMALLEST = 16 << 10  # Bytes. For a smaller chunk, the Python around it costs more than threads gain.


class GzipChunks(NamedTuple):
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
        return is_large and self.filters in ((_DEFLATE,), (_SHUFFLE, _DEFLATE))

    def read(self, rows: Rows, region: Region) -> np.ndarray:
        """h5py reads scattered rows, and decides what an unwritten, unfiltered or damaged chunk means."""
        if not isinstance(rows, slice):
            return self.by_h5py(rows, region)
        try:
            return self._box((rows, *region, *(slice(0, size) for size in self.shape[1 + len(region) :])))
        except (OSError, RuntimeError, ValueError, zlib.error):
            return self.by_h5py(rows, region)

    def _box(self, box: Region) -> np.ndarray:
        starts = (
            range(cut.start - cut.start % side, cut.stop, side) for cut, side in zip(box, self.chunks, strict=True)
        )
        with self.file.open() as opened:
            dataset = opened[self.place].id
            packed = {corner: dataset.read_direct_chunk(corner) for corner in itertools.product(*starts)}
        values = np.empty([cut.stop - cut.start for cut in box], self.dtype)
        for corner, (skipped_filters, data) in packed.items():
            if skipped_filters:
                raise ValueError("It is stored without some filter")
            within = [slice(max(cut.start - at, 0), cut.stop - at) for cut, at in zip(box, corner, strict=True)]
            target = [
                slice(max(at - cut.start, 0), at + side - cut.start)
                for cut, at, side in zip(box, corner, self.chunks, strict=True)
            ]
            values[*target] = self._unpacked(data)[*within]
        return values

    def _unpacked(self, data: bytes) -> np.ndarray:
        unpacker, size = zlib.decompressobj(), math.prod(self.chunks) * self.dtype.itemsize
        flat = np.frombuffer(unpacker.decompress(data, size + 1), np.uint8)
        if not unpacker.eof or len(flat) != size:
            raise ValueError("It has another size")
        if _SHUFFLE in self.filters:  # The first bytes of all values come first.
            flat = np.stack(list(flat.reshape(self.dtype.itemsize, -1)), axis=1).reshape(-1)
        return flat.view(self.dtype).reshape(self.chunks)
