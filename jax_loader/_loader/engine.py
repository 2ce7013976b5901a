"""The parts of a loader that hold threads and memory. They refer to no `Loader`, so dropping one frees them."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from concurrent.futures import CancelledError

from jax_loader._base.cores import usable_cores
from jax_loader._base.errors import LoaderError
from jax_loader._loader import lifetime
from jax_loader._loader.prefetch import Prefetcher
from jax_loader._loader.producer import Made, Producer
from jax_loader._loader.program import Program
from jax_loader._loader.stats import Ledger
from jax_loader._plan.scope import Runtime
from jax_loader._state.cursor import Place


class Engine:
    """Only its loader refers to it, and its threads do not, so it goes when the loader does."""

    def __init__(self, program: Program, ledger: Ledger) -> None:
        self.program, self._ledger = program, ledger
        settings = program.settings
        self.runtime = Runtime(settings.threads or usable_cores(), ledger.meter)
        self.producer = Producer(program, self.runtime)
        uses_dali = bool(program.graph and program.graph.computed)
        self._prefetcher = Prefetcher(self.producer, settings.prefetch, always_threaded=uses_dali)
        self._tolerant = settings.on_error != "raise"
        lifetime.watch(self._prefetcher)

    def batch_at(self, place: Place) -> Made:
        began = time.perf_counter()
        try:
            made = self._prefetcher.get(place)
        except CancelledError:
            lifetime.end_thread_if_exiting()
            raise LoaderError("The loader was closed while this step was waiting for its batch") from None
        self._ledger.note_step(began, time.perf_counter())
        if self._tolerant:
            try:
                self._ledger.bad_records.note(made.rows, made.bad)
            finally:
                made.bad.clear()  # The errors' tracebacks hold this list, and with it all that the batch read.
        return made

    def close(self, wait: float = 0) -> None:
        if not lifetime.is_forked():
            self._prefetcher.close(wait)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # Not `weakref.finalize`, which would keep for ever a loader whose `map` is a method of its owner.
        if not is_finalizing() and hasattr(self, "_prefetcher"):
            self.close()
