"""Finds the bad rows of a batch by halving it, and then raises, masks or replaces them."""

import contextlib
import functools
from collections.abc import Iterable
from typing import NamedTuple

from jax_loader._base.errors import BadRecord, LoaderError, RecordError, SetupError, isolate_bad_rows
from jax_loader._deliver.assembly import Piece
from jax_loader._loader.executor import Executor, Part
from jax_loader._plan.rows import flat_origins
from jax_loader._plan.user_code import record_error

_SUBSTITUTES = 64


class Made(NamedTuple):
    pieces: list[Piece]
    bad: list[RecordError]  # The rows that were masked or replaced.


def tolerating(executor: Executor, parts: Iterable[Part], policy: str) -> Made:
    """The arrays of these rows, under the `on_error` policy."""
    made, errors = Made([], []), (BadRecord,) if policy == "raise" else (BadRecord, RecordError)
    for part in parts:
        for rows, result in isolate_bad_rows(functools.partial(_attempt, executor, part), len(part.rows), errors):
            if isinstance(result, list):
                made.pieces.extend(result)
            elif isinstance(result, RecordError):
                made.bad.append(result)
                made.pieces.extend([_substitute(executor, part.cut(rows), result)] if policy == "replace" else [])
    return made


def alone(executor: Executor, part: Part) -> Piece:
    """The arrays of a single row. An error names its record."""
    try:
        return executor.pieces(part)[0]
    except BadRecord as error:
        origins = flat_origins([origin for rows in part.sources for origin in rows.origins()])
        named = record_error(origins, str(error))
        raise (LoaderError(str(named)) if isinstance(error, SetupError) else named) from (error.__cause__ or error)


def _attempt(executor: Executor, part: Part, rows: slice) -> list[Piece]:
    own = part if rows == slice(0, len(part.rows)) else part.cut(rows)
    return [alone(executor, own)] if len(own.rows) == 1 else executor.pieces(own)


def _substitute(executor: Executor, part: Part, error: RecordError) -> Piece:
    for attempt in range(1, _SUBSTITUTES + 1):
        with contextlib.suppress(RecordError):
            return alone(executor, part._replace(sources=[own.at(part.rows, attempt) for own in part.plan.spans]))
    raise RecordError(error.origin, f"{error.reason}. {_SUBSTITUTES} substitutes were bad as well") from error
