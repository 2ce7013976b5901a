"""Random access into an Arrow IPC stream, which has no table of contents of its own.

pyarrow does not say where a message lies or which dictionary it replaces, so this reads those few header fields.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.limits import beyond, limits

SCHEMA, DICTIONARY, BATCH = 1, 2, 3
# For a dictionary, `value` is its id. For a batch, it is the number of rows.
MESSAGE = np.dtype([("kind", "<i8"), ("start", "<i8"), ("stop", "<i8"), ("value", "<i8"), ("delta", "<i8")])


def scan_messages(read: Callable[[int, int], bytes], size: int) -> NDArray[Any]:
    """Every message of a stream. `read(start, count)` gives its bytes. Raises `ValueError` if it is damaged."""
    messages: list[tuple[int, ...]] = []
    at = 0
    while at < size:
        prefix = read(at, min(8, size - at))
        skip = 8 if prefix[:4] == b"\xff\xff\xff\xff" else 4  # Streams from before Arrow 0.15 have no marker.
        length = int.from_bytes(prefix[skip - 4 : skip], "little")
        if at + skip + length > size:
            raise ValueError(f"it is truncated, in the message at byte {at:,}" if at else "it has no Arrow header")
        if not length:
            break
        if length > limits.record_bytes:
            raise ValueError(beyond("record_bytes", f"the size of the header at byte {at:,}", length))
        try:
            kind, body, value, delta = _header(read(at + skip, length))
        except struct.error:
            kind = body = value = delta = -1
        if min(body, value) < 0 or kind not in ((DICTIONARY, BATCH) if messages else (SCHEMA,)):
            raise ValueError(f"the message at byte {at:,} is damaged")
        stop = at + skip + length + body
        if stop > size:
            raise ValueError(f"it is truncated, in the message at byte {at:,}")
        messages.append((kind, at, stop, value, delta))
        at = stop
    if not messages:
        raise ValueError("it has no Arrow header")
    return np.array(messages, MESSAGE)


def _header(data: bytes) -> tuple[int, int, int, int]:
    """Reads the FlatBuffers tables of Arrow's Message.fbs."""

    def place(table: int, slot: int) -> int:
        layout = table - struct.unpack_from("<i", data, table)[0]
        entry = 4 + 2 * slot
        present = entry < struct.unpack_from("<H", data, layout)[0]
        return int(struct.unpack_from("<H", data, layout + entry)[0]) if present else 0

    def scalar(table: int, slot: int, code: str) -> int:
        offset = place(table, slot)
        return int(struct.unpack_from(code, data, table + offset)[0]) if offset else 0

    message = struct.unpack_from("<I", data)[0]
    kind, body = scalar(message, 1, "B"), scalar(message, 3, "<q")
    inner = message + place(message, 2) + scalar(message, 2, "<I")
    value = 0 if kind == SCHEMA else scalar(inner, 0, "<q")
    return kind, body, value, scalar(inner, 2, "B") if kind == DICTIONARY else 0


def needed_for(messages: NDArray[Any], batch: int) -> list[tuple[int, int]]:
    """The byte ranges of the shortest stream that ends with this batch."""
    last = np.flatnonzero(messages["kind"] == BATCH)[batch]
    dictionaries: dict[int, list[int]] = {}
    for at in np.flatnonzero(messages["kind"][:last] == DICTIONARY).tolist():
        id_ = int(messages["value"][at])
        dictionaries[id_] = [*dictionaries.get(id_, []), at] if messages["delta"][at] else [at]
    chosen = messages[[0, *sorted(at for parts in dictionaries.values() for at in parts), last]]
    return list(zip(chosen["start"].tolist(), chosen["stop"].tolist(), strict=True))


class Spliced(io.RawIOBase):
    """Whole messages, read as one stream without a copy."""

    def __init__(self, parts: Sequence[bytes | memoryview]) -> None:
        self._parts = [memoryview(part) for part in reversed(parts)]

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        while self._parts and not self._parts[-1]:
            self._parts.pop()
        if not self._parts:
            return b""
        piece, self._parts[-1] = self._parts[-1][:size], self._parts[-1][size:]
        return piece
