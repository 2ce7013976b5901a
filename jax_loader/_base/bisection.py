"""Finds the bad rows of a call that failed as a whole."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

from jax_loader._base.errors import BadRecord, RecordError

T = TypeVar("T")


def isolate_bad_rows(
    attempt: Callable[[slice], T], count: int, errors: tuple[type[Exception], ...] = (BadRecord, RecordError)
) -> Iterator[tuple[slice, T | Exception]]:
    """Yields `attempt(rows)` for each run of good rows, and the error of each bad row, in order.

    A run that raises one of `errors` is halved, or split around the row that the error suspects. A row never depends
    on its neighbours, so that changes no result.
    """
    pending = [slice(0, count)]
    while pending:
        rows = pending.pop()
        size = rows.stop - rows.start
        try:
            result = attempt(rows)
        except errors as error:
            if size == 1:
                yield rows, error
                continue
            row = error.row if isinstance(error, BadRecord) else None
            cuts = {0, size, *((size // 2,) if row is None or row >= size else (row, row + 1))}
            edges = sorted((rows.start + cut for cut in cuts), reverse=True)
            pending += [slice(start, stop) for stop, start in itertools.pairwise(edges)]
        else:
            yield rows, result


@contextlib.contextmanager
def suspecting(row: int) -> Iterator[None]:
    """Tells `isolate_bad_rows` that a `BadRecord` raised in the block is about this row."""
    try:
        yield
    except BadRecord as error:
        error.row = row
        raise
