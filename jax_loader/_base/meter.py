"""Time and counts by node."""

from __future__ import annotations

import threading
from time import perf_counter

from jax.profiler import TraceAnnotation

# Counts that are kept beside the nodes' totals. No node's id starts with a space.
SLOTS, TOKENS, MASKED_TOKENS, LOSS_TOKENS, LOST_TARGETS = " slots", " tokens", " masked", " loss", " lost targets"
STEPS, LOST_WORKERS, IN_WORKERS = " steps", " lost workers", " waiting for workers"
DROPPED, TRUNCATED = " dropped ", " truncated "  # Each is followed by a node's id.


class Meter:
    """Totals for one loader: `[records, seconds]` by node id. It relies on the GIL, as a lock is costly here."""

    def __init__(self) -> None:
        self._totals: dict[str, list[float]] = {}
        self._open = _Nested()

    def timing(self, node_id: str, records: int) -> _Timing:
        """A context that adds its own time, less that of timings inside it, and shows by name in the JAX profiler."""
        return _Timing(self, node_id, records)

    def add(self, node_id: str, records: int, seconds: float) -> None:
        total = self._totals.get(node_id) or self._totals.setdefault(node_id, [0, 0.0])
        total[0] += records  # The GIL changes hands only at calls and loops.
        total[1] += seconds

    def count_dropped(self, node_id: str, records: int) -> None:
        """Notes records that this node left out, because the user asked for that."""
        self.add(DROPPED + node_id, records, 0)

    def count_truncated(self, node_id: str, records: int) -> None:
        """Notes records that this node cut short, because the user asked for that."""
        self.add(TRUNCATED + node_id, records, 0)

    def totals(self) -> dict[str, tuple[int, float]]:
        return {node_id: (int(records), seconds) for node_id, (records, seconds) in self._totals.copy().items()}

    def take(self) -> dict[str, tuple[int, float]]:
        """The totals, which then start again from nothing. No work may be under way."""
        totals, self._totals = self.totals(), {}
        return totals


class _Nested(threading.local):
    seconds = 0.0  # Of this thread's timings so far, with those inside others counted once.


class _Timing:
    __slots__ = ("annotation", "began", "meter", "nested", "node_id", "records")

    def __init__(self, meter: Meter, node_id: str, records: int) -> None:
        self.meter, self.node_id, self.records = meter, node_id, records

    def __enter__(self) -> None:
        self.annotation = TraceAnnotation("jax_loader/" + self.node_id) if TraceAnnotation.is_enabled() else None
        if self.annotation is not None:
            self.annotation.__enter__()
        self.nested, self.began = self.meter._open.seconds, perf_counter()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        seconds, local = perf_counter() - self.began, self.meter._open
        inside, local.seconds = local.seconds - self.nested, self.nested + seconds
        self.meter.add(self.node_id, self.records, seconds - inside)
        if self.annotation is not None:
            self.annotation.__exit__(None, None, None)
