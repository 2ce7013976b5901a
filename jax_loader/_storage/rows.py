"""Arithmetic on rows that are spread over shards or blocks."""

from __future__ import annotations

import numpy as np

from jax_loader._base.columns import Indices


def locate(bounds: Indices, indices: Indices) -> Indices:
    """The run that holds each index, where run `i` is `bounds[i]` up to `bounds[i + 1]`. Runs may be empty."""
    return np.searchsorted(bounds, indices, side="right") - 1


def groups(ids: Indices) -> list[tuple[int, Indices]]:
    """Each distinct id, with the rising positions that hold it."""
    if not len(ids):
        return []
    order = np.argsort(ids, kind="stable")
    ranked = ids[order]
    starts = [0, *(np.flatnonzero(ranked[1:] != ranked[:-1]) + 1).tolist()]
    stops = [*starts[1:], len(ids)]
    return [(id_, order[a:b]) for id_, a, b in zip(ranked[starts].tolist(), starts, stops, strict=True)]


def coalesce(ids: Indices, starts: Indices, stops: Indices, gap: int, most: int) -> tuple[list[list[int]], list[int]]:
    """Joins ranges of one file that lie within `gap`, up to `most` bytes.

    Returns the spans as `[id, start, stop]`, and the span that holds each range.
    """
    spans: list[list[int]] = []
    span_of = [0] * len(ids)
    order = np.lexsort((starts, ids))
    for row, id_, start, stop in zip(
        *(a.tolist() for a in (order, ids[order], starts[order], stops[order])), strict=True
    ):
        if spans and (last := spans[-1])[0] == id_ and start - last[2] <= gap and stop - last[1] <= most:
            last[2] = max(last[2], stop)
        else:
            spans.append([id_, start, stop])
        span_of[row] = len(spans) - 1
    return spans, span_of
