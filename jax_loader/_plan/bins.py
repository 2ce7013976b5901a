"""Which documents share a row under `"best_fit"`. The order is frozen."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import TypeAlias

# (document, first token, end token)
Piece: TypeAlias = tuple[int, int, int]


def best_fit(pieces: Sequence[Piece], capacity: int) -> list[list[Piece]]:
    """Longest first, each into the fullest row that has room."""
    rows: list[list[Piece]] = []
    room: list[tuple[int, int]] = []  # (free tokens, row), sorted.
    for piece in sorted(pieces, key=lambda piece: piece[1] - piece[2]):
        size = piece[2] - piece[1]
        at = bisect.bisect_left(room, (size, 0))
        if at == len(room):
            free, row = capacity, len(rows)
            rows.append([])
        else:
            free, row = room.pop(at)
        rows[row].append(piece)
        if free > size:
            bisect.insort(room, (free - size, row))
    # Rows follow the stream's order of their longest document. Left as they are, they would run from long to short.
    return [sorted(row) for row in sorted(rows, key=lambda row: row[0])]
