"""Opens a packer's windows, with their documents' lengths, and makes the cursors that stand in them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import StateMismatchError
from jax_loader._nodes.pack.lengths import in_lengths, indexed_lengths, lengths_pass, read_lengths, worthwhile
from jax_loader._nodes.pack.window import Window
from jax_loader._plan.graph import node_name
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor
from jax_loader._state.pack_place import Carried, PackPlace, Tokens

if TYPE_CHECKING:
    from jax_loader._nodes.pack.stream import Pack

NOTHING_CARRIED = Carried()


class Windows:
    """One packer's windows under one scope. A window goes by its input's cursor at its start."""

    def __init__(self, pack: Pack, scope: Scope) -> None:
        self.pack, self.packing, self.upstream, self.scope = pack, pack.packing, pack.upstream, scope
        self.input_scope = scope._replace(window=pack.packing.window)

    @property
    def paths(self) -> list[str]:
        """Those of the sources whose tokens are counted."""
        return [self.scope.path + path for path in self.pack.sources]

    def at(self, inner: Cursor, carried: Carried = NOTHING_CARRIED, used: int = 0) -> Window:
        key = self.scope.path, node_name(self.pack)
        window = self.scope.runtime.scratch(key, lambda: functools.lru_cache(2)(_opened))(
            self.pack, self.scope, inner, carried
        )
        if used and used >= window.layout.units:
            raise StateMismatchError(
                "This state lies past the end of its window of documents. It is damaged, or a map or tokenizer "
                "before pack has changed. Undo the change, or start an epoch with loader.reset(state)"
            )
        return window

    def open(self, inner: Cursor, carried: Carried = NOTHING_CARRIED) -> Window:
        numbers = carried.documents() if carried.size else None
        documents, lengths, after = self.documents(inner, carried.size or self.packing.window, numbers)
        numbers = np.arange(len(documents)) if numbers is None else numbers
        return Window(self.packing, documents, lengths, numbers, carried, self.paths, after)

    def documents(self, inner: Cursor, size: int, numbers: Indices | None) -> tuple[Rows, Indices, Cursor]:
        """The next `size` documents or some of them, their lengths, and the cursor behind them all."""
        taken, after = self.upstream.take(self.input_scope, inner, size)
        if numbers is None:
            numbers = _every_row(size) if taken.size == size else np.arange(taken.size)
        documents = taken.at(numbers, 0)
        if (lengths := self.known_lengths(inner, documents, numbers)) is None:
            documents, lengths = read_lengths(self.packing, documents)
        return documents, lengths, after

    def known_lengths(self, inner: Cursor, documents: Rows, numbers: Indices) -> Indices | None:
        """From the format or a stored pass. `numbers` says which rows from the cursor the documents are."""
        pack, packing = self.pack, self.packing
        if (lengths := indexed_lengths(packing, self.upstream, documents)) is not None:
            return lengths
        if not pack.measured:
            pack.measured = [in_lengths(self.upstream, lambda node: worthwhile(lengths_pass(packing, node), packing))]
        if (measured := pack.measured[0]) is None:
            return None
        span = measured.take(self.input_scope, inner, int(numbers[-1]) + 1)[0]
        return span.at(numbers.copy(), 0).read(None)["lengths"]  # Read-only numbers would be located ahead.

    def renewed(self, inner: Cursor) -> Cursor:
        """The input's cursor at the start of a window, where new weights and other changes take effect."""
        return self.upstream.apply_tunables(self.input_scope, inner)

    def epoch_start(self, inner: Cursor) -> Cursor:
        return Cursor(inner.epoch, 0, self.pack.fresh.pack(), (inner,))

    def cursor(self, offset: int, place: PackPlace, inner: Cursor) -> Cursor:
        """With `place.given` made to agree with `place.used`."""
        used, _, *rest = place
        given = self.at(inner, place.carried, used).given(used) if used else self.pack.fresh.given
        return Cursor(inner.epoch, offset, PackPlace(used, given, *rest).pack(), (inner,))  # type: ignore[arg-type]


def _opened(pack: Pack, scope: Scope, inner: Cursor, carried: Carried) -> Window:
    window = Windows(pack, scope).open(inner, carried)
    if window.dropped:
        scope.runtime.meter.count_dropped(scope.path + node_name(pack), window.dropped)
    return window


@functools.lru_cache(maxsize=16)
def _every_row(size: int) -> Indices:
    """Read-only, so that an index locates several windows at once."""
    rows = np.arange(size)
    rows.flags.writeable = False
    return rows


def added(tokens: Tokens, more: Sequence[int]) -> Tokens:
    return tuple((path, count + own) for (path, count), own in zip(tokens, more, strict=False))
