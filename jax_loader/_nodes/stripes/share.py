"""One stripe's rows of an indexed source, and the scope in which a stripe runs."""

from __future__ import annotations

from typing import cast

from jax_loader._base.columns import Indices
from jax_loader._nodes.shuffle import Shuffle
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.growth import Extent, Growth
from jax_loader._plan.indexed import Indexed
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Scope
from jax_loader._plan.stage import before_growth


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

    def before_growth(self, extent: Extent) -> Node | None:
        earlier = before_growth(self.upstream, extent) if self._by_epoch else None
        return earlier and Share(earlier, self._stripe, self._count, by_epoch=True)

    def input_growth(self, growth: Growth) -> Growth:
        """The same additions, counted in its input's rows."""
        lengths = [cast(Shuffle, self.upstream).length_at(it.records) for it in growth.additions]
        additions = (it._replace(length=own, offset=own) for it, own in zip(growth.additions, lengths, strict=True))
        return Growth(0, growth.pending, tuple(additions))

    def input_epochs(self, epoch: int) -> range:
        return range(epoch, epoch + 1) if self._by_epoch else range(epoch * self._count, (epoch + 1) * self._count)

    def own_among(self, places: Indices) -> Indices:
        """Its offsets, for those rows of `input_epochs` that fall to it."""
        return places[places % self._count == self._stripe] // self._count

    def locate_grown(self, scope: Scope, growth: Growth, epochs: Indices, offsets: Indices) -> Rows:
        shuffle, places = cast(Shuffle, self.upstream), self._input_places(epochs, offsets)
        return shuffle.locate_grown(self.shared(scope), self.input_growth(growth), *places)

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        return self.upstream.locate(self.shared(scope), *self._input_places(epochs, offsets))

    def locate_chosen(self, scope: Scope, epochs: Indices, offsets: Indices, records: Indices) -> Rows:
        return self.upstream.locate_chosen(self.shared(scope), *self._input_places(epochs, offsets), records)

    def _input_places(self, epochs: Indices, offsets: Indices) -> tuple[Indices, Indices]:
        offsets = offsets * self._count + self._stripe
        if self._by_epoch:
            return epochs, offsets
        return epochs * self._count + offsets // self._whole, offsets % self._whole

    def shared(self, scope: Scope) -> Scope:
        """All stripes must see the same shuffle."""
        return scope._replace(keyed=scope.key_path.replace(_mark(self._stripe), ""))
