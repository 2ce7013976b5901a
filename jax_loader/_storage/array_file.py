"""What scans of shards found, joined into flat arrays, and the file that holds those.

The file is a checksum, a JSON table of contents, then raw arrays on 64-byte boundaries.
"""

import json
import math
import mmap
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from jax_loader._storage.arrays import Strings, bounds_of
from jax_loader._storage.cache_folder import atomic_write

# Each value is a `Strings`, or an array of numbers with at least one axis.
Found: TypeAlias = Mapping[str, Any]
# A value is `array:name`, or `text:name` and `ends:name`. `bounds:name` has the rows that each shard gave.
Arrays: TypeAlias = dict[str, np.ndarray]
Unjoined: TypeAlias = Mapping[str, Sequence[np.ndarray]]  # Each array as parts to join along the first axis.
MALFORMED = ValueError, TypeError, LookupError, SyntaxError, OverflowError, RecursionError, struct.error
_MAGIC = b"JLINDEX1"
_WORTH_MAPPING = 1 << 20  # A mapping holds a descriptor.
_HEAD = struct.Struct("<8sII")  # The magic, the CRC-32 of all that follows the head, and the table's length.


def flatten(shards: Sequence[Found]) -> dict[str, list[np.ndarray]]:
    """A shard that lacks a value gives it no rows."""
    arrays = {}
    for name in dict.fromkeys(name for shard in shards for name in shard):
        parts = [shard[name] for shard in shards if name in shard]
        arrays[f"bounds:{name}"] = [bounds_of(len(shard.get(name, ())) for shard in shards)]
        if isinstance(parts[0], Strings):
            shifts = bounds_of(len(part.data) for part in parts)
            arrays[f"text:{name}"] = [part.data for part in parts]
            arrays[f"ends:{name}"] = [shifts[:1], *(p.bounds[1:] + s for p, s in zip(parts, shifts, strict=False))]
        else:
            arrays[f"array:{name}"] = parts
    return arrays


def concatenated(arrays: Unjoined) -> Arrays:
    return {name: np.concatenate(parts) for name, parts in arrays.items()}


def values_of(arrays: Arrays) -> dict[str, Any]:
    parts = ((key.partition(":")[0], key.partition(":")[2], array) for key, array in arrays.items())
    return {
        name: Strings(array, arrays[f"ends:{name}"]) if role == "text" else array
        for role, name, array in parts
        if role in ("text", "array")
    }


def shards_of(arrays: Arrays, numbers: Iterable[int]) -> list[Found]:
    """The reverse of `flatten`, for some shards."""
    values = [(name, value, arrays[f"bounds:{name}"]) for name, value in values_of(arrays).items()]
    return [{name: rows_of(value, bounds[at], bounds[at + 1]) for name, value, bounds in values} for at in numbers]


def rows_of(value: Any, start: int, stop: int) -> Any:
    if not isinstance(value, Strings):
        return value[start:stop]
    bounds = value.bounds[start : stop + 1]
    return Strings(value.data[bounds[0] : bounds[-1]], bounds - bounds[0])


def write_arrays(path: Path, stamp: str, arrays: Unjoined) -> None:
    with atomic_write(path) as file:
        dump_arrays(file, stamp, arrays)


def dump_arrays(file: BinaryIO, stamp: str, arrays: Unjoined) -> None:
    entries = [
        (name, np.result_type(*{part.dtype for part in parts}).str, [sum(map(len, parts)), *parts[0].shape[1:]])
        for name, parts in arrays.items()
    ]
    table = json.dumps({"stamp": stamp, "arrays": entries}).encode()
    checksum = 0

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


def map_arrays(path: Path, stamp: str | None, *, copy: bool = False) -> Arrays | None:
    """The stored arrays, or `None` if they are absent, damaged, or made from other data than `stamp`, if given."""
    try:
        with open(path, "rb") as file:
            magic, expected, _ = _HEAD.unpack(file.read(_HEAD.size))
            checksum = 0
            while magic == _MAGIC and (piece := file.read(1 << 18)):
                checksum = zlib.crc32(piece, checksum)
            if magic != _MAGIC or checksum != expected:
                return None
            small = copy or file.tell() < _WORTH_MAPPING
            file.seek(0)
            mapped = file.read() if small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        stored, arrays = parse_arrays(mapped)
        return arrays if stamp in (stored, None) else None
    except (OSError, *MALFORMED):
        return None


def parse_arrays(data: bytes | mmap.mmap) -> tuple[str, Arrays]:
    """The stamp, and views of the arrays. The checksum is not verified. Raises one of `MALFORMED`."""
    offset = _HEAD.size + _HEAD.unpack_from(data)[2]
    table, arrays = json.loads(data[_HEAD.size : offset]), {}
    for name, dtype, shape in table["arrays"]:
        offset += -offset % 64
        arrays[name] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
        offset += arrays[name].nbytes
    return table["stamp"], arrays
