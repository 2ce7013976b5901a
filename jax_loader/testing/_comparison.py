"""Comparing records and batches bit for bit."""

import copy
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_loader._base.columns import Record, kind_of
from jax_loader._base.nesting import flatten
from jax_loader._nodes.explode import Frames
from jax_loader._source import Source
from jax_loader._state.cursor import digest

Batch = dict[str, np.ndarray]


def digests(record: Record) -> Record:
    """Any record as one number."""
    parts: list[Any] = []
    for name, value in sorted(flatten(record).items()):
        value = list(map(bytes, value)) if isinstance(value, Frames) else value  # type: ignore[call-overload]
        if isinstance(value, np.ndarray) and kind_of(value) == "number":
            parts += [name, value.shape, value.tobytes()]
        else:
            parts += [name, value if isinstance(value, bytes) else str(value)]
    return {"digest": np.uint32(digest(*parts))}


def without_buckets(source: Source) -> Source:
    """Buckets give a batch's shape by its rows, so only without them do batch sizes compare."""
    if not source._node.buckets:
        return source
    node = copy.copy(source._node)
    node.buckets = None
    return Source(node)


def copied(batch: dict[str, jax.Array]) -> Batch:
    return {name: np.array(array) for name, array in batch.items()}


def joined(batches: Sequence[Batch]) -> Batch:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def require_equal(found: Batch, expected: Batch, where: str) -> None:
    require(found.keys() == expected.keys(), f"{where} gave the fields {list(found)}, not {list(expected)}")
    for name, array in expected.items():
        own, hint = found[name], "Look for global random numbers, counters or files that change"
        same = (own.shape, own.dtype, own.tobytes()) == (array.shape, array.dtype, array.tobytes())
        require(same, f"{where} changed the field {name!r}. {hint}")


def require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)
