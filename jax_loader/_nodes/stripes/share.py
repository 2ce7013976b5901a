"""One stripe's rows of an indexed source, and the scope in which a stripe runs."""

from __future__ import annotations

from typing import cast

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._nodes.shuffle import Shuffle
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.growth import Growth
from jax_loader._plan.indexed import Indexed
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Scope
from jax_loader._plan.stage import before_growth
from jax_loader._state.table import Saved


def stripe_scope(scope: Scope, stripe: int) -> Scope:
    """A stripe's steps keep their names, and have random keys and scratch space of their own."""
    return scope._replace(runtime=scope.runtime.for_stripe(stripe), keyed=scope.key_path + _mark(stripe))


def _mark(stripe: int) -> str:
    return f"\0stripe {stripe}/"


class Share(Indexed):
    """Every `count`th row of its input, from row `stripe` on.

    With `by_epoch` it counts from the start of each epoch. Without, it counts on through the input's epochs, `count`
    of which make one of its own. All stripes then draw evenly on a source however small it is.
    """

    kind = "stripe"
    traits = Traits(selects=True, passes_columns=True, reorders=True)
    upstream: Node

    def __init__(self, upstream: Node, stripe: int, count: int, *, by_epoch: bool) -> None:
        self.upstream, self._stripe, self._count, self._by_epoch = upstream, stripe, count, by_epoch
        self._whole = upstream.length() or 0

    def signature(self) -> str:
        return f"stripe({self._stripe} of {self._count}{', through epochs' * (not self._by_epoch)})"

    def label(self) -> str:
        return f"one of {self._count} stripes"

    def facts(self) -> Facts:
        return self.upstream.facts().but(units=None, starts="stripes", stripes=None, whole=self.upstream)

    def length(self) -> int:
        return len(range(self._stripe, self._whole, self._count)) if self._by_epoch else self._whole

    def before_growth(self, saved: Saved) -> Node | None:
        if not self._by_epoch or (earlier := before_growth(self.upstream, saved)) is None:
            return None
        share = Share(earlier, self._stripe, self._count, by_epoch=True)
        return share if share._whole in (self._whole, self._whole_of(share.length())) else None

    def _whole_of(self, length: int) -> int:
        """The input's length when this stripe had `length` rows. A state keeps only the latter."""
        bounds = cast(Shuffle, self.upstream).block_bounds
        return int(bounds[bounds.searchsorted((length - 1) * self._count + self._stripe, "right")])

    def locate_grown(self, scope: Scope, growth: Growth, epochs: Indices, offsets: Indices) -> Rows:
        steps = tuple((self._whole_of(before),) * 2 for before, _ in growth.steps)
        growth = growth._replace(pending=growth.pending and self._whole_of(growth.pending), steps=steps)
        offsets = offsets * self._count + self._stripe
        return cast(Shuffle, self.upstream).locate_grown(self._shared(scope), growth, epochs, offsets)

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        offsets = offsets * self._count + self._stripe
        if not self._by_epoch:
            passed, offsets = np.divmod(offsets, self._whole)
            epochs = epochs * self._count + passed
        return self.upstream.locate(self._shared(scope), epochs, offsets)

    def _shared(self, scope: Scope) -> Scope:
        """All stripes must see the same shuffle."""
        return scope._replace(keyed=scope.key_path.replace(_mark(self._stripe), ""))
