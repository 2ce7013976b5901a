"""Warns of bad records once each, counts them, and stops a run that is mostly garbage."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from jax_loader._base.errors import LoaderError, Origin, RecordError
from jax_loader._base.locks import Lock
from jax_loader._base.warning import warn

_WINDOW = 1000
_FEWEST_JUDGED = 100
_MOST_WARNINGS = 10_000


class BadRecords:
    def __init__(self, policy: str, max_share: float) -> None:
        self._verb, self._max_share = "Masked" if policy == "mask" else "Replaced", max_share
        self._warned: set[Origin] = set()
        self._totals = deque([(0, 0)])  # Rows and bad rows so far, at each batch's end within the window.
        self._lock = Lock()

    @property
    def rows(self) -> int:
        return self._totals[-1][1]

    def note(self, rows: int, errors: Sequence[RecordError]) -> None:
        """A batch that is refused leaves no trace, so the same state is refused again in the same words."""
        if not rows:
            return
        with self._lock:
            totals = self._totals
            all_rows, all_bad = totals[-1][0] + rows, totals[-1][1] + len(errors)
            while len(totals) > 1 and all_rows - totals[1][0] >= _WINDOW:
                totals.popleft()
            seen, bad = all_rows - totals[0][0], all_bad - totals[0][1]
            if errors and bad > self._max_share * max(seen, _FEWEST_JUDGED):
                raise LoaderError(
                    f"{bad} of the last {seen} rows were bad, past max_bad_share={self._max_share}. The latest was "
                    f"{errors[-1]}. List them with `jax-loader check`, or raise max_bad_share"
                ) from errors[-1]
            totals.append((all_rows, all_bad))
        for error in errors:
            if self._is_new(error.origin):
                last = len(self._warned) == _MOST_WARNINGS
                text = f"{self._verb} a bad record. {error}" + ". Later ones are only counted, in stats()" * last
                warn(text)

    def _is_new(self, origin: Origin) -> bool:
        with self._lock:
            if new := origin not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(origin)
            return new
