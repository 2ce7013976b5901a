"""One window of documents, laid out, and how much of each document and source its first units hold."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jax_loader._base.columns import Columns, Indices, Wanted, flat_columns
from jax_loader._nodes.pack.layout import BAD, Layout
from jax_loader._nodes.pack.settings import Packing
from jax_loader._plan.rows import Origins, Rows, with_spans
from jax_loader._plan.user_code import is_sequence
from jax_loader._state.cursor import Cursor
from jax_loader._state.pack_place import Carried, Given, bitmap
from jax_loader._storage.arrays import bounds_of


class Window:
    """The documents that are packed together.

    Args:
        packing: The settings.
        documents: Those that have tokens left.
        lengths: Theirs, in each budget.
        numbers: Each one's number in the window.
        carried: What an earlier graph left of them, if this is its window.
        sources: The paths of the sources whose tokens are counted.
        after: The input's cursor behind the window.
    """

    def __init__(
        self,
        packing: Packing,
        documents: Rows,
        lengths: Indices,
        numbers: Indices,
        carried: Carried,
        sources: Sequence[str],
        after: Cursor,
    ) -> None:
        if carried.cuts:
            documents, lengths = _cut(documents, lengths, numbers, carried)
        self.documents, self.after, self._packing, self._numbers = documents, after, packing, numbers
        self.layout, self.dropped = Layout(packing, lengths, documents.pick), packing.dropped(lengths)
        self.is_followed = False  # Whether the next window has been started on.
        self._size, self._sources = max(packing.window, carried.size), sources
        self._lengths = np.where(lengths[:, 0] == BAD, 1 if packing.concatenates else packing.widths[0], lengths[:, 0])

    @functools.cached_property
    def _pieces(self) -> tuple[Indices, Indices, Indices, Indices]:
        """In the order in which they are given: each piece's first unit, document, first token and end token."""
        if self._packing.concatenates:
            lengths = self._lengths
            return bounds_of(lengths)[:-1], np.arange(len(lengths)), np.zeros_like(lengths), lengths
        rows = np.arange(self.layout.units)
        found = self.layout.segments(self.documents.pick, rows, rows, rows + 1)
        return found.row, found.document, found.start, found.stop

    def given(self, used: int) -> Given:
        packing, (units, documents, _, stops) = self._packing, self._pieces
        if packing.concatenates:
            at = int(units.searchsorted(used, "right")) - 1
            return Given(0, 0, int(self._numbers[at]), used - int(units[at])) if used else Given()
        count, (last, earlier) = int(units.searchsorted(used)), self._ends
        done = np.zeros(self._size, bool)
        done[self._numbers[documents[:count][last[:count]]]] = True
        latest = earlier[: earlier.searchsorted(count)][-1:]
        document, token = (int(it.sum()) for it in (self._numbers[documents[latest]], stops[latest]))
        return nothing_given(packing)._replace(document=document, token=token, last_pieces=bitmap(done))

    @functools.cached_property
    def _ends(self) -> tuple[np.ndarray, Indices]:
        """Which pieces end their documents, and the numbers of the others. Those fill rows, in the documents' order."""
        _, documents, _, stops = self._pieces
        last = (stops == self._lengths[documents]) | (self._packing.overlong != "split")
        return last, np.flatnonzero(~last)

    def tokens(self, start: int, stop: int) -> list[int]:
        """How many tokens of each source these units hold."""
        units, documents, firsts, ends = self._pieces
        if self._packing.concatenates:
            if not self._sources[1:]:
                return [stop - start]
            own = slice(int(units.searchsorted(start, "right")) - 1, int(units.searchsorted(stop)))
            sizes = np.minimum(units[own] + ends[own], stop) - np.maximum(units[own], start)
        else:
            own = slice(*units.searchsorted([start, stop]))
            sizes = ends[own] - firsts[own]
        return np.bincount(self._source_of[documents[own]], sizes, len(self._sources)).astype(np.int64).tolist()

    @functools.cached_property
    def _source_of(self) -> Indices:
        return source_numbers(self.documents, self._sources)


def nothing_given(packing: Packing) -> Given:
    if packing.concatenates:
        return Given()
    step = (packing.widths[0] - (packing.bos is not None)) * (packing.overlong == "split")
    return Given(packing.widths[0], step, 0, 0, bitmap(np.zeros(packing.window, bool)))


def source_numbers(documents: Rows, paths: Sequence[str]) -> Indices:
    """Which of these sources each document comes from."""
    numbers = np.zeros(len(documents), np.int64)
    if paths[1:]:
        known = {path: at for at, path in enumerate(paths)}
        for path, rows in documents.by_path():
            while path and path not in known:  # A source may itself be a concatenation.
                path = path[: path.rfind("/", 0, -1) + 1]
            numbers[rows] = known.get(path, 0)
    return numbers


def _cut(documents: Rows, lengths: Indices, numbers: Indices, carried: Carried) -> tuple[Rows, Indices]:
    cuts, whole, lengths = np.array(carried.cuts), lengths[:, 0], lengths.copy()
    starts, stops, own = np.zeros_like(whole), whole.copy(), numbers.searchsorted(cuts[:, 0])
    stops[own] = np.minimum(cuts[:, 2], whole[own])
    starts[own] = np.minimum(cuts[:, 1], stops[own]).clip(0)
    lengths[:, 0] = stops - starts
    return _Cut(documents, starts, stops, whole), lengths


@dataclass
class _Cut(Rows):
    """Documents, less the tokens that they have given already."""

    whole: Rows
    starts: Indices
    stops: Indices
    sizes: Indices

    def __len__(self) -> int:
        return len(self.starts)

    def pick(self, rows: Indices | slice) -> Rows:
        return _Cut(self.whole.pick(rows), self.starts[rows], self.stops[rows], self.sizes[rows])

    def read(self, wanted: Wanted) -> Columns:
        parts = list(zip(self.starts.tolist(), self.stops.tolist(), self.sizes.tolist(), strict=True))
        return {
            name: [
                value[start:stop] if is_sequence(value) and len(value) == size else value
                for value, (start, stop, size) in zip(column, parts, strict=True)
            ]
            for name, column in flat_columns(self.whole.read(wanted)).items()
        }

    def origins(self) -> list[Origins]:
        return list(map(with_spans, self.whole.origins(), self.starts.tolist(), self.stops.tolist()))

    def by_path(self) -> list[tuple[str, Indices]]:
        return self.whole.by_path()
