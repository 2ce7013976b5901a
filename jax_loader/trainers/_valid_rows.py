"""Drops the rows that `valid` marks as padding or bad, for trainers whose loss has no weight for a row."""

import jax
import numpy as np
from jax.experimental import multihost_utils

from jax_loader._loader.jax_transform import Batch


def valid_rows(batch: Batch) -> Batch | None:
    """A new dict of the real rows, or `None` if there are none."""
    kept = dict(batch)
    if (valid := kept.pop("valid", None)) is None:
        return kept
    if isinstance(valid, jax.Array) and not valid.is_fully_addressable:
        valid = multihost_utils.process_allgather(valid, tiled=True)
    rows = np.flatnonzero(np.asarray(valid))
    if len(rows) == len(valid):
        return kept
    return jax.tree.map(lambda field: field[rows], kept) if len(rows) else None
