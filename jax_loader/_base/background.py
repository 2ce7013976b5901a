"""Work that a node starts for later batches than those in hand."""

import contextlib
from collections.abc import Callable

import jax

from jax_loader._base.jax_settings import jax_settings
from jax_loader._base.threads import Workers


class Background:
    """Runs speculative tasks on a loader's thread pool.

    Attributes:
        enabled: Whether the loader prefetches.
        is_busy: Whether the tasks take long. A batch made on the caller's thread would then wait for the GIL.
    """

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self.enabled = self.is_busy = False

    def submit(self, task: Callable[[], object]) -> None:
        """A failure is dropped. The step that needs the result does the work again, and raises it."""
        x64 = jax.enable_x64.value

        def run() -> None:
            with contextlib.suppress(BaseException), jax_settings(x64):
                if not self._workers.closed:
                    task()

        self._workers.submit(run)
