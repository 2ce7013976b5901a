"""Finds a TFRecord file's records. Each is its length, that length's checksum, its bytes, and their checksum."""

from __future__ import annotations

import array

import numpy as np

from jax_loader._base.errors import LoaderError
from jax_loader._base.limits import limits
from jax_loader._formats.checksums import crc32c
from jax_loader._formats.example_schema import Survey
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found
from jax_loader._storage.store import Data
from jax_loader._storage.strings import Strings
from jax_loader._storage.unpack import Unpacked
from jax_loader._storage.window import Window

HEAD, TAIL = 12, 4
_MOST_HEADS = 1 << 16


def is_tfrecord(head: bytes) -> bool:
    return len(head) >= HEAD and is_intact(head[:8], head[8:HEAD])


def is_intact(data: Data, checksum: Data) -> bool:
    """Whether `checksum` is the masked CRC-32C of `data`."""
    crc = crc32c()(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF == int.from_bytes(checksum, "little")


def scan_tfrecord(shards: Unpacked, raw: bool, files: FileSet, number: int) -> Found:
    return index_tfrecord(shards.window(number), files.path(number), raw)


def index_tfrecord(window: Window, shown: str, raw: bool) -> Found:
    """The `starts` and `sizes` of the records' bytes, and a `survey` of their features."""
    starts, survey = array.array("q"), Survey(shown)
    lengths: dict[bytes, int] = {}  # By head, for those whose checksum has held.
    size, largest = window.size, -1 if raw else limits.record_bytes
    offset, head = 0, window.at(0, HEAD)
    while offset < size:
        if (length := lengths.get(head)) is None:
            if len(head) == HEAD and not is_tfrecord(head):
                raise _damaged(shown, len(starts), offset)
            length = int.from_bytes(head[:8], "little")
            if len(lengths) < _MOST_HEADS:
                lengths[head] = length
        start = offset + HEAD
        if start + length + TAIL > size:
            raise LoaderError(
                f"{shown} is truncated: it stops at offset {size:,}, inside record {len(starts):,}, which starts at "
                f"offset {offset:,}. Copy it again, or check that its writer was closed"
            )
        starts.append(start)
        offset = start + length + TAIL
        if length > largest:
            head = window.at(offset, HEAD)
        else:
            record, after = window.at(start, length), window.at(start + length, TAIL + HEAD)
            if is_intact(record, after[:TAIL]):
                survey.add(record)
            head = after[TAIL:]
    found = np.frombuffer(starts, np.int64)
    sizes = np.diff(found, append=size + HEAD) - (HEAD + TAIL)
    return {"starts": found, "sizes": sizes, "survey": Strings.of([survey.to_json()])}


def _damaged(shown: str, record: int, offset: int) -> LoaderError:
    if not offset:
        return LoaderError(f"{shown} is not a TFRecord file. If it is no shard, leave it out with a narrower pattern")
    return LoaderError(f"{shown} is damaged: the length of record {record:,}, at offset {offset:,}, fails its checksum")
