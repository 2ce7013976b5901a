"""What a node is told about the loader that it runs in."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax

from jax_loader._base.background import Background
from jax_loader._base.columns import Columns
from jax_loader._base.meter import Meter
from jax_loader._base.threads import Workers
from jax_loader._state.keys import Words

T = TypeVar("T")


class Runtime:
    """One loader's threads, statistics and scratch space. Nothing in here may change a result."""

    def __init__(
        self, threads: int, meter: Meter | None = None, read_rows: Callable[[Any, Any], Columns] | None = None
    ) -> None:
        self.workers = Workers(threads, "jax_loader map")
        self.meter = meter or Meter()
        self.background = Background(self.workers)
        self.read_rows = read_rows  # `(rows, wanted)`, read in worker processes, where the loader has them.
        self.tried: set[str] | None = None  # The nodes whose functions have been found pure, if it checks that.
        self._scratch: dict[Any, Any] = {}

    def scratch(self, key: Any, make: Callable[[], T]) -> T:
        found = self._scratch.get(key)
        return self._scratch.setdefault(key, make()) if found is None else found

    def for_stripe(self, stripe: int) -> Runtime:
        """The same threads and statistics, with scratch space of its own."""

        def made() -> Runtime:
            (own := copy.copy(self))._scratch = {}
            return own

        return self.scratch(("stripe", stripe), made)

    def close(self, wait: float = 0) -> None:
        self.workers.close(wait)
        self._scratch = {}

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Scope(NamedTuple):
    runtime: Runtime
    seed: int = 0
    path: str = ""  # The names of the children that lead here, each followed by a slash.
    keyed: str | None = None  # The path that it had when its run began, if that was another.
    window: int = 0  # A later step takes so many rows at once, and a state may stand among them.

    @property
    def key_path(self) -> str:
        """The path from which its random keys are derived."""
        return self.path if self.keyed is None else self.keyed

    def child(self, name: str) -> Scope:
        keyed = None if self.keyed is None else f"{self.keyed}{name}/"
        return Scope(self.runtime, self.seed, f"{self.path}{name}/", keyed, self.window)


class TraceScope(NamedTuple):
    """A `Scope` for a step under `jit`."""

    seed: Words
    epochs: Words  # The few that the batch touches.
    epoch_of_row: jax.Array | None
    # `gather(path, arrays, offsets)` gives those rows of a leaf's arrays, from the copies that the trace holds.
    gather: Callable[[str, Columns, jax.Array], Columns]
    path: str = ""

    def child(self, name: str) -> TraceScope:
        return self._replace(path=f"{self.path}{name}/")


class TracedCursor(NamedTuple):
    epoch: Words
    offset: Words
    extra: Any
