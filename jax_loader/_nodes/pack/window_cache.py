"""The windows that one packer has open or is opening, on any thread."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError

from jax_loader._base.columns import Columns, interleave
from jax_loader._base.threads import Lock, Workers
from jax_loader._nodes.pack.exchange import Exchange
from jax_loader._nodes.pack.lengths import Read
from jax_loader._nodes.pack.window import Window
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Runtime
from jax_loader._state.cursor import Cursor

_RECENT, _FAR_AHEAD = 3, 2
_SLICE = 128  # Documents. Parsing a whole window would hold the GIL for several steps.


class Slot:
    """A window that the first thread to ask opens. A failure is not kept."""

    def __init__(self, workers: Workers) -> None:
        self._workers, self._lock, self._awaited = workers, Lock(), False
        self._window: Window | None = None

    def get(self, opened: Callable[[Read], Window], *, awaited: bool) -> Window:
        """It is `awaited` if a batch needs it now."""
        if self._window is None:
            self._awaited |= awaited
            with self._lock:
                self._window = self._window or opened(self._read)
        return self._window

    def _read(self, documents: Rows) -> Columns:
        parts, done = [], 0
        while done < len(documents):
            if self._workers.closed:
                raise CancelledError
            rows = slice(done, len(documents) if self._awaited else min(done + _SLICE, len(documents)))
            parts.append((rows, documents.pick(rows).read(None)))
            done = rows.stop
        return interleave(parts, done)


class WindowCache:
    """Two LRU caches, so that the windows in use do not evict those that this host has measured for the others.

    Attributes:
        is_slow: Whether a window takes so long to open that the next is worth a thread.
        has_begun: Whether a batch has been planned. Reading ahead would only delay the first.
        quiet: A runtime whose statistics nobody reads.
        whole_until: The packer's cursor behind the latest batch, if this host asked for all of its rows.
        exchange: The latest, if hosts share the measuring.
    """

    def __init__(self, workers: Workers) -> None:
        self._workers, self._lock, self._joining = workers, Lock(), Lock()
        self._recent, self._far_ahead = dict[Hashable, Slot](), dict[Hashable, Slot]()
        self.is_slow, self.has_begun, self.quiet = False, False, Runtime(1)
        self.whole_until: Cursor | None = None
        self.exchange: Exchange | None = None
        self._stream: Hashable = None

    def slot(self, key: Hashable, *, far_ahead: bool = False) -> Slot:
        slots, most = (self._far_ahead, _FAR_AHEAD) if far_ahead else (self._recent, _RECENT)
        with self._lock:
            slot = slots.pop(key, None) or self._recent.get(key) or self._far_ahead.get(key) or Slot(self._workers)
            slots[key] = slot
            if len(slots) > most:
                del slots[next(iter(slots))]
        return slot

    def exchange_for(self, stream: Hashable, make: Callable[[], Exchange | None]) -> Exchange | None:
        with self._joining:
            if stream != self._stream:
                self.exchange, self._stream = make(), stream
            return self.exchange
