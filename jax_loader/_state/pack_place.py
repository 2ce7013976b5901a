"""A packer's place in its window of documents, told so that other settings and other sources can go on from it."""

from __future__ import annotations

import functools
import struct
from typing import NamedTuple, TypeAlias

import numpy as np

from jax_loader._base.columns import Indices

_USED, _HEAD = struct.Struct("<Q"), struct.Struct("<Q9I")
_COUNT, _CUT = struct.Struct("<IQ"), struct.Struct("<3I")
Tokens: TypeAlias = tuple[tuple[int, int], ...]  # A digest of each source's path, and a count.
WHOLE = 2**32 - 1  # The end of a document, whatever its length.


class Carried(NamedTuple):
    """What was left of a window when the graph changed. It is the next window, and the new graph follows it."""

    size: int = 0  # In documents.
    left: bytes = b""  # A bitmap of those that have tokens left.
    cuts: tuple[tuple[int, int, int], ...] = ()  # (document, first token, end token), for those that were begun.

    def documents(self) -> Indices:
        return np.flatnonzero(np.unpackbits(np.frombuffer(self.left, np.uint8), count=self.size))


class Given(NamedTuple):
    """The tokens of a window that rows have held. Documents are numbered as in the window."""

    width: int = 0  # Of a row, where documents stay whole. 0 where they are concatenated.
    step: int = 0  # The tokens in each later piece of a document that is split.
    document: int = 0  # Documents before it are done, but for the last piece of each where they stay whole.
    token: int = 0  # So far has that document come.
    last_pieces: bytes = b""  # A bitmap of the documents whose last or only piece has been given.


class PackPlace(NamedTuple):
    used: int = 0  # Units of the window. Format 1 has only this.
    given: Given = Given()
    tokens: Tokens = ()  # Given in this epoch. Empty where a state of format 1 had begun it.
    carried: Carried = Carried()
    edited: bool = False  # The graph has changed during this epoch, so its rows cannot be worked out from its start.

    def pack(self) -> bytes:
        given, carried = self.given, self.carried
        sizes = len(given.last_pieces), len(self.tokens), carried.size, len(carried.cuts), self.edited
        parts = [_HEAD.pack(self.used, *given[:4], *sizes), given.last_pieces]
        parts += [_COUNT.pack(*count) for count in self.tokens]
        return b"".join([*parts, carried.left, *(_CUT.pack(*cut) for cut in carried.cuts)])

    @staticmethod
    def of(extra: bytes) -> PackPlace:
        """Raises `struct.error` for words that are not one."""
        if len(extra) == _USED.size:
            return PackPlace(*_USED.unpack(extra))
        used, *given, bitmap, sources, size, cuts, edited = _HEAD.unpack_from(extra)
        layout = _rest(bitmap, sources, size, cuts)
        last_pieces, counts, left, own_cuts = layout.unpack(extra[_HEAD.size :])
        carried = Carried(size, left, tuple(_CUT.iter_unpack(own_cuts)))
        return PackPlace(used, Given(*given, last_pieces), tuple(_COUNT.iter_unpack(counts)), carried, bool(edited))  # type: ignore[call-arg]


@functools.lru_cache(maxsize=64)
def _rest(bitmap: int, sources: int, size: int, cuts: int) -> struct.Struct:
    return struct.Struct(f"<{bitmap}s{sources * _COUNT.size}s{bitmap_bytes(size)}s{cuts * _CUT.size}s")


def bitmap_bytes(bits: int) -> int:
    return -(-bits // 32) * 4


def bitmap(bits: np.ndarray) -> bytes:
    return np.packbits(bits).tobytes().ljust(bitmap_bytes(len(bits)), b"\0")


def held_documents(place: PackPlace) -> int:
    """How many of the window's documents must come again as they were, to tell which of them are left."""
    given = place.given
    done = np.flatnonzero(np.unpackbits(np.frombuffer(given.last_pieces, np.uint8)))
    return max(place.carried.size, given.document + bool(given.token), int(done.max(initial=-1)) + 1)


def tokens_left(place: PackPlace, count: int, lengths: Indices | None) -> tuple[Indices, Indices]:
    """The first and the end token of what is left of each held document. Only split documents need their `lengths`."""
    given, carried, numbers = place.given, place.carried, np.arange(count)
    starts, stops = np.zeros(count, np.int64), np.full(count, 0 if carried.size else WHOLE)
    stops[carried.documents()] = WHOLE
    for document, start, stop in carried.cuts:
        starts[document], stops[document] = start, stop
    begun = np.where(numbers == given.document, given.token, 0)
    if not given.width:
        return starts + begun, np.where(numbers < given.document, 0, stops)
    done = np.unpackbits(np.frombuffer(given.last_pieces, np.uint8), count=count).astype(bool)
    last = np.zeros(count, np.int64)  # Where each one's last piece begins.
    if lengths is not None:
        beyond = np.minimum(stops, lengths) - starts - given.width
        last = np.where(beyond > 0, given.width + (beyond - 1) // given.step * given.step, 0)
    return starts + np.where(numbers < given.document, last, begun), np.where(done, starts + last, stops)
