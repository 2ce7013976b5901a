"""Places in the stream, and the fingerprints of data and graphs. States store them, so they never change."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Identity(NamedTuple):
    """What a state remembers of one source."""

    records: int
    names: int = 0  # A digest of relative file names, or of field names where there are no files.
    sizes: int = 0  # A digest of file sizes, or of shapes and dtypes.


class Marks(NamedTuple):
    """What a state remembers of one source besides, from format 2 on. Each is a digest, or 0 where there is none."""

    tokenizers: int = 0
    classes: int = 0
    sample: int | None = 0  # Of the content. `None` where this process cannot read one.


def digest(*parts: str | bytes | int | NDArray[np.integer]) -> int:
    """32 bits of BLAKE2 over text, bytes, integers and integer arrays. Only an array's values count."""
    hasher = hashlib.blake2s(digest_size=4)
    for part in parts:
        if isinstance(part, np.ndarray):
            values = part.reshape(-1)
            hasher.update(values.size.to_bytes(8, "little"))
            for start in range(0, values.size, 1 << 18):
                hasher.update(values[start : start + (1 << 18)].astype("<i8").tobytes())
        else:
            data = part if isinstance(part, bytes) else str(part).encode("utf-8", "surrogatepass")
            hasher.update(len(data).to_bytes(8, "little"))
            hasher.update(data)
    return int.from_bytes(hasher.digest(), "little")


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
    chosen: bytes = b""  # The int64 records that a user has put in place of the planned ones. No state stores them.
    until: int = 0  # If not 0, a batch ends short where this epoch would begin. No state stores that either.


class Pace(NamedTuple):
    """How a state's latest steps moved, so that `seek` does not count back through steps that moved otherwise."""

    batch_size: int = 0  # 0 where it is not known.
    since: int = 0  # The step from which each has moved by one whole batch of that size.
    changed: bool = False  # The graph has changed during the run.


class Outline(NamedTuple):
    """The fingerprints in one row of the state's table. Steps that keep no cursor share the row of the node before."""

    name: str
    steps: tuple[str, ...]
    identity: Identity
    children: tuple[Outline, ...] = ()
    marks: Marks = Marks()
    order: tuple[str, ...] = ()  # The steps that decide which record comes when.
    indexed: bool = False
    whole: bool = False  # Its epochs have as many rows as its source has records.


def flat_outlines(outline: Outline) -> Iterator[Outline]:
    """Each row of the table, children first."""
    for child in outline.children:
        yield from flat_outlines(child)
    yield outline
