"""The stored form of a state: three `uint32` arrays. docs/state.md describes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.errors import StateMismatchError
from jax_loader._state.cursor import Cursor, Identity, Marks, Outline, Pace, Place, digest
from jax_loader._state.keys import join_words, split_words

MAGIC = 0x4A4C5354
VERSION = 2

# Words of the header. A 64-bit number takes two, high first.
SEED, STEP, CHECKSUM, HEADER_WORDS = 2, 4, 6, 7
# Words of a node's row.
PARENT, NAME, LABEL, SHAPE, RECORDS, NAMES, SIZES = 0, 1, 2, 6, 7, 9, 10
EPOCH, OFFSET, EXTRA, ROW_WORDS = 11, 13, 15, 16
PACE = LABEL  # The first row has no name. From format 2 on, it keeps the `Pace` in that place.
_UNKNOWN = Pace()
_LABEL_BYTES = 4 * (SHAPE - LABEL)
# Format 2 mixes a mark into the low bits of SHAPE, NAMES and SIZES. The high bits still tell which of the two differs.
MARK_BITS = (1 << 20) - 1
# From format 2 on, the bit above these says `Outline.whole`, and the rest is a digest of `Outline.order`.
_PARENT_BITS = 18


class Leaves(NamedTuple):
    header: Any
    nodes: Any
    payload: Any  # Its own length, since Orbax cannot save an empty array; then each row's extra words.


@dataclass
class Saved:
    """One row, read back."""

    name: int
    label: str
    shape: int
    identity: Identity
    cursor: Cursor
    version: int
    order: int
    whole: bool
    children: list[Saved] = field(default_factory=list)


def checksum(leaves: Leaves, xp: Any = np) -> Any:
    """Any one changed word changes it. Works under `jit`."""
    words = xp.concatenate([leaves.header[:CHECKSUM], leaves.nodes.reshape(-1), leaves.payload])
    factors = (2 * np.arange(words.size, dtype=np.uint32) + 1) * np.uint32(0x9E3779B1)
    return ((words ^ words >> 15) * factors).sum(dtype=np.uint32)


def mark_bits(marks: Marks, version: int) -> list[int]:
    """What is mixed into the digests of the steps, of the names and of the sizes."""
    return [(mark or 0) & MARK_BITS if version > 1 else 0 for mark in marks]


def order_bits(steps: Sequence[str]) -> int:
    return digest(*steps) >> _PARENT_BITS + 1


def encode(
    outlines: Sequence[Outline], place: Place, step: int, pace: Pace = _UNKNOWN, version: int = VERSION
) -> Leaves:
    rows: list[list[int]] = []
    extras: list[bytes] = []

    def add(outline: Outline, cursor: Cursor, parent: int) -> None:
        label = outline.name.encode("utf-8", "replace")[:_LABEL_BYTES].ljust(_LABEL_BYTES, b"\0")
        records, names, sizes = outline.identity
        tokenizers, classes, sample = mark_bits(outline.marks, version)
        order = (2 * order_bits(outline.order) + outline.whole) << _PARENT_BITS if version > 1 else 0
        rows.append([parent | order, digest(outline.name), *np.frombuffer(label, "<u4").tolist()])
        rows[-1] += [digest(*outline.steps) ^ tokenizers, *split_words(records), names ^ classes, sizes ^ sample]
        rows[-1] += [*split_words(cursor.epoch), *split_words(cursor.offset), len(cursor.extra) // 4]
        extras.append(cursor.extra)
        own = len(rows)
        for at, child in enumerate(outline.children):
            add(child, cursor.children[at] if cursor.children else Cursor(), own)

    for outline, cursor in zip(outlines, place.cursors, strict=True):
        add(outline, cursor, 0)
    if version > 1:
        rows[0][PACE:SHAPE] = pace.batch_size, *split_words(pace.since), pace.changed
    payload = np.frombuffer(b"".join([bytes(4), *extras]), "<u4").astype(np.uint32)
    payload[0] = payload.size
    header = np.array([MAGIC, version, *split_words(place.seed), *split_words(step), 0], np.uint32)
    leaves = Leaves(header, np.array(rows, np.uint32), payload)
    header[CHECKSUM] = checksum(leaves)
    for leaf in leaves:
        leaf.flags.writeable = False
    return leaves


def fingerprints(leaves: Leaves, xp: Any = np) -> Any:
    """The version, and the words that describe the graph and its data. Works under `jit`."""
    return xp.concatenate([leaves.header[:SEED], leaves.nodes[:, :LABEL], leaves.nodes[:, SHAPE:EPOCH]], axis=None)


def accepted_fingerprints(outlines: Sequence[Outline], *, format_1: bool) -> Any:
    """Two rows: the `fingerprints` of this graph's states, and of those in format 1 if they still fit."""
    start = Place(0, (Cursor(),) * len(outlines))
    return np.stack(
        [fingerprints(encode(outlines, start, 0, version=it)) for it in (VERSION, 1 if format_1 else VERSION)]
    )


def decode(stored: Leaves) -> tuple[int, int, list[Saved]]:
    """The seed, the step and the tree of rows, from leaves that may be damaged or foreign."""
    leaves = _intact(stored)
    roots: list[Saved] = []
    rows: list[Saved] = []
    used, version = 1, int(leaves.header[1])
    for row in leaves.nodes.tolist():
        extra = leaves.payload[used : used + row[EXTRA]].astype("<u4").tobytes()
        used += row[EXTRA]
        epoch, offset = join_words(row[EPOCH:]), join_words(row[OFFSET:])
        order, parent = divmod(row[PARENT], 1 << _PARENT_BITS)
        if parent > len(rows) or used > leaves.payload.size or max(epoch, offset) >= 2**62:
            raise damaged("its table of nodes is inconsistent")
        label = np.array(row[LABEL:SHAPE], "<u4").tobytes().rstrip(b"\0").decode("utf-8", "ignore") if rows else ""
        identity = Identity(join_words(row[RECORDS:]), row[NAMES], row[SIZES])
        rows.append(
            Saved(
                row[NAME],
                label,
                row[SHAPE],
                identity,
                Cursor(epoch, offset, extra),
                version,
                order >> 1,
                bool(order & 1),
            )
        )
        (rows[parent - 1].children if parent else roots).append(rows[-1])
    return join_words(leaves.header[SEED:]), join_words(leaves.header[STEP:]), roots


def pace_of(leaves: Leaves) -> Pace:
    words = np.asarray(leaves.nodes)[0, PACE:].tolist()
    return Pace(words[0], join_words(words[1:]), bool(words[3]))


def damaged(reason: str) -> StateMismatchError:
    return StateMismatchError(f"This loader state is damaged: {reason}. Restore an earlier checkpoint")


def _intact(stored: Leaves) -> Leaves:
    header = _words("header", stored.header)
    if header.ndim != 1 or header.size < 2 or header[0] != MAGIC:
        raise StateMismatchError("This is not a loader state: its header does not begin as jax_loader writes it")
    if header[1] > VERSION:
        raise StateMismatchError(
            f"This state has format version {header[1]}, and this release reads up to {VERSION}. Upgrade jax_loader"
        )
    leaves = Leaves(header, _words("nodes", stored.nodes), _words("payload", stored.payload))
    if header.size != HEADER_WORDS or leaves.nodes.shape[1:] != (ROW_WORDS,) or leaves.payload.ndim != 1:
        raise damaged(f"its arrays have the shapes {[leaf.shape for leaf in leaves]}")
    if not leaves.nodes.size or not leaves.payload.size or leaves.payload[0] != leaves.payload.size:
        raise damaged("it is truncated")
    if not header[1] or checksum(leaves) != header[CHECKSUM]:
        raise damaged("its checksum does not match")
    return leaves


def _words(name: str, leaf: Any) -> Any:
    try:
        array = np.asarray(leaf)
    except ValueError:
        raise damaged(f"its {name} is not an array") from None
    if array.dtype == np.uint32:
        return array
    # Lists from JSON are welcome; anything that a cast has rounded is not.
    if array.dtype.kind not in "iu" or (array.size and not 0 <= array.min() <= array.max() < 2**32):
        raise damaged(
            f"its {name} holds {array.dtype} values, not uint32. It must be saved and restored without a cast"
        )
    return array.astype(np.uint32)
