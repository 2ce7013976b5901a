"""Indexes: what one scan of a dataset found, kept in the cache folder and memory-mapped.

The file is a checksum, a JSON table of contents, then raw arrays on 64-byte boundaries.
"""

import functools
import hashlib
import json
import math
import mmap
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.reporting import warn
from jax_loader._base.threads import run_all
from jax_loader._storage.arrays import Strings, bounds_of, encode
from jax_loader._storage.cache_folder import atomic_write, cache_folder, file_lock
from jax_loader._storage.files import FileSet
from jax_loader._storage.scanning import scan_each

# Each value is a `Strings`, or an array of numbers with at least one axis.
Found: TypeAlias = Mapping[str, Any]
_MAGIC = b"JLINDEX1"
_WORTH_MAPPING = 1 << 20  # A mapping holds a descriptor.
_HEAD = struct.Struct("<8sII")  # The magic, the CRC-32 of all that follows the head, and the table's length.


class Index(Mapping[str, Any]):
    """Read-only arrays and `Strings` by name. It pickles as the way to find or build it again, so keep it whole."""

    def __init__(self, kind: str, version: int, files: FileSet, build: Callable[[FileSet], Sequence[Found]]) -> None:
        self._recipe = kind, version, files, build
        path, stamp = _address(kind, version, files)
        arrays = map_arrays(path, stamp)
        if arrays is None:
            with file_lock(path):
                arrays = map_arrays(path, stamp) or _store(path, stamp, _flatten(build(files)))
        self._arrays, self._values = arrays, _values(arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, self._recipe

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def bounds(self, name: str) -> Indices:
        """File `i` gave rows `bounds[i]` up to `bounds[i + 1]` of this value."""
        return self._arrays[f"bounds:{name}"]


def dataset_index(kind: str, version: int, files: FileSet, build: Callable[[FileSet], Found]) -> Index:
    """The result of `build(files)`, computed only if the cache lacks it for these very files.

    `kind` must hold every setting that changes the result, and `version` rise when the code does. `build` must pickle:
    pass a module's function or a `functools.partial` of one.
    """
    return Index(kind, version, files, functools.partial(_whole, build))


def shard_index(
    kind: str,
    version: int,
    files: FileSet,
    scan: Callable[[FileSet, int], Found],
    upgrade: Callable[[Found, int], Found | None] | None = None,
) -> Index:
    """As `dataset_index`, from `scan(files, number)` of each file, in parallel and with progress, joined end to end.

    `upgrade(found, number)` carries over what the version before found in a file, or gives `None` if that needs a scan.
    """
    return Index(kind, version, files, functools.partial(_by_shard, kind, version, scan, upgrade))


def _by_shard(
    kind: str, version: int, scan: Callable[[FileSet, int], Found], upgrade: Any, files: FileSet
) -> list[Found]:
    if upgrade and (old := map_arrays(*_address(kind, version - 1, files))):
        upgraded = run_all(lambda number: upgrade(_of_shard(old, number), number), range(len(files)))
        if all(found is not None for found in upgraded):
            return upgraded
    return scan_each(scan, files)


def _of_shard(arrays: Mapping[str, np.ndarray], number: int) -> Found:
    found = {}
    for name, value in _values(arrays).items():
        rows = np.arange(*arrays[f"bounds:{name}"][number : number + 2])
        found[name] = Strings.of(value.take_bytes(rows)) if isinstance(value, Strings) else value[rows]
    return found


def _values(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    parts = ((key.partition(":")[0], key.partition(":")[2], array) for key, array in arrays.items())
    return {
        name: Strings(array, arrays[f"ends:{name}"]) if role == "text" else array
        for role, name, array in parts
        if role in ("text", "array")
    }


def fingerprint(*parts: Any) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(hashlib.sha256(part.data if isinstance(part, np.ndarray) else encode(str(part))).digest())
    return hasher.hexdigest()[:32]


def _whole(build: Callable[[FileSet], Found], files: FileSet) -> list[Found]:
    return [build(files)]


def _address(kind: str, version: int, files: FileSet) -> tuple[Path, str]:
    """Data that changes in place keeps its path in the cache, so its old index is replaced."""
    name = fingerprint(kind, version, files.store.shown(files.root), files.names.data, files.names.bounds)
    return cache_folder("indexes") / f"{name}.index", fingerprint(files.sizes, files.stamps)


def _flatten(shards: Sequence[Found]) -> dict[str, list[np.ndarray]]:
    arrays = {}
    for name in shards[0]:
        parts = [shard[name] for shard in shards]
        arrays[f"bounds:{name}"] = [bounds_of(map(len, parts))]
        if isinstance(parts[0], Strings):
            shifts = bounds_of(len(part.data) for part in parts)
            arrays[f"text:{name}"] = [part.data for part in parts]
            arrays[f"ends:{name}"] = [shifts[:1], *(p.bounds[1:] + s for p, s in zip(parts, shifts, strict=False))]
        else:
            arrays[f"array:{name}"] = parts
    return arrays


def _store(path: Path, stamp: str, arrays: Mapping[str, Sequence[np.ndarray]]) -> dict[str, np.ndarray]:
    try:
        write_arrays(path, stamp, arrays)
    except OSError as error:
        warn(
            f"Cannot keep an index in {path.parent} ({error.strerror}), so it will be built again next time. "
            "Free some space, or set JAX_LOADER_CACHE to another folder"
        )
    return map_arrays(path, stamp) or {name: np.concatenate(parts) for name, parts in arrays.items()}


def write_arrays(path: Path, stamp: str, arrays: Mapping[str, Sequence[np.ndarray]]) -> None:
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


def map_arrays(path: Path, stamp: str) -> dict[str, np.ndarray] | None:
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
