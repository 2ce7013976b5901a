"""Counts a packer's tokens without laying out rows: to tell its progress, and to seek far."""

import numpy as np

from jax_loader._base.reporting import progress_bar
from jax_loader._nodes.pack.lengths import UNKNOWN
from jax_loader._nodes.pack.window import source_numbers
from jax_loader._nodes.pack.windows import Windows, added
from jax_loader._plan.graph import node_name
from jax_loader._plan.node import Buffered
from jax_loader._state.cursor import Cursor
from jax_loader._state.pack_place import PackPlace, held_documents, tokens_left

_DOCUMENTS_IN_A_LEAP = 1 << 16


def buffered(windows: Windows, cursor: Cursor) -> Buffered:
    place, (inner,), paths = PackPlace.of(cursor.extra), cursor.children, windows.paths
    waiting = np.zeros(len(paths), np.int64)
    if held := held_documents(place):
        documents, inner = windows.upstream.take(windows.input_scope, inner, held)
        if (left := np.flatnonzero(np.less(*tokens_left(place, held, None)))).size:
            waiting = np.bincount(source_numbers(documents.at(left, 0), paths), minlength=len(paths))
    tokens = place.tokens
    if cursor.epoch and tokens:
        key = windows.scope.path, node_name(windows.pack), "tokens"
        tokens = added(
            tokens, [cursor.epoch * it for it in windows.scope.runtime.scratch(key, lambda: _in_an_epoch(windows))]
        )
    counts = {path: count for path, (_, count) in zip(paths, tokens, strict=False)}
    return Buffered(inner, dict(zip(paths, waiting.tolist(), strict=True)), counts)


def _in_an_epoch(windows: Windows) -> list[int]:
    """Each source's tokens."""
    inner, tokens = windows.upstream.start(windows.input_scope), windows.pack.fresh.tokens
    with progress_bar(
        f"Counting the tokens of {windows.pack.label()}", windows.upstream.length(), unit="record"
    ) as bar:
        while not inner.epoch:
            window = windows.open(inner)
            tokens, inner = added(tokens, window.tokens(0, window.layout.units)), window.after
            bar.update(len(window.documents))
    return [count for _, count in tokens]


def leapt(windows: Windows, cursor: Cursor, count: int) -> Cursor | None:
    """`count` rows on, where they are concatenated documents of known lengths, which need only be added up."""
    packing, upstream, scope = windows.packing, windows.upstream, windows.input_scope
    (inner,), place, size, width = cursor.children, PackPlace.of(cursor.extra), packing.window, packing.widths[0]
    if not packing.concatenates or packing.bos is not None or count < size or place.carried.size:
        return None
    used, tokens, leap = place.used + count * width, place.tokens, 1  # Changed weights apply after the first window.
    if place.used:
        tokens = added(tokens, [-it for it in windows.at(inner).tokens(0, place.used)])
    with progress_bar(f"Seeking in {windows.pack.label()}", count, unit="row") as bar:
        while True:
            taken, after = upstream.take(scope, inner, leap * size)
            lengths = windows.known_lengths(inner, documents := taken.whole(), np.arange(taken.size))
            if (lengths == UNKNOWN).any():
                return None
            ends = np.add.reduceat(lengths := abs(lengths[:, 0]), np.arange(0, len(lengths), size)).cumsum()
            passed = int(ends.searchsorted(used, "right"))
            lengths, sources = lengths[: passed * size], source_numbers(documents, windows.paths)[: passed * size]
            tokens = added(tokens, np.bincount(sources, lengths, len(windows.paths)).astype(np.int64).tolist())
            used -= int(lengths.sum())
            if passed < len(ends):
                inner = windows.renewed(upstream.skip(scope, inner, passed * size)) if passed else inner
                tokens = added(tokens, windows.at(inner).tokens(0, used))
                return windows.cursor(cursor.offset + count, place._replace(used=used, tokens=tokens), inner)
            if after.epoch != cursor.epoch or not ends[-1]:
                return None
            inner, leap = windows.renewed(after), min(4 * leap, -(-_DOCUMENTS_IN_A_LEAP // size))
            bar.update(int(ends[-1]) // width)
