"""Warns of bad records once each, counts them, and stops a run that is mostly garbage."""

from __future__ import annotations

import threading
import warnings
from collections import deque

from jax_loader._base.errors import LoaderError, Origin
from jax_loader._loader.producer import Made

_WINDOW = 1000
_ENOUGH_TO_JUDGE = 100
_MOST_WARNINGS = 10_000


class BadRecords:
    def __init__(self, policy: str, max_share: float) -> None:
        self._policy, self._max_share = policy, max_share
        self.rows = 0
        self._warned: set[Origin] = set()
        self._recent: deque[bool] = deque(maxlen=_WINDOW)
        self._lock = threading.Lock()

    def note(self, made: Made) -> None:
        with self._lock:
            self.rows += len(made.bad)
            # Spread through the batch, so that one larger than the window is judged fairly.
            edges = [row * len(made.bad) // made.rows for row in range(made.rows + 1)] if made.bad else None
            self._recent.extend(map(int.__ne__, edges, edges[1:]) if edges else [False] * min(made.rows, _WINDOW))
            if not made.bad:
                return
            bad, seen = sum(self._recent), len(self._recent)
            new = {error.origin: error for error in made.bad if error.origin not in self._warned}
            fresh = list(new.values())[: _MOST_WARNINGS - len(self._warned)]
            self._warned.update(error.origin for error in fresh)
        if seen >= _ENOUGH_TO_JUDGE and bad > self._max_share * seen:
            raise LoaderError(
                f"{bad} of the last {seen} rows were bad, past max_bad_share={self._max_share}. The latest was "
                f"{made.bad[-1]}. List them with `jax-loader check`, or raise max_bad_share"
            ) from made.bad[-1]
        for error in fresh:
            warnings.warn(f"{'Masked' if self._policy == 'mask' else 'Replaced'} a bad record. {error}", stacklevel=4)
