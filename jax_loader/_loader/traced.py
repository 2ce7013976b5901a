"""`Loader.step` under `jit` and `lax.scan`, in JAX alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding

from jax_loader._base.checks import record_numbers
from jax_loader._base.columns import Columns, where_rows
from jax_loader._base.errors import LoaderError, StateMismatchError
from jax_loader._loader.jax_transform import Batch, batch_key
from jax_loader._loader.settings import Settings
from jax_loader._nodes.shuffle import unshuffled
from jax_loader._plan.graph import walk
from jax_loader._plan.indexed import fixed_length
from jax_loader._plan.node import Node, Stream, cursor_owner
from jax_loader._plan.restoring.matching import changed_default
from jax_loader._plan.scope import TracedCursor, TraceScope
from jax_loader._state import table
from jax_loader._state.keys import Words, add_words
from jax_loader._state.state import LoaderState, from_leaves

if TYPE_CHECKING:
    from jax_loader._loader.compiled import Compiled


def why_untraceable(settings: Settings) -> str | None:
    if settings.transform is not None:
        return "its DALI transform runs outside JAX"
    if settings.host:
        return "the fields in host= are not JAX arrays"
    for node in walk(settings.root):
        if not node.traits.traceable or (node.length() or 0) >= 2**30:
            return f"{node.label()} runs outside JAX"
    if settings.last_batch == "partial" and (settings.root.length() or 0) % settings.batch_size:
        return 'last_batch="partial" changes the batch\'s shape, which "pad" does not'
    return None


def refuse_untraceable(settings: Settings) -> None:
    if reason := why_untraceable(settings):
        raise LoaderError(
            f"This loader cannot step under jit or scan: {reason}. Call loader.step outside and pass the batch in, or "
            "use loader.scan(fn, carry, state, steps). Only from_arrays and from_step(jit=True) run under a trace"
        )


def arrays_in_use(settings: Settings) -> dict[tuple[str, str], Any]:
    """The arrays that a traced step reads, by their source's path and their field. A dry run finds them."""
    found: dict[tuple[str, str], Any] = {}

    def note(path: str, arrays: Columns, offsets: jax.Array) -> Columns:
        found.update({(path, name): array for name, array in arrays.items()})
        return dict.fromkeys(arrays, offsets)

    def dry_run(word: jax.Array) -> Columns:
        return settings.root.trace(TraceScope((word, word), (word, word), None, note), word.astype(jnp.int32), None)

    if settings.root.indexed and not why_untraceable(settings):
        jax.eval_shape(dry_run, jax.ShapeDtypeStruct((1,), np.uint32))
    return found


def traced_step(
    compiled: Compiled,
    arrays: Mapping[tuple[str, str], jax.Array],
    state: LoaderState,
    like: LoaderState,
    indices: Any,
) -> tuple[Batch, LoaderState]:
    """`like` is any state of this loader."""
    settings, placement, jax_transform = compiled.settings, compiled.placement, compiled.jax_transform
    root, size, policy = settings.root, settings.batch_size, settings.last_batch
    header, nodes, payload = (jnp.asarray(leaf) for leaf in state._leaves)
    if [header.shape, nodes.shape, payload.shape] != [leaf.shape for leaf in like._leaves]:
        raise StateMismatchError(
            "This state is from another graph: call loader.restore(state) outside jit to see the difference. Or "
            "records were added during its run, and then it can only be stepped outside jit"
        )
    seed, epoch, offset = _pair(header, table.SEED), _pair(nodes[0], table.EPOCH), _pair(nodes[0], table.OFFSET)
    key = batch_key(seed, epoch, offset)
    if indices is not None:  # They take the next places, whatever the policy.
        root, policy = unshuffled(root), "fill"
        length = fixed_length(root, "step(indices=...)")
        if (indices := jnp.asarray(indices)).shape != (size,) or indices.dtype.kind not in "iu":
            raise ValueError(
                f"Under jit, indices must be {size} integers, not {indices.dtype} of shape {indices.shape}"
            )
        indices = _in_range(indices, length)
    if not root.indexed and isinstance(source := cursor_owner(root), Stream):
        cursor = TracedCursor(epoch, offset, payload[1:])
        made, real, (epoch, offset, extra) = source.trace_batch(seed, cursor, size, policy)
        batch = root.trace(TraceScope(seed, epoch, None, lambda *_: made), real, None)
        payload = payload.at[1:].set(extra)
    else:
        batch, real, epoch, offset = _gathered(root, size, policy, arrays, seed, TracedCursor(epoch, offset, indices))
    if settings.marks_rows:
        batch = {
            name: where_rows(real, column, compiled.filling.value(name, batch)).astype(column.dtype)
            for name, column in batch.items()
        }
        batch["valid"] = real
    accepted = table.accepted_fingerprints(compiled.outlines, format_1=not changed_default(walk(settings.root)))
    fits = (table.fingerprints(table.Leaves(header, nodes, payload), jnp) == accepted).all(1).any()
    batch = {name: jnp.where(fits, column, _impossible(column.dtype)) for name, column in batch.items()}
    batch = {name: _placed(column, placement.sharding(name, column.ndim)) for name, column in batch.items()}
    if jax_transform:
        batch = jax_transform.traced(batch, jnp.stack(key))
    header = header.at[table.STEP : table.STEP + 2].set(jnp.stack(add_words(_pair(header, table.STEP), 1)))
    nodes = nodes.at[0, table.EPOCH : table.OFFSET + 2].set(jnp.stack([*epoch, *offset]))
    # By the difference, so that a damaged state stays recognisable as one.
    change = table.checksum(table.Leaves(header, nodes, payload), jnp) - table.checksum(state._leaves, jnp)
    return batch, from_leaves(header.at[table.CHECKSUM].add(change), nodes, payload)


def _impossible(dtype: Any) -> jax.Array:
    """What a state from other data gives. A callback could raise, but would keep every step out of JAX's cache."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.array(jnp.iinfo(dtype).min or jnp.iinfo(dtype).max, dtype)
    return jnp.array(False if dtype == np.bool_ else np.nan, dtype)


def _in_range(indices: jax.Array, length: int) -> jax.Array:
    """JAX would clamp the others. The host is called only to raise the error."""

    def checked(values: Any) -> Any:
        record_numbers("indices", values, length)
        return np.asarray(values)

    def on_host() -> jax.Array:
        return jax.pure_callback(
            checked, jax.ShapeDtypeStruct(indices.shape, indices.dtype), indices, vmap_method="sequential"
        )

    wide = indices.astype(jnp.result_type(indices.dtype, jnp.int32))
    return jax.lax.cond(((wide < 0) | (wide >= length)).any(), on_host, lambda: indices)


def _pair(words: jax.Array, at: int) -> Words:
    return words[at], words[at + 1]


def _gathered(
    root: Node, size: int, policy: str, arrays: Mapping[tuple[str, str], jax.Array], seed: Words, cursor: TracedCursor
) -> tuple[Columns, jax.Array, Words, Words]:
    """A batch of an indexed source, which of its rows are real, and the epoch and offset after it.

    The cursor's `extra` holds the records that the user chose, if any.
    """

    def take(path: str, names: Columns, offsets: jax.Array) -> Columns:
        return {name: arrays[path, name][offsets] for name in names}

    length, epoch, offset = root.length() or 1, cursor.epoch, cursor.offset[1].astype(jnp.int32)
    if policy == "drop":  # A state from another batch size may stand in the tail.
        short = offset + size > length
        epoch, offset = add_words(epoch, short), jnp.where(short, 0, offset)
    epoch_of_row, offsets = jnp.divmod(offset + jnp.arange(size, dtype=jnp.int32), length)
    epochs = add_words(epoch, jnp.arange((length + size - 2) // length + 1))
    batch = root.trace(
        TraceScope(seed, epochs, epoch_of_row, take), offsets if cursor.extra is None else cursor.extra, None
    )
    passed, offset = jnp.divmod(offset + size, length)
    if policy != "fill":
        passed = (passed > 0) | ((offset + size > length) & (policy == "drop"))
        offset = jnp.where(passed, 0, offset)
    real = (epoch_of_row == 0) | (policy == "fill")
    return batch, real, add_words(epoch, passed), (jnp.uint32(0), offset.astype(jnp.uint32))


def _placed(array: jax.Array, sharding: Any) -> jax.Array:
    if not isinstance(sharding, NamedSharding):
        return array
    explicit = AxisType.Explicit in sharding.mesh.axis_types
    return jax.sharding.reshard(array, sharding) if explicit else jax.lax.with_sharding_constraint(array, sharding)
