"""What a step is told, and answers, when a stored cursor is restored into a graph that may have changed."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from jax_loader._state.cursor import Cursor
from jax_loader._state.table import Saved


class Change(enum.IntEnum):
    NONE = 0
    KEPT = 1  # Something has changed, and the place is kept.
    RESTARTED = 2  # It is new, or begins afresh.


class Resumed(NamedTuple):
    """A stored cursor, as it stands in the graph of today.

    A later `pack` may be part of the way through the next few rows, which are then *held*: the cursor gives them as
    they were, and the changes take effect in `apply_tunables`.
    """

    cursor: Cursor
    change: Change = Change.NONE
    gone: NDArray[np.bool_] | None = None  # Which held rows have been removed. They must never be located.
    paths: Mapping[str, str] = {"": ""}  # The sources that keep their places: each one's path then, and now.
    repeats: tuple[tuple[str, int], ...] = ()  # Those that do not, with the rows of this epoch that will come again.

    def gone_among(self, held: int) -> NDArray[np.bool_]:
        return np.full(held, self.change is Change.RESTARTED) if self.gone is None else self.gone


class Resuming(Protocol):
    """One stream's part in a restore."""

    saved: Saved
    held: int
    settings_differ: bool  # Its own, or those of a stage after it.

    def inputs(self, held: Sequence[int], scopes: Sequence | None = None) -> list[Resumed]:
        """Resumes each of its inputs, of which so many rows are held."""


class PlaceLost(Exception):
    """A stream cannot keep its place through a change. The message says why."""


def combined(cursor: Cursor, names: Sequence[str], inputs: Sequence[Resumed], change: Change = Change.NONE) -> Resumed:
    """A stream that goes on from `cursor`, with these inputs."""
    paths = {
        f"{name}/".lstrip("/") + old: f"{name}/".lstrip("/") + new
        for name, own in zip(names, inputs, strict=True)
        for old, new in own.paths.items()
    }
    return Resumed(
        cursor._replace(children=tuple(own.cursor for own in inputs)),
        Change.KEPT if change or any(own.change for own in inputs) else Change.NONE,
        None,
        paths if inputs else {"": ""},
        tuple(repeat for own in inputs for repeat in own.repeats),
    )
