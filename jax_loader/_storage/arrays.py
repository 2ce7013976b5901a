"""Ragged data in flat arrays: runs laid end to end, the rows that fall in them, and strings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Indices


def locate(bounds: Indices, indices: Indices) -> Indices:
    """The run that holds each index, where run `i` is `bounds[i]` up to `bounds[i + 1]`. Runs may be empty."""
    return np.searchsorted(bounds, indices, side="right") - 1


def groups(ids: Indices) -> list[tuple[int, Indices]]:
    """Each distinct id, with the rising positions that hold it."""
    if not len(ids):
        return []
    if ids[0] == ids[-1] and (ids == ids[0]).all():
        return [(ids[0].item(), np.arange(len(ids)))]
    order = np.argsort(ids, kind="stable")
    ranked = ids[order]
    starts = [0, *(np.flatnonzero(ranked[1:] != ranked[:-1]) + 1).tolist()]
    stops = [*starts[1:], len(ids)]
    return [(id_, order[a:b]) for id_, a, b in zip(ranked[starts].tolist(), starts, stops, strict=True)]


def coalesce(
    ids: Indices, starts: Indices, stops: Indices, gap: int, most: int, waste: float = 0
) -> tuple[list[list[int]], list[int]]:
    """Joins ranges of one file that lie within `gap`, up to `most` bytes.

    Wider gaps are bridged too, while together they come to at most `waste` times the bytes wanted of their span.
    Returns the spans as `[id, start, stop]`, and the span that holds each range.
    """
    spans: list[list[int]] = []
    span_of = [0] * len(ids)
    order = np.lexsort((starts, ids))
    ranked = (array.tolist() for array in (order, ids[order], starts[order], stops[order]))
    spare = 0.0
    for row, id_, start, stop in zip(*ranked, strict=True):
        spare += (earned := waste * (stop - start))
        near = spans and (last := spans[-1])[0] == id_ and stop - last[1] <= most
        if near and ((skipped := start - last[2]) <= gap or skipped <= spare):
            last[2] = max(last[2], stop)
            spare -= skipped if skipped > gap else 0
        else:
            spans.append([id_, start, stop])
            spare = earned
        span_of[row] = len(spans) - 1
    return spans, span_of


def encode(text: str) -> bytes:
    """UTF-8 whatever the locale. File names that are not UTF-8 survive the round trip."""
    return text.encode("utf-8", "surrogateescape")


def decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


@dataclass(frozen=True, eq=False, repr=False)
class Strings:
    """A read-only sequence of `str` that costs 8 bytes an item beyond the text."""

    data: NDArray[np.uint8]
    bounds: Indices  # Item `i` is `data[bounds[i] : bounds[i + 1]]`.

    @classmethod
    def of(cls, items: Iterable[str | bytes]) -> Strings:
        parts = [encode(item) if isinstance(item, str) else item for item in items]
        return cls(np.frombuffer(b"".join(parts), np.uint8), bounds_of(np.fromiter(map(len, parts), np.int64)))

    @classmethod
    def joined(cls, parts: Sequence[Strings]) -> Strings:
        lengths = np.concatenate([np.diff(part.bounds) for part in parts])
        return cls(np.concatenate([part.data for part in parts]), bounds_of(lengths))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> str:
        return decode(self.bytes_at(index))

    def bytes_at(self, index: int) -> bytes:
        index = range(len(self))[index]
        return self.data[self.bounds[index] : self.bounds[index + 1]].tobytes()

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), 4096):
            yield from self.take(np.arange(start, min(start + 4096, len(self))))

    def take(self, indices: Indices) -> list[str]:
        return [decode(item) for item in self.take_bytes(indices)]

    def take_bytes(self, indices: Indices) -> list[bytes]:
        data, starts, stops = self.data.data, self.bounds[indices].tolist(), self.bounds[indices + 1].tolist()
        return [data[start:stop].tobytes() for start, stop in zip(starts, stops, strict=True)]


def bounds_of(counts: Iterable[int]) -> Indices:
    """Where each of these runs starts when they are laid end to end, and where the last one stops."""
    lengths = counts if isinstance(counts, np.ndarray) else np.fromiter(counts, np.int64)
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])
