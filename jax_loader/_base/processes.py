"""Process pools. They are loky's, which neither forks JAX's threads nor runs the user's script again."""

import dataclasses
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import loky

from jax_loader._base.limits import Limits, limits

# For a worker's environment. Several share the cores, so each keeps BLAS and OpenMP to one thread.
CPU_ONLY = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def usable_cores() -> int:
    """The smaller of the CPU affinity and the container's quota."""
    return int(loky.cpu_count())


def process_pool(count: int, initializer: Callable[..., None] | None = None, *arguments: Any) -> Any:
    """Its processes have this one's limits, use no accelerator, and end when this one does."""
    given = os.getpid(), limits, initializer, arguments
    return loky.ProcessPoolExecutor(count, initializer=_set_up, initargs=given, env=CPU_ONLY)


def adopt_limits(theirs: Limits) -> None:
    """Gives this process the limits of the one that it works for."""
    for field in dataclasses.fields(theirs):
        setattr(limits, field.name, getattr(theirs, field.name))


def _set_up(parent: int, theirs: Limits, initializer: Callable[..., None] | None, arguments: tuple[Any, ...]) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    adopt_limits(theirs)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the parent's to handle.
    threading.Thread(target=watch, daemon=True).start()
    if initializer:
        initializer(*arguments)
