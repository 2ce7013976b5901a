"""`exclude` in one stripe, which loses another number of rows in each epoch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._nodes.exclude import Exclude, excluded_places
from jax_loader._nodes.stripes.share import Share
from jax_loader._plan.growth import Growth
from jax_loader._plan.node import BeforeTheStart, Node
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._plan.stage import split_stages
from jax_loader._state.cursor import Cursor

_MOST_EMPTY_EPOCHS = 1000


def excluding(whole: Exclude, chains: Sequence[Node]) -> list[Node]:
    """The same step after each stripe's chain."""
    places = _Places(cast(Node, split_stages(chains[0])[1].upstream), whole.records)
    return [_ExcludeInStripe(whole, chain, places) for chain in chains]


class _Places:
    """Where the excluded records come in some epochs, laid end to end. All stripes ask for the same ones."""

    def __init__(self, source: Node, records: Indices) -> None:
        self._source, self._records, self.of = source, records, functools.lru_cache(4)(self._found)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Places, (self._source, self._records)

    def _found(self, seed: int, key_path: str, growth: Growth, epochs: range) -> Indices:
        with Runtime(1) as runtime:
            scope, length = Scope(runtime, seed, key_path), growth.length(self._source)
            each = (excluded_places(self._source, scope, growth, it, self._records) for it in epochs)
            return np.concatenate([passed * length + own for passed, own in enumerate(each)])


class _ExcludeInStripe(Exclude):
    def __init__(self, whole: Exclude, upstream: Node, places: _Places) -> None:
        self.upstream, self.records, self.total, self._whole_places = upstream, whole.records, whole.total, places
        self.tunables = self._digest = whole._digest

    def length(self) -> None:
        return None

    def _found(self, scope: Scope, epoch: int, growth: Growth) -> Indices:
        share = cast(Share, split_stages(self.upstream)[1])
        key_path, epochs = share.shared(scope).key_path, share.input_epochs(epoch)
        return share.own_among(self._whole_places.of(scope.seed, key_path, share.input_growth(growth), epochs))

    def _epoch_and_row(self, scope: Scope, inner: Cursor, row: int) -> tuple[int, int]:
        def kept_in(epoch: int) -> int:
            return self._kept(scope, inner._replace(epoch=epoch))

        epoch = latest = inner.epoch
        while row < 0:
            if (epoch := epoch - 1) < 0:
                raise BeforeTheStart
            row += kept_in(epoch)
        while row >= (kept := kept_in(epoch)):
            epoch, row, latest = epoch + 1, row - kept, epoch if kept else latest
            if epoch - latest > _MOST_EMPTY_EPOCHS:
                raise ValueError(
                    f"exclude leaves {split_stages(self.upstream)[1].label()} no records. Give shuffle fewer stripes, "
                    "or leave these records out with a filter before it"
                )
        return epoch, row
