"""`Loader.step` under `jit` and `lax.scan`, in JAX alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding

from jax_loader._base.columns import Columns
from jax_loader._base.errors import LoaderError, StateMismatchError
from jax_loader._loader.jax_transform import Batch, batch_key
from jax_loader._loader.program import Program
from jax_loader._loader.settings import Settings
from jax_loader._loader.traced_rows import Gather, StepCursor, add, obstacle, stepped, where
from jax_loader._plan.node import Node
from jax_loader._read.stepping import Stepper
from jax_loader._state import table
from jax_loader._state.keys import Words
from jax_loader._state.state import LoaderState, from_leaves


def why_untraceable(settings: Settings) -> str | None:
    if settings.transform is not None:
        return "its DALI transform runs outside JAX"
    if (step := obstacle(settings.root)) is not None:
        return f"{step} runs outside JAX"
    if settings.last_batch == "partial" and (settings.root.length() or 0) % settings.batch_size:
        return 'last_batch="partial" changes the batch\'s shape, which "pad" does not'
    return None


def refuse_untraceable(settings: Settings) -> None:
    if reason := why_untraceable(settings):
        raise LoaderError(
            f"This loader cannot step under jit or scan: {reason}. Call loader.step outside and pass the batch in, or "
            "use loader.scan(fn, carry, state, steps). Only from_arrays and from_step(jit=True) run under a trace"
        )


def traced_step(
    program: Program, arrays: Mapping[tuple[str, str], jax.Array], state: LoaderState, like: LoaderState
) -> tuple[Batch, LoaderState]:
    settings, root = program.settings, program.settings.root
    header, nodes, payload = (jnp.asarray(leaf) for leaf in state._leaves)
    if [header.shape, nodes.shape, payload.shape] != [leaf.shape for leaf in like._leaves]:
        raise StateMismatchError(
            "This state is from another graph. loader.restore(state), outside jit, says how it differs"
        )
    seed, epoch, offset = _pair(header, table.SEED), _pair(nodes[0], table.EPOCH), _pair(nodes[0], table.OFFSET)
    key = batch_key(seed, epoch, offset)
    if isinstance(source := root.keeper(), Stepper):
        cursor = StepCursor(epoch, offset, source.form.unpack_traced(payload[1:]))
        batch, real, (epoch, offset, own) = stepped(root, seed, cursor, settings.batch_size, settings.last_batch)
        payload = payload.at[1:].set(source.form.pack_traced(own))
    else:
        batch, real, epoch, offset = _gathered(root, arrays, seed, epoch, offset[1].astype(jnp.int32), settings)
    if settings.marks_rows:
        batch = {name: where(real, column, jnp.zeros_like(column)) for name, column in batch.items()} | {"valid": real}
    batch = {name: _placed(column, program.placement.sharding(name, column.ndim)) for name, column in batch.items()}
    if program.jax_transform:
        batch = program.jax_transform.traced(batch, jnp.stack(key))
    header = header.at[table.STEP : table.STEP + 2].set(jnp.stack(add(_pair(header, table.STEP), 1)))
    nodes = nodes.at[0, table.EPOCH : table.OFFSET + 2].set(jnp.stack([*epoch, *offset]))
    # By the difference, so that a damaged state stays recognisable as one.
    change = table.checksum(table.Leaves(header, nodes, payload), jnp) - table.checksum(state._leaves, jnp)
    return batch, from_leaves(header.at[table.CHECKSUM].add(change), nodes, payload)


def _pair(words: jax.Array, at: int) -> Words:
    return words[at], words[at + 1]


def _gathered(
    root: Node,
    arrays: Mapping[tuple[str, str], jax.Array],
    seed: Words,
    epoch: Words,
    offset: jax.Array,
    settings: Settings,
) -> tuple[Columns, jax.Array, Words, Words]:
    length, size, policy = root.length() or 1, settings.batch_size, settings.last_batch
    if policy == "drop":  # A state from another batch size may stand in the tail.
        short = offset + size > length
        epoch, offset = add(epoch, short), jnp.where(short, 0, offset)
    epoch_of_row, offsets = jnp.divmod(offset + jnp.arange(size, dtype=jnp.int32), length)
    epochs = add(epoch, jnp.arange((length + size - 2) // length + 1))
    batch = Gather(seed, epochs, epoch_of_row, arrays).rows(root, "", offsets)
    passed, offset = jnp.divmod(offset + size, length)
    if policy != "fill":
        passed = (passed > 0) | ((offset + size > length) & (policy == "drop"))
        offset = jnp.where(passed, 0, offset)
    return (
        batch,
        (epoch_of_row == 0) | (policy == "fill"),
        add(epoch, passed),
        (jnp.uint32(0), offset.astype(jnp.uint32)),
    )


def _placed(array: jax.Array, sharding: Any) -> jax.Array:
    if not isinstance(sharding, NamedSharding):
        return array
    explicit = AxisType.Explicit in sharding.mesh.axis_types
    return jax.sharding.reshard(array, sharding) if explicit else jax.lax.with_sharding_constraint(array, sharding)
