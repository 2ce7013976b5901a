"""The stored form of an index: a checksum, a JSON table of contents, then raw arrays on 64-byte boundaries."""

from __future__ import annotations

import json
import math
import mmap
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_loader._storage.cache_folder import atomic_write

_MAGIC = b"JLINDEX1"
_WORTH_MAPPING = 1 << 20  # A mapping holds a descriptor.
_HEAD = struct.Struct("<8sII")  # The magic, the CRC-32 of all that follows the head, and the table's length.


def write_arrays(path: Path, stamp: str, arrays: Mapping[str, Sequence[NDArray[Any]]]) -> None:
    """Stores each array, given as parts to join along the first axis."""
    entries = [
        (name, np.result_type(*{part.dtype for part in parts}).str, [sum(map(len, parts)), *parts[0].shape[1:]])
        for name, parts in arrays.items()
    ]
    table = json.dumps({"stamp": stamp, "arrays": entries}).encode()
    checksum = 0
    with atomic_write(path) as file:

        def put(data: Any) -> None:
            nonlocal checksum
            checksum = zlib.crc32(data, checksum)
            file.write(data)

        file.seek(_HEAD.size)
        put(table)
        for name, dtype, _ in entries:
            put(bytes(-file.tell() % 64))
            for part in arrays[name]:
                put(np.ascontiguousarray(part, dtype).reshape(-1).view(np.uint8))
        file.seek(0)
        file.write(_HEAD.pack(_MAGIC, checksum, len(table)))


def map_arrays(path: Path, stamp: str) -> dict[str, NDArray[Any]] | None:
    """The stored arrays, or `None` if they are absent, damaged, or made from other data."""
    try:
        with open(path, "rb") as file:
            magic, expected, length = _HEAD.unpack(file.read(_HEAD.size))
            checksum = 0
            while magic == _MAGIC and (piece := file.read(1 << 18)):
                checksum = zlib.crc32(piece, checksum)
            if magic != _MAGIC or checksum != expected:
                return None
            small = file.tell() < _WORTH_MAPPING
            file.seek(0)
            mapped = file.read() if small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        offset = _HEAD.size + length
        table = json.loads(mapped[_HEAD.size : offset])
        if table["stamp"] != stamp:
            return None
        arrays = {}
        for name, dtype, shape in table["arrays"]:
            offset += -offset % 64
            arrays[name] = np.frombuffer(mapped, dtype, math.prod(shape), offset).reshape(shape)
            offset += arrays[name].nbytes
        return arrays
    except (OSError, ValueError, TypeError, KeyError, SyntaxError, OverflowError, struct.error):
        return None
