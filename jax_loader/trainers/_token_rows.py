"""Packed, padded and full rows of tokens in one form, from which each trainer's fields are made."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_loader._loader.jax_transform import Batch
from jax_loader._nodes.pack.targets import IGNORED_LABEL


class TokenRows(NamedTuple):
    tokens: jax.Array
    segment_ids: jax.Array  # From 1; 0 is padding.
    positions: jax.Array
    targets: jax.Array  # The token that each position predicts.
    scored: jax.Array  # Whether that prediction carries loss.


def token_rows(batch: Batch) -> TokenRows:
    tokens = batch["tokens"]
    columns = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    if "segment_ids" in batch:
        segment_ids = batch["segment_ids"]
    elif "tokens_length" in batch:
        segment_ids = real_tokens(tokens, batch["tokens_length"], left=False).astype(jnp.int32)
    else:
        segment_ids = jnp.ones(tokens.shape, jnp.int32)
    if "valid" in batch:
        segment_ids = segment_ids * batch["valid"][:, None]
    if "targets" in batch and "loss_mask" in batch:  # `targets=True` has moved the mask already.
        targets, scored = batch["targets"], batch["loss_mask"] != 0
    else:
        targets, scored = _next(tokens), _next(segment_ids) == segment_ids
        if "loss_mask" in batch:
            scored &= _next(batch["loss_mask"] != 0)
        elif "labels" in batch and batch["labels"].shape == tokens.shape:
            scored &= _next(batch["labels"] != IGNORED_LABEL)
    return TokenRows(tokens, segment_ids, batch.get("positions", columns), targets, scored & (segment_ids > 0))


def _next(rows: jax.Array) -> jax.Array:
    return jnp.pad(rows[:, 1:], ((0, 0), (0, 1)))


def real_tokens(tokens: jax.Array, lengths: jax.Array, *, left: bool) -> jax.Array:
    """The mask of the tokens that are not padding."""
    columns = jnp.arange(tokens.shape[1])
    return (columns[::-1] if left else columns) < lengths[:, None]


class PaddingCheck:
    """Refuses fields that are padded on the wrong side, where masks made from their lengths would be wrong.

    It waits for the device, so it looks at each field only until a batch has shown which side its padding is on.
    """

    def __init__(self, sides: Mapping[str, str]) -> None:
        self._undecided = dict(sides)

    def __call__(self, batch: Batch) -> None:
        for name, side in list(self._undecided.items()):
            if name not in batch or f"{name}_length" not in batch:
                continue
            possible = jax.device_get(_possible_sides(batch[name], batch[f"{name}_length"]))
            if not possible[side]:
                raise ValueError(
                    f"The trainer needs {name!r} padded on the {side}. Use .pad(length, fields=[{name!r}], "
                    f'side="{side}"), and a second pad for any fields that need the other side'
                )
            if not all(possible.values()):
                del self._undecided[name]


@jax.jit
def _possible_sides(tokens: jax.Array, lengths: jax.Array) -> dict[str, jax.Array]:
    """For each side, whether all that would be padding there is one value."""
    limits, possible = jnp.iinfo(tokens.dtype), {}
    for side in "left", "right":
        padding = ~real_tokens(tokens, lengths, left=side == "left") & (lengths[:, None] > 0)
        possible[side] = tokens.max(where=padding, initial=limits.min) <= tokens.min(where=padding, initial=limits.max)
    return possible
