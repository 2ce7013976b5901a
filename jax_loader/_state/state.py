"""`LoaderState`, the pytree that users hold and save."""

import contextlib
import functools
import importlib.util
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import FrozenInstanceError
from typing import Any

import jax
import numpy as np

from jax_loader._base import markup
from jax_loader._base.errors import StateMismatchError
from jax_loader._state import table
from jax_loader._state.cursor import Outline, Pace, Place, digest
from jax_loader._state.keys import join_words
from jax_loader._state.pack_place import PackPlace
from jax_loader._state.table import Leaves


class LoaderState:
    """A place in a loader's stream: a frozen pytree of three small `uint32` arrays, equal on every host.

    Get one from `Loader.init`, `Loader.step` or `Loader.restore`. It compares and hashes by value.
    """

    # A state from a loader holds its place, and makes its arrays only when asked. One from a pytree holds arrays.
    _known: tuple[tuple[Outline, ...], Place, int, Pace] | None = None
    _epoch_length: int | None = None  # For display only.

    def __init__(self) -> None:
        raise TypeError("Get a LoaderState from loader.init(seed), or from a checkpoint with loader.restore(tree)")

    @functools.cached_property
    def _leaves(self) -> Leaves:
        assert self._known is not None
        return table.encode(*self._known)

    @property
    def step(self) -> int:
        """Batches delivered."""
        return self._known[2] if self._known else join_words(np.asarray(self._leaves.header)[table.STEP :])

    @property
    def seed(self) -> int:
        """The seed given to `Loader.init`."""
        return self._known[1].seed if self._known else join_words(np.asarray(self._leaves.header)[table.SEED :])

    @property
    def epoch(self) -> int:
        """The epoch of the next row, from 0."""
        return self._known[1].cursors[0].epoch if self._known else self._root_number(table.EPOCH)

    @property
    def offset(self) -> int:
        """Rows into that epoch."""
        return self._known[1].cursors[0].offset if self._known else self._root_number(table.OFFSET)

    def _root_number(self, word: int) -> int:
        return join_words(np.asarray(self._leaves.nodes)[0, word:])

    def _value(self) -> tuple[Any, ...]:
        """States at one place and step are equal, however they got there."""
        leaves = self._leaves
        if all(map(_is_concrete, leaves)):
            with contextlib.suppress(StateMismatchError):
                seed, step, roots = table.decode(leaves)
                return seed, step, *map(_row_value, roots)
        return tuple(np.asarray(leaf).tobytes() if _is_concrete(leaf) else id(leaf) for leaf in leaves)

    def __eq__(self, other: object) -> bool:
        return self._value() == other._value() if isinstance(other, LoaderState) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._value())

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError("A LoaderState never changes. Get another from loader.seek or loader.reset")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_leaves, tuple(np.asarray(leaf) for leaf in self._leaves)

    def _repr_html_(self) -> str:
        try:
            return state_html(self._leaves, self._epoch_length)
        except (StateMismatchError, TypeError, RuntimeError):
            return markup.card(repr(self))

    def __repr__(self) -> str:
        try:
            return f"LoaderState(step={self.step}, epoch={self.epoch}, offset={self.offset}, seed={self.seed})"
        except (TypeError, IndexError, ValueError, RuntimeError):  # The leaves are tracers, shapes or damaged.
            return "Loader" + repr(self._leaves).replace("Leaves", "State", 1)


def _row_value(row: table.Saved) -> tuple[Any, ...]:
    """Without a packer's counts of tokens, which a run that began with format 1 lacks."""
    extra = place._replace(tokens=()) if (place := _pack_place(row)) else row.cursor.extra
    return row.version, row.name, row.shape, row.identity, *row.cursor[:2], extra, *map(_row_value, row.children)


def _pack_place(row: table.Saved) -> PackPlace | None:
    if row.version > 1 and row.order == table.order_bits(["pack"]) and [it.label for it in row.children] == [""]:
        with contextlib.suppress(struct.error):
            return PackPlace.of(row.cursor.extra)
    return None


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array) and not isinstance(leaf, jax.core.Tracer)


def is_concrete(state: Any) -> bool:
    return isinstance(state, LoaderState) and all(map(_is_concrete, state._leaves))


def pace_of(state: LoaderState) -> Pace:
    return state._known[3] if state._known else table.pace_of(state._leaves)


def at_place(
    outlines: tuple[Outline, ...], place: Place, step: int, pace: Pace, epoch_length: int | None
) -> LoaderState:
    state = object.__new__(LoaderState)
    state.__dict__["_known"] = (outlines, place, step, pace)
    state.__dict__["_epoch_length"] = epoch_length
    return state


def from_leaves(header: Any, nodes: Any, payload: Any) -> LoaderState:
    state = object.__new__(LoaderState)
    state.__dict__["_leaves"] = Leaves(header, nodes, payload)
    return state


def from_tree(tree: Any) -> LoaderState:
    """An unchecked state from whatever a checkpoint library gave back."""
    if isinstance(tree, LoaderState):
        return tree
    if isinstance(tree, Mapping) and "header" in tree:
        if missing := [name for name in Leaves._fields if name not in tree]:
            raise table.damaged(f"it has no {missing[0]!r}")
        return from_leaves(*(tree[name] for name in Leaves._fields))
    found = f"a mapping with the keys {list(tree)[:8]}" if isinstance(tree, Mapping) else f"a {type(tree).__name__}"
    raise StateMismatchError(f"This is not a loader state, but {found}. Pass the item under which the state was saved")


@functools.cache
def register_with_flax() -> None:
    """Flax's msgpack checkpoints keep a registry of their own."""
    if importlib.util.find_spec("flax") is not None:
        from flax import serialization

        serialization.register_serialization_state(
            LoaderState, lambda state: state._leaves._asdict(), lambda _, tree: from_tree(tree), override=True
        )


_KEYS = tuple(jax.tree_util.GetAttrKey(name) for name in Leaves._fields)
jax.tree_util.register_pytree_with_keys(
    LoaderState,
    lambda state: (tuple(zip(_KEYS, state._leaves, strict=True)), None),
    lambda _, leaves: from_leaves(*leaves),
    lambda state: (tuple(state._leaves), None),
)


def describe(leaves: table.Leaves) -> dict[str, Any]:
    seed, step, roots = table.decode(leaves)
    epoch, offset = roots[0].cursor[:2]
    return {"step": step, "epoch": epoch, "offset": offset, "seed": seed, "nodes": list(_nodes(roots, ""))}


def _nodes(
    rows: Sequence[table.Saved], path: str, tokens: Mapping[int, int] = {}, under: str = ""
) -> Iterator[dict[str, Any]]:
    """Each source's place. `tokens` are a later pack's, by a digest of each path from there, which `under` begins."""
    for row in rows:
        own, inner = "/".join(filter(None, (path, row.label))), under + row.label + "/" * bool(row.label)
        if row.identity.records or not row.children:
            (epoch, offset, *_), records = row.cursor, row.identity.records
            epochs = epoch + offset / records if records and row.whole else None
            yield {
                "name": own,
                "epoch": epoch,
                "offset": offset,
                "records": records,
                "epochs": epochs,
                "tokens": tokens.get(digest(inner)),
            }
        if place := _pack_place(row):
            yield from _nodes(row.children, own, dict(place.tokens))
        else:
            yield from _nodes(row.children, own, tokens, inner)


def state_html(leaves: table.Leaves, epoch_length: int | None) -> str:
    found = describe(leaves)
    place = f"epoch {found['epoch']:,}, row {found['offset']:,}"
    if epoch_length:
        parts = [markup.bar(found["offset"] / epoch_length, f"{place} of {epoch_length:,}")]
    else:
        parts = [f"<div>{place}</div>"]
    if named := [
        node for node in found["nodes"] if node["name"] and (node["epoch"] or node["offset"] or node["tokens"])
    ]:
        rows = [
            (
                it["name"],
                it["epoch"] if it["epochs"] is None else f"{it['epochs']:,.3f}",
                it["offset"],
                it["tokens"] or "",
            )
            for it in named
        ]
        parts.append(markup.table(("source", "epochs", "offset", "tokens packed"), rows))
    return markup.card(f"LoaderState at step {found['step']:,}, seed {found['seed']}", *parts)
