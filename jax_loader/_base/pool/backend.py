"""What a pool needs from the place where its workers run."""

import abc
from collections.abc import Callable
from typing import Protocol

from jax_loader._base.pool.messages import Frames

POLL = 0.05  # Seconds. Closing takes no lock, so all waits look for it this often.


class WorkerLost(Exception):
    """A worker died, or its machine did. The message says how."""


class Worker(Protocol):
    def call(self, request: Frames, check: Callable[[], None]) -> Frames:
        """`Server.__call__` in the worker, or `WorkerLost`. It calls `check`, which may raise, every `POLL` seconds."""

    def kill(self) -> None: ...


class Backend(abc.ABC):
    """Where workers run."""

    count: int

    @abc.abstractmethod
    def threads(self) -> int:
        """For each worker, unless the user chooses."""

    @abc.abstractmethod
    def launcher(self, source: Frames) -> Callable[[], Worker]:
        """A function that starts a worker with a `Server` of `source`."""
