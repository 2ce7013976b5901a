"""The plan and read layers once more, in JAX, for the sources that can run under a trace."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_loader._base.columns import Columns
from jax_loader._base.errors import FieldError
from jax_loader._plan.combine import IndexedConcat, IndexedZip
from jax_loader._plan.node import Node
from jax_loader._plan.permutation import Keys, permute
from jax_loader._plan.reorder import Shuffle, Subset
from jax_loader._read.arrays import ArrayReader
from jax_loader._read.leaf import Leaf
from jax_loader._read.projection import Rename, Select
from jax_loader._read.stepping import Stepper
from jax_loader._state.keys import Words, fold, jax_key, named_key, split_words


def obstacle(root: Node) -> str | None:
    """The first step that cannot run under a trace."""
    for node in root.walk():
        if isinstance(node, Leaf):
            fits = isinstance(node.reader, ArrayReader)
        elif isinstance(node, Stepper):
            fits = node.jit
        else:
            fits = isinstance(node, Subset | Select | Rename | IndexedZip | IndexedConcat)
            fits |= isinstance(node, Shuffle) and node.block is None
        if not fits or (node.length() or 0) >= 2**30:
            return node.label()
    return None


def arrays_in_use(node: Node, path: str = "", wanted: set[str] | None = None) -> dict[tuple[str, str], Any]:
    """By the path of the source and the field."""
    if isinstance(node, Leaf):
        assert isinstance(node.reader, ArrayReader)
        return {(path, name): array for name, array in node.reader.arrays.items() if wanted is None or name in wanted}
    if isinstance(node, Select):
        wanted = set(node.names)
    elif isinstance(node, Rename) and wanted is not None:
        wanted = {*wanted, *node.names}
    if node.upstream:
        return arrays_in_use(node.upstream, path, wanted)
    found: dict[tuple[str, str], Any] = {}
    for name, child in node.children.items():
        own = (
            {field.removeprefix(name + "/") for field in wanted} if wanted and isinstance(node, IndexedZip) else wanted
        )
        found |= arrays_in_use(child, f"{path}{name}/", own)
    return found


def add(number: Words, amount: Any) -> Words:
    """A 64-bit number plus a 32-bit one."""
    low = number[1] + jnp.asarray(amount).astype(jnp.uint32)
    return number[0] + (low < number[1]).astype(jnp.uint32), low


class Gather(NamedTuple):
    seed: Words
    epochs: Words  # The few that the batch touches.
    epoch_of_row: jax.Array
    arrays: Mapping[tuple[str, str], jax.Array]

    def rows(self, node: Node, path: str, offsets: jax.Array) -> Columns:
        if isinstance(node, Leaf):
            return {name: array[offsets] for (source, name), array in self.arrays.items() if source == path}
        if isinstance(node, IndexedZip):
            parts = {name: self.rows(child, f"{path}{name}/", offsets) for name, child in node.children.items()}
            return {f"{name}/{field}": column for name, part in parts.items() for field, column in part.items()}
        if isinstance(node, IndexedConcat):
            return self._concatenated(node, path, offsets)
        assert node.upstream is not None
        if isinstance(node, Shuffle):
            key = named_key(self.seed if node.seed is None else split_words(node.seed), node.purpose(path))
            offsets = permute(offsets, node.length(), Keys(fold(key, self.epochs), self.epoch_of_row))
        elif isinstance(node, Subset):
            offsets = node.choose(offsets)
        return _projected(node, self.rows(node.upstream, path, offsets))

    def _concatenated(self, node: IndexedConcat, path: str, offsets: jax.Array) -> Columns:
        columns: Columns = {}
        for (name, child), start in zip(node.children.items(), node.starts().tolist(), strict=False):
            if length := child.length():
                part = self.rows(child, f"{path}{name}/", jnp.clip(offsets - start, 0, length - 1))
                if columns and part.keys() != columns.keys():
                    raise FieldError(f"concat's sources have different fields: {list(columns)} and {list(part)}")
                columns = {field: where(offsets >= start, new, columns.get(field, new)) for field, new in part.items()}
        return columns


def _projected(node: Node, columns: Columns) -> Columns:
    if isinstance(node, Select):
        if absent := [name for name in node.names if name not in columns and node.fields() is None]:
            raise FieldError(f"select: there is no field {absent[0]!r}. The fields are {list(columns)}")
        return {name: columns[name] for name in node.names if name in columns}
    return (
        {node.names.get(name, name): column for name, column in columns.items()}
        if isinstance(node, Rename)
        else columns
    )


def where(rows: jax.Array, yes: jax.Array, no: Any) -> jax.Array:
    return jnp.where(rows.reshape(-1, *[1] * (yes.ndim - 1)), yes, no)


class StepCursor(NamedTuple):
    epoch: Words
    offset: Words
    state: Any


def stepped(
    root: Node, seed: Words, cursor: StepCursor, count: int, policy: str
) -> tuple[Columns, jax.Array, StepCursor]:
    """`count` rows of a jitted `from_step`, which of them are real, and the cursor after them."""
    source = root.keeper()
    assert isinstance(source, Stepper)
    length, chunk = source.length(), source.chunk or 1

    def next_epoch(cursor: StepCursor) -> StepCursor:
        epoch = add(cursor.epoch, 1)
        state = source.traced_init(jax_key(fold(named_key(seed, source.kind), epoch)))
        return StepCursor(epoch, (jnp.uint32(0), jnp.uint32(0)), state)

    def past_short_tail(cursor: StepCursor) -> StepCursor:
        if policy != "drop" or length is None:
            return cursor
        return jax.lax.cond(cursor.offset[1] + count > length, next_epoch, lambda cursor: cursor, cursor)

    def body(carry: Any, _: None) -> tuple[Any, Any]:
        cursor, within, made, stale, real = carry
        rows, after = made = jax.lax.cond(stale, lambda: source.traced_step(cursor.state), lambda: made)
        record = {name: column[within] for name, column in rows.items()}
        used_up = within + 1 == chunk
        moved = StepCursor(
            cursor.epoch, add(cursor.offset, 1), jax.lax.cond(used_up, lambda: after, lambda: cursor.state)
        )
        ended = jnp.bool_(False) if length is None else moved.offset[1] == length
        if length is not None:
            moved = jax.lax.cond(ended, next_epoch, lambda cursor: cursor, moved)
        moved = jax.lax.cond(real, lambda: moved, lambda: cursor)
        stale = used_up | ended
        return (moved, jnp.where(stale, 0, within + 1), made, stale, real & ~(ended & (policy == "pad"))), (
            record,
            real,
        )

    cursor = past_short_tail(cursor)
    start: Any = (cursor, _remainder(cursor.offset, chunk), source.traced_step(cursor.state), False, True)
    (cursor, *_), (columns, real) = jax.lax.scan(body, start, length=count)
    for node in reversed(list(root.walk())):
        columns = _projected(node, columns)
    return columns, real, past_short_tail(cursor)


def _remainder(number: Words, divisor: int) -> jax.Array:
    modulus = np.uint32(divisor)
    high = jax.lax.fori_loop(0, 32, lambda _, rest: rest * 2 % modulus, number[0] % modulus)
    return ((high + number[1] % modulus) % modulus).astype(jnp.int32)
