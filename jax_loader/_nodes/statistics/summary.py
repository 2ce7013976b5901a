"""Running moments and quantiles of each column of a table.

Both work on blocks of a fixed size, so no bit of a result depends on how the rows were divided up to be read.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_VALUES_IN_A_BLOCK = 1 << 18
_SORTED_AT_ONCE = 1 << 14


class _Blocks:
    """Cuts the rows that it is given into blocks of one size."""

    def __init__(self, size: int) -> None:
        self._size, self._held, self._count = size, list[np.ndarray](), 0

    def add(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        while self._count + len(rows) >= self._size:
            head, rows = np.split(rows, [self._size - self._count])
            block, self._held, self._count = np.concatenate([*self._held, head]), [], 0
            yield block
        if len(rows):
            self._held.append(rows.copy())  # A view would keep all of its chunk in memory.
            self._count += len(rows)

    def rest(self) -> list[np.ndarray]:
        return [np.concatenate(self._held)] if self._held else []


class Moments:
    """Blocks are merged by the update of Chan, Golub and LeVeque, which loses nothing to a large mean."""

    def __init__(self, width: int) -> None:
        self._blocks, self._count = _Blocks(max(1, _VALUES_IN_A_BLOCK // width)), 0
        self._mean, self._squares = np.zeros(width), np.zeros(width)
        self._least: list[np.ndarray] = []
        self._most: list[np.ndarray] = []

    def add(self, rows: np.ndarray) -> None:
        for block in self._blocks.add(rows):
            self._merge(block)

    @np.errstate(invalid="ignore", over="ignore")
    def _merge(self, block: np.ndarray) -> None:
        columns = np.ascontiguousarray(block.T)  # NumPy is quick, and sums in pairs, only along the last axis.
        self._least = [np.min([*self._least, columns.min(1)], 0)]
        self._most = [np.max([*self._most, columns.max(1)], 0)]
        wide, count = columns.astype(np.float64), self._count + len(block)
        mean, share = wide.mean(1), len(block) / count
        shift = mean - self._mean
        self._squares += np.square(wide - mean[:, None]).sum(1) + np.square(shift) * (self._count * share)
        self._mean = np.where(np.isfinite(shift), self._mean + shift * share, self._mean + mean)
        self._count = count

    def finish(self) -> dict[str, Any]:
        for block in self._blocks.rest():
            self._merge(block)
        std = np.sqrt(self._squares / self._count)
        return {"count": self._count, "mean": self._mean, "std": std, "min": self._least[0], "max": self._most[0]}


class Quantiles:
    """The deterministic sketch of Munro and Paterson, for all columns at once.

    A full block is sorted, and every other value goes up a level, where it counts twice. Taking the odd and the even
    ones in turn, each level moves a rank by at most 1 part in 32,768, so 32 levels stay within 0.1%.
    """

    def __init__(self) -> None:
        self._blocks = _Blocks(_SORTED_AT_ONCE)
        self._levels: list[np.ndarray | None] = []  # Half a block or nothing, with the columns first.
        self._halvings: list[int] = []

    def add(self, rows: np.ndarray) -> None:
        for block in self._blocks.add(rows):
            self._halve(0, np.ascontiguousarray(block.T))

    def _halve(self, level: int, columns: np.ndarray) -> None:
        if level == len(self._levels):
            self._levels.append(None)
            self._halvings.append(0)
        columns.sort()
        half, held = columns[:, self._halvings[level] % 2 :: 2].copy(), self._levels[level]
        self._halvings[level] += 1
        self._levels[level] = half if held is None else None
        if held is not None:
            self._halve(level + 1, np.concatenate([held, half], 1))

    @np.errstate(invalid="ignore")
    def finish(self, shares: Sequence[float], least: np.ndarray, most: np.ndarray) -> np.ndarray:
        """With a row for each share. They are NumPy's own for less than a block of rows."""
        if not self._levels:
            return np.asarray(np.quantile(self._blocks.rest()[0].astype(np.float64), shares, axis=0))
        parts = [(rows.T, 1) for rows in self._blocks.rest()]
        parts += [(held, 2 << level) for level, held in enumerate(self._levels) if held is not None]
        weights = np.concatenate([np.full(columns.shape[1], weight) for columns, weight in parts])
        found, ranks = np.empty((len(shares), len(least))), np.multiply(shares, weights.sum())
        for column in range(len(least)):
            order = (values := np.concatenate([columns[column] for columns, _ in parts])).argsort(kind="stable")
            found[:, column] = values[order[weights[order].cumsum().searchsorted(ranks)]]
        found[np.equal(shares, 0)], found[np.equal(shares, 1)] = least, most
        return np.where(np.isnan(most), np.nan, found)
