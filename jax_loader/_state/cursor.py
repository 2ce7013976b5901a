"""A place in the stream, and the outline of the graph that it belongs to."""

from __future__ import annotations

from typing import NamedTuple

from jax_loader._state.identity import Identity


class Cursor(NamedTuple):
    """One node's place. `offset` is always inside the epoch."""

    epoch: int = 0
    offset: int = 0
    extra: bytes = b""  # What else the node must remember, in whole 32-bit words.
    children: tuple[Cursor, ...] = ()


class Place(NamedTuple):
    """All that decides a batch: the seed, the root's cursor, and then each co-source's."""

    seed: int
    cursors: tuple[Cursor, ...]


class Outline(NamedTuple):
    """The fingerprints in one row of the state's table. Steps that keep no cursor share the row of the node before."""

    name: str
    steps: tuple[str, ...]
    identity: Identity
    children: tuple[Outline, ...] = ()
