"""Which parts of which documents share a row, from their lengths alone. The order is frozen."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import RecordError
from jax_loader._nodes.pack.settings import Packing
from jax_loader._plan.rows import Origins, Rows
from jax_loader._plan.user_code import record_error
from jax_loader._storage.arrays import bounds_of

BAD = -1  # The length of a record that cannot be read. It keeps a place, and the step that holds it reports it.
Documents: TypeAlias = Callable[[Indices], Rows]  # From rising numbers.
_Segment: TypeAlias = tuple[int, int, int]  # (document, first token, end token), in the first budget.


class Segments(NamedTuple):
    """The parts of documents that some rows hold, in order. The arrays have an entry for each part."""

    documents: Documents
    row: Indices
    document: Indices
    start: Indices
    stop: Indices
    lengths: Indices  # Of the whole document, in each budget.

    def origin(self, document: int) -> Origins:
        return self.documents(np.array([document])).origins()[0]


class Layout:
    """Some documents, measured in units: tokens where they are concatenated, and rows where they stay whole.

    Attributes:
        windows: The first unit of each window of documents, and the end of the last.
    """

    def __init__(self, packing: Packing, lengths: Indices, documents: Documents) -> None:
        self._packing, firsts = packing, range(0, len(lengths), packing.window)
        self._lengths = np.where(lengths == BAD, 1 if packing.concatenates else packing.widths, lengths)
        if packing.concatenates:
            self._filled = np.flatnonzero(self._lengths)
            self._bounds = bounds_of(self._lengths[self._filled, 0])
            self.windows = self._bounds[self._filled.searchsorted([*firsts, len(lengths)])]
        else:
            planned = [self._rows(first, documents) for first in firsts]
            self._pieces = np.concatenate([pieces for pieces, _ in planned])
            self._bounds = bounds_of(np.concatenate([counts for _, counts in planned]))
            self.windows = bounds_of(len(counts) for _, counts in planned)
        self.units = int(self.windows[-1])

    def row_ends(self, start: int, count: int) -> Indices:
        """The unit at which each of up to `count` rows ends, from `start` on. The last may lie past these documents."""
        width = self._packing.widths[0] if self._packing.concatenates else 1
        if self._packing.bos is None or not self._packing.concatenates:
            return start + width * np.arange(1, min(count, -((start - self.units) // width)) + 1)
        ends: list[int] = []
        while start < self.units and len(ends) < count:
            ends.append(start := start + width - int(self._bounds[self._bounds.searchsorted(start)] != start))
        return np.array(ends, np.int64)

    def segments(self, documents: Documents, rows: Indices, starts: Indices, stops: Indices) -> Segments:
        """Row `rows[i]` holds the units from `starts[i]` to `stops[i]`."""
        if not self._packing.concatenates:
            owner, pieces = _runs(self._bounds[starts], self._bounds[stops])
            document, start, stop = self._pieces[pieces].T
        else:
            owner, filled = _runs(self._bounds.searchsorted(starts, "right") - 1, self._bounds.searchsorted(stops))
            document, begin, end = self._filled[filled], self._bounds[filled], self._bounds[filled + 1]
            start, stop = np.maximum(starts[owner] - begin, 0), np.minimum(stops[owner], end) - begin
        return Segments(documents, rows[owner], document, start, stop, self._lengths[document])

    def _rows(self, first: int, documents: Documents) -> tuple[Indices, Indices]:
        """One window's pieces, row by row, and how many each row has."""
        packing = self._packing
        lengths, width, extra = (
            self._lengths[first : first + packing.window],
            packing.widths[0],
            packing.bos is not None,
        )
        overlong = (lengths > packing.widths).any(1)
        if packing.overlong == "error" and overlong.any():
            raise self._too_long(documents, first + int(overlong.argmax()))
        kept = np.flatnonzero(lengths.any(1) & ~(overlong & (packing.overlong == "drop")))
        pieces: list[_Segment] = []
        for document, length in zip((first + kept).tolist(), lengths[kept, 0].tolist(), strict=True):
            pieces.append((document, 0, min(length, width)))
            if length > width and packing.overlong == "split":
                step = width - extra
                pieces += [(document, start, min(start + step, length)) for start in range(width, length, step)]
        sizes = [stop - start + (extra and start > 0) for _, start, stop in pieces]
        if len(packing.widths) == 1 and packing.max_segments is None:
            rows = best_fit(sizes, width)
        else:
            others = np.minimum(self._lengths[[piece[0] for piece in pieces], 1:], packing.widths[1:])
            needs = np.column_stack([sizes, others, np.ones(len(sizes))]).astype(np.int64)
            rows = best_fit_of_several(needs, np.array([*packing.widths, packing.max_segments or 2**31]))
        # Rows follow the stream's order of their longest document. Left as they are, they would run from long to short.
        order = [piece for row in sorted(rows) for piece in sorted(row)]
        return np.array(pieces, np.int64).reshape(-1, 3)[order], np.fromiter(map(len, sorted(rows)), np.int64)

    def _too_long(self, documents: Documents, document: int) -> RecordError:
        sizes = zip(self._packing.budgets.items(), self._lengths[document].tolist(), strict=True)
        (name, width), length = next(entry for entry in sizes if entry[1] > entry[0][1])
        fixes = '"truncate", "split" or "drop"' if len(self._packing.widths) == 1 else '"truncate" or "drop"'
        reason = (
            f"it has {length:,} tokens{f' in {name!r}' * bool(name)}, and a row holds {width:,}. Pass overlong={fixes}"
        )
        return record_error(documents(np.array([document])).origins()[0], reason)


def _runs(starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
    """Every number in these ranges, after the number of the range that it is in."""
    counts = stops - starts
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) + (stops - counts.cumsum())[owner]


def best_fit(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Which pieces share a row: longest first, each into the fullest row that has room."""
    rows: list[list[int]] = []
    room: list[tuple[int, int]] = []  # (free tokens, row), sorted.
    for piece in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        size = sizes[piece]
        at = bisect.bisect_left(room, (size, 0))
        if at == len(room):
            free, row = capacity, len(rows)
            rows.append([])
        else:
            free, row = room.pop(at)
        rows[row].append(piece)
        if free > size:
            bisect.insort(room, (free - size, row))
    return rows


def best_fit_of_several(needs: Indices, capacities: Indices) -> list[list[int]]:
    """The same under several budgets. A row takes the largest piece left, then those best suited to the room it has."""
    shares = (needs << 14) // capacities + (needs > 0)  # Integers, so that every host agrees.
    left, rows = np.argsort(-shares.max(1), kind="stable"), []
    while len(left):
        row, free, fitting, at = [], capacities, left, 0
        while len(fitting):
            row.append(int(fitting[at]))
            free, fitting = free - needs[fitting[at]], np.delete(fitting, at)
            fitting = fitting[(needs[fitting] <= free).all(1)]
            at = int((shares[fitting] @ ((free << 14) // capacities)).argmax()) if len(fitting) else 0
        rows.append(row)
        left = left[~np.isin(left, row, kind="table")]
    return rows
