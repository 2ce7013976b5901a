"""Planned rows: decided, but not yet read."""

from __future__ import annotations

import abc
import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jax_loader._base.columns import Columns, Indices, Wanted, interleave, named, pick
from jax_loader._base.errors import Origin
from jax_loader._base.nesting import are_related
from jax_loader._plan.scope import Scope

# A packed or zipped row has several.
Origins: TypeAlias = Origin | list[Origin]


class Rows(abc.ABC):
    """Some rows, each resolved to the records that it needs."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def pick(self, rows: Indices | slice) -> Rows:
        """Some of these rows, in rising order."""

    @abc.abstractmethod
    def read(self, wanted: Wanted) -> Columns: ...

    @abc.abstractmethod
    def origins(self) -> list[Origins]: ...

    def lengths(self, field: str) -> Indices | None:
        """`len` of this field in each row, if that is known without reading."""
        return None

    def read_ahead(self) -> None:  # noqa: B027
        """Starts fetching the shards that hold these rows, where they must be fetched whole."""

    def by_path(self) -> list[tuple[str, Indices]]:
        """The rows, grouped by the `Scope.path` of the source that each comes from."""
        paths = np.array([flat_origins([own])[0].source + "/" for own in self.origins()])
        return [(path, np.flatnonzero(paths == path)) for path in np.unique(paths).tolist()]

    def holding(self, columns: Columns) -> Rows:
        """The same rows, once these columns have been read from them."""
        return BufferedRows(columns, np.arange(len(self)), lambda row: self.pick(slice(row, row + 1)).origins()[0])


class RowRange(NamedTuple):
    """Consecutive rows of the global stream. A host resolves only those that it needs."""

    size: int
    # `at(rows, attempt)`. From attempt 1 on, it gives substitutes for rows that turned out bad.
    at: Callable[[Indices, int], Rows]

    def whole(self) -> Rows:
        return self.at(np.arange(self.size), 0)


def chain(spans: Sequence[RowRange]) -> RowRange:
    if len(spans) == 1:
        return spans[0]
    starts = np.cumsum([0, *(span.size for span in spans)])

    def at(rows: Indices, attempt: int) -> Rows:
        which = np.searchsorted(starts, rows, side="right") - 1
        return gather(which, lambda part, own: spans[part].at(rows[own] - starts[part], attempt))

    return RowRange(int(starts[-1]), at)


def gather(which: Indices, resolve: Callable[[int, Indices], Rows]) -> Rows:
    """Rows from several parts: `resolve(part, rows)` gives those for which `which` is `part`."""
    groups = [(part, np.flatnonzero(which == part)) for part in np.unique(which).tolist()]
    return Interleaved([(own, resolve(part, own)) for part, own in groups], len(which))


def flat_origins(origins: Sequence[Origins]) -> list[Origin]:
    return [origin for entry in origins for origin in (entry if isinstance(entry, list) else [entry])]


def with_spans(origins: Origins, start: int, stop: int, column: int = 0) -> list[Origin]:
    """The origins of some tokens of a document, which may itself be the rest of one, from this column of a row on."""
    found = list(map(copy.copy, flat_origins([origins])))
    for origin in found:
        cut = origin.span[0] if origin.span else 0
        vars(origin).update(span=(cut + start, cut + stop), row_span=(column, column + stop - start))
    return found


class Interleaved(Rows):
    def __init__(self, parts: Sequence[tuple[Indices, Rows]], count: int) -> None:
        self._parts, self._count = parts, count

    def __len__(self) -> int:
        return self._count

    def pick(self, rows: Indices | slice) -> Rows:
        chosen = np.arange(*rows.indices(self._count)) if isinstance(rows, slice) else rows
        parts = []
        for own, part in self._parts:
            within = np.minimum(np.searchsorted(own, chosen), len(own) - 1)
            if (found := np.flatnonzero(own[within] == chosen)).size:
                parts.append((found, part.pick(within[found])))
        return Interleaved(parts, len(chosen))

    def read(self, wanted: Wanted) -> Columns:
        return interleave([(own, part.read(wanted)) for own, part in self._parts], self._count)

    def origins(self) -> list[Origins]:
        origins: list[Any] = [None] * self._count
        for own, part in self._parts:
            for row, origin in zip(own.tolist(), part.origins(), strict=True):
                origins[row] = origin
        return origins

    def read_ahead(self) -> None:
        for _, part in self._parts:
            part.read_ahead()

    def by_path(self) -> list[tuple[str, Indices]]:
        return [(path, own[rows]) for own, part in self._parts for path, rows in part.by_path()]

    def lengths(self, field: str) -> Indices | None:
        lengths = np.empty(self._count, np.int64)
        for own, part in self._parts:
            if (found := part.lengths(field)) is None:
                return None
            lengths[own] = found
        return lengths


class BufferedRows(Rows):
    """Rows that a stream had to read in order to plan."""

    def __init__(self, columns: Columns, rows: Indices, origin: Callable[[int], Origins]) -> None:
        self._columns, self._rows, self._origin = columns, rows, origin

    def __len__(self) -> int:
        return len(self._rows)

    def pick(self, rows: Indices | slice) -> Rows:
        return BufferedRows(self._columns, self._rows[rows], self._origin)

    def read(self, wanted: Wanted) -> Columns:
        names = [
            name
            for name in self._columns
            if not wanted or name in wanted or any(are_related(name, it) for it in wanted)
        ]
        return named({name: pick(self._columns[name], self._rows) for name in names}, wanted, len(self))

    def origins(self) -> list[Origins]:
        return [self._origin(row) for row in self._rows.tolist()]

    def span(self) -> RowRange:
        return RowRange(len(self), lambda rows, _: self.pick(rows))


def numbered(scope: Scope, kind: str, columns: Columns, rows: range, offset: int) -> RowRange:
    """`rows` of what a stream has made. The first is at `offset` in its epoch."""
    source = scope.path[:-1] or kind
    numbers = np.arange(rows.start, rows.stop)
    return BufferedRows(columns, numbers, lambda row: Origin(source, offset + row - rows.start)).span()
