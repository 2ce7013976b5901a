"""Opens a packer's windows, with their documents' lengths, and makes the cursors that stand in them."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import StateMismatchError
from jax_loader._nodes.pack.exchange import Exchange, exchange_for
from jax_loader._nodes.pack.lengths import UNKNOWN, Read, indexed_lengths, read_at_once, read_unknown
from jax_loader._nodes.pack.window import Window
from jax_loader._nodes.pack.window_cache import WindowCache
from jax_loader._plan.graph import node_name
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor
from jax_loader._state.pack_place import Carried, PackPlace, Tokens

if TYPE_CHECKING:
    from jax_loader._nodes.pack.stream import Pack

NOTHING_CARRIED = Carried()
# Seconds of this thread's CPU, and of the clock. A quicker window costs less than two threads' fight over the GIL.
_SLOW_CPU, _SLOW_WALL = 0.005, 0.025


class Windows:
    """One packer's windows under one scope. A window goes by its input's cursor at its start.

    `taking` is the cursor of the batch that is being planned, if any.
    """

    def __init__(self, pack: Pack, scope: Scope, taking: Cursor | None = None) -> None:
        self.pack, self.packing, self.upstream, self.scope = pack, pack.packing, pack.upstream, scope
        self.input_scope = scope._replace(window=pack.packing.window)
        key, runtime = (scope.path, node_name(pack)), scope.runtime
        self._cache = runtime.scratch(key, lambda: WindowCache(runtime.workers))
        # A host that goes through every row reads whole windows, known lengths or not: few large reads cost less.
        self._reads_all = taking is not None and taking == self._cache.whole_until

    @property
    def paths(self) -> list[str]:
        """Those of the sources whose tokens are counted."""
        return [self.scope.path + path for path in self.pack.sources]

    def at(self, inner: Cursor, carried: Carried = NOTHING_CARRIED, used: int = 0) -> Window:
        slot = self._cache.slot((self.scope[1:], inner, carried))
        window = slot.get(lambda read: self.open(inner, carried, read), awaited=True)
        if window.dropped:  # Not as it is opened: one that is read ahead may never be used.
            dropped, window.dropped = window.dropped, 0
            self.scope.runtime.meter.count_dropped(self.scope.path + node_name(self.pack), dropped)
        if used and used >= window.layout.units:
            raise StateMismatchError(
                "This state lies past the end of its window of documents. It is damaged, or a map or tokenizer "
                "before pack has changed. Undo the change, or start an epoch with loader.reset(state)"
            )
        return window

    def note_located(self, after: Cursor, *, whole: bool) -> None:
        self._cache.whole_until = after if whole else None

    def read_ahead(self, window: Window) -> None:
        """Starts on the window after this one, and on the next that this host measures for the others."""
        background, cache = self.scope.runtime.background, self._cache
        has_begun, cache.has_begun = cache.has_begun, True
        if not (background.enabled and cache.is_slow and has_begun) or window.is_followed:
            return
        window.is_followed, inner = True, self.renewed(window.after)
        slot = cache.slot((self.scope[1:], inner, NOTHING_CARRIED))
        background.submit(lambda: slot.get(lambda read: self.open(inner, NOTHING_CARRIED, read), awaited=False))
        if cache.exchange:
            background.submit(lambda: self._measure_own_share(inner, awaited=False))

    def open(self, inner: Cursor, carried: Carried = NOTHING_CARRIED, read: Read = read_at_once) -> Window:
        cpu, wall = time.thread_time(), time.perf_counter()
        numbers = carried.documents() if carried.size else None
        documents, lengths, after = self.documents(inner, carried.size or self.packing.window, numbers, read)
        numbers = np.arange(len(documents)) if numbers is None else numbers
        window = Window(self.packing, documents, lengths, numbers, carried, self.paths, after)
        is_slow = time.thread_time() - cpu > _SLOW_CPU or time.perf_counter() - wall > _SLOW_WALL
        self._cache.is_slow = is_slow or self._cache.exchange is not None
        self.scope.runtime.background.is_busy |= self._cache.is_slow
        return window

    def documents(
        self, inner: Cursor, size: int, numbers: Indices | None, read: Read = read_at_once
    ) -> tuple[Rows, Indices, Cursor]:
        """The next `size` documents or some of them, their lengths, and the cursor behind them all."""
        taken, after = self.upstream.take(self.input_scope, inner, size)
        is_whole = numbers is None
        if numbers is None:
            numbers = _every_row(size) if taken.size == size else np.arange(taken.size)
        documents = taken.at(numbers, 0)
        if (lengths := indexed_lengths(self.packing, self.upstream, documents)) is not None:
            return documents, lengths, after
        known = self.pack.known.at(self._quiet_scope, inner, numbers)
        lengths, is_known = known.lengths, not (known.lengths == UNKNOWN).any()
        if self._reads_all:
            lengths = np.full_like(lengths, UNKNOWN)
        elif is_known:
            return documents, lengths, after
        exchange = self._exchange() if is_whole and not is_known else None
        if exchange and not self._reads_all and (received := self._received(exchange, inner)) is not None:
            lengths = received
        else:
            began = time.monotonic()
            documents, lengths = read_unknown(self.packing, documents, lengths, read)
            if exchange:
                exchange.send(inner, lengths, time.monotonic() - began)
        known.remember(lengths)
        return documents, lengths, after

    def known_lengths(self, inner: Cursor, documents: Rows, numbers: Indices) -> Indices:
        """With no reading, so some may be `UNKNOWN`. `numbers` says which rows from the cursor the documents are."""
        lengths = indexed_lengths(self.packing, self.upstream, documents)
        return self.pack.known.at(self._quiet_scope, inner, numbers).lengths if lengths is None else lengths

    @property
    def _quiet_scope(self) -> Scope:
        """For planning the input's rows a second time, which the statistics must not count."""
        return self.input_scope._replace(runtime=self._cache.quiet)

    def _exchange(self) -> Exchange | None:
        return self._cache.exchange_for(
            self.scope[1:], lambda: exchange_for(self.packing, self.upstream, self._quiet_scope)
        )

    def _received(self, exchange: Exchange, inner: Cursor) -> Indices | None:
        if (lengths := exchange.receive(inner)) is not None or exchange.is_own(inner):
            return lengths
        self._measure_own_share(inner, awaited=True)  # First, so that no host waits for one that is waiting.
        return exchange.wait_for(inner, lambda: self.scope.runtime.workers.closed)

    def _measure_own_share(self, inner: Cursor, *, awaited: bool) -> None:
        if (exchange := self._exchange()) and (own := exchange.next_own(inner)) is not None:
            slot = self._cache.slot((self.scope[1:], own, NOTHING_CARRIED), far_ahead=True)
            with contextlib.suppress(Exception):  # The step that needs this window raises it.
                slot.get(lambda read: self.open(own, NOTHING_CARRIED, read), awaited=awaited)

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


@functools.lru_cache(maxsize=16)
def _every_row(size: int) -> Indices:
    """Read-only, so that an index locates several windows at once."""
    rows = np.arange(size)
    rows.flags.writeable = False
    return rows


def added(tokens: Tokens, more: Sequence[int]) -> Tokens:
    return tuple((path, count + own) for (path, count), own in zip(tokens, more, strict=False))
