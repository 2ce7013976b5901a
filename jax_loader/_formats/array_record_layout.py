"""Where the chunks of an ArrayRecord file lie. The library decodes and verifies them, but does not tell their places.

The file is a run of Riegeli chunks, each a 40-byte header and data. A 24-byte block header cuts in every 64 KiB. The
last block holds a postscript that points to the footer, and records fill the chunks before the footer.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jax_loader._base.errors import LoaderError
from jax_loader._storage.store import Data
from jax_loader._storage.window import Window

_BLOCK, _BLOCK_HEADER = 1 << 16, 24
_USABLE = _BLOCK - _BLOCK_HEADER
_HEADER = struct.Struct("<8xQ8xQQ")  # The data's size; the type, under the count of records; the decoded size.
_FIRST_CHUNK = 64
_SIGNATURE = bytes.fromhex("83af70d10d884a3f")
_FOOTER_FIELD = b"\x08"


class Chunk(NamedTuple):
    start: int
    stop: int
    records: int
    decoded_bytes: int


def footer_offset(read: Callable[[int, int], bytes], size: int, shown: str) -> int:
    if read(0, len(_SIGNATURE)) != _SIGNATURE:
        raise LoaderError(
            f"{shown} is not an ArrayRecord file. If it is no shard, leave it out with a narrower pattern"
        )
    if size % _BLOCK == 0:
        start = size - _BLOCK + _BLOCK_HEADER + _HEADER.size
        # Uncompressed, with three bytes of record sizes; then the first record, whose first field is the offset.
        postscript = read(start, start + 16)
        if postscript[:2] == b"\0\3" and postscript[5:6] == _FOOTER_FIELD:
            offset = 0
            for place, byte in enumerate(postscript[6:]):
                offset |= (byte & 0x7F) << 7 * place
                if byte < 0x80:
                    break
            if _FIRST_CHUNK <= offset < size - _BLOCK:
                return offset
    raise LoaderError(
        f"{shown} is truncated: it stops at offset {size:,} with no footer. "
        "Copy it again, or check that its writer was closed"
    )


def chunks(window: Window, footer: int, shown: str) -> Iterator[Chunk]:
    """Those that hold records."""
    start = _FIRST_CHUNK
    while start < footer:
        stored = window.at(start, _HEADER.size + _BLOCK_HEADER)
        cut = -start % _BLOCK
        size, kind_and_count, decoded = _HEADER.unpack_from(stored[:cut] + stored[cut + _BLOCK_HEADER :])
        kind, records = kind_and_count & 0xFF, kind_and_count >> 8
        size += _HEADER.size
        stop = start + size + _BLOCK_HEADER * ((size + (start + _USABLE - 1) % _BLOCK) // _USABLE)
        # A chunk spans at least a byte for each record, and cannot end inside or just after a block header.
        least = start + records
        stop = max(stop, least + max(0, -least % _BLOCK - _USABLE + 1))
        if stop > footer or kind not in b"rtpsm" or decoded >= 2**63:
            raise LoaderError(f"{shown} is damaged: there is no valid chunk at offset {start:,}. Copy it again")
        if records:
            yield Chunk(start, stop, records, decoded)
        start = stop


def last_bytes(stored: Data, start: int, count: int) -> bytes:
    """The end of the chunk at `start`, without block headers. An uncompressed chunk ends with its records."""
    view, pieces, stop, left = memoryview(stored), [], len(stored), count
    while left > 0 and stop > 0:
        block = (start + stop - 1) // _BLOCK * _BLOCK - start
        pieces.append(view[max(block + _BLOCK_HEADER, stop - left, 0) : stop])
        stop, left = block, left - len(pieces[-1])
    return b"".join(reversed(pieces))
