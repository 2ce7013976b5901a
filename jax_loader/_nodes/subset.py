"""Slices and lists of indices: the same records of an indexed source in every epoch."""

import abc
import functools
from typing import Any

import jax
import numpy as np

from jax_loader._base.checks import record_numbers
from jax_loader._base.columns import Columns, Indices, Wanted
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.graph import varies
from jax_loader._plan.growth import Extent, Growth
from jax_loader._plan.indexed import Indexed, index_length
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Scope, TraceScope
from jax_loader._plan.stage import before_growth
from jax_loader._state.cursor import digest


class Subset(Indexed):
    """The same records of `upstream` in every epoch."""

    upstream: Node
    traits = Traits(traceable=True, selects=True, passes_columns=True)

    @abc.abstractmethod
    def choose(self, offsets: Any) -> Any:
        """The upstream offsets. Takes NumPy or JAX arrays."""

    def facts(self) -> Facts:
        facts = self.upstream.facts().at_rows(self.choose)
        starts, blocks = facts.starts, functools.partial(self._blocks_among, facts)
        facts = facts.but(blocks=blocks)
        return facts if isinstance(starts, str) else facts.but(starts=lambda: self.starts_among(starts()))

    def _blocks_among(self, facts: Facts) -> Indices | None:
        bounds = facts.blocks_of(self.upstream.length() or 0)
        return None if bounds is None else self.rows_before(bounds)

    def rows_before(self, inner: Indices) -> Indices | None:
        """How many of its rows come before each of these rows of its input, if it keeps their order."""
        return None

    def starts_among(self, starts: Indices) -> Indices:
        """Its own sequences, given its input's. A gap ends one too."""
        chosen = self.choose(np.arange(self.length()))
        ends = (np.diff(chosen) != 1) | (np.diff(starts.searchsorted(chosen, "right")) != 0)
        return np.flatnonzero(np.append(True, ends))

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        return self.upstream.locate(scope, epochs, self.choose(offsets))

    def trace(self, scope: TraceScope, offsets: jax.Array, wanted: Wanted) -> Columns:
        return self.upstream.trace(scope, self.choose(offsets), wanted)


class Slice(Subset):
    def __init__(self, upstream: Node, kept: range, kind: str = "slice") -> None:
        self.upstream, self.kept, self.kind = upstream, kept, kind

    def signature(self) -> str:
        return f"{self.kind}({self.kept.start}:{self.kept.stop}:{self.kept.step})"

    def length(self) -> int:
        return len(self.kept)

    def choose(self, offsets: Any) -> Any:
        return self.kept.start + offsets * self.kept.step

    def rows_before(self, inner: Indices) -> Indices | None:
        return None if self.kept.step < 0 else (-((self.kept.start - inner) // self.kept.step)).clip(0, self.length())

    def before_growth(self, extent: Extent) -> Node | None:
        if self.kept.step < 0 or (earlier := before_growth(self.upstream, extent)) is None:
            return None
        kept = self.kept
        return Slice(earlier, range(kept.start, min(kept.stop, earlier.length() or 0), kept.step), self.kind)

    def places_of(self, scope: Scope, growth: Growth, epoch: int, inner: Indices) -> Indices:
        return np.array([self.kept.index(row) for row in inner.tolist() if row in self.kept], np.int64)

    def starts_among(self, starts: Indices) -> Indices:
        """Even steps are a lower rate, not gaps."""
        first, step = self.kept.start, self.kept.step
        own = -((first - starts) // step) if step > 0 else (first - starts) // -step + 1
        return np.union1d(0, own[(own > 0) & (own < self.length())])


class Listed(Subset):
    """The records in an array."""

    offsets: Indices

    def __init__(self, upstream: Node, offsets: Indices, kind: str) -> None:
        self.upstream, self.offsets, self.kind = upstream, offsets, kind

    def length(self) -> int:
        return len(self.offsets)

    def signature(self) -> str:
        return f"{self.kind}(keeping {len(self.offsets)} records, digest {self._digest:08x})"

    @functools.cached_property
    def _digest(self) -> int:
        return digest(self.offsets)

    def choose(self, offsets: Any) -> Any:
        return (jax.numpy.asarray(self.offsets) if isinstance(offsets, jax.Array) else self.offsets)[offsets]

    def rows_before(self, inner: Indices) -> Indices | None:
        return self.offsets.searchsorted(inner) if (np.diff(self.offsets) >= 0).all() else None

    def before_growth(self, extent: Extent) -> Node | None:
        if (earlier := before_growth(self.upstream, extent)) is None:
            return None
        old = self.offsets < (earlier.length() or 0)
        return Listed(earlier, self.offsets[old], self.kind) if old[: old.sum()].all() else None

    def places_of(self, scope: Scope, growth: Growth, epoch: int, inner: Indices) -> Indices:
        return np.flatnonzero(np.isin(self.offsets, inner))


class Chosen(Listed):
    """The records that the user listed, in any order and any number of times."""

    def facts(self) -> Facts:
        facts = super().facts()
        return facts.but(overlap=facts.overlap or "repeated indices", repeats=True) if self._repeats else facts

    @functools.cached_property
    def _repeats(self) -> bool:
        return not np.diff(np.sort(self.offsets)).all()


def subset(node: Node, part: Any) -> Node:
    """The records in a slice, at some indices, or under a mask."""
    length = index_length(node, "Slicing")
    if varies(node):
        raise ValueError(
            "A slice after .shuffle() would hold other records in each epoch, and leak held-out data into training. "
            'Use .split({"train": 0.9, "val": 0.1}), or slice before you shuffle'
        )
    facts, fix = node.facts(), "Choose the records first"
    if isinstance(part, slice):
        kept = range(length)[part]
        if kept.step != 1 or kept.start % facts.run or len(kept) % facts.run:
            facts.refuse_to_break_runs("This slice", fix)
        return Slice(node, kept)
    facts.refuse_to_break_runs("Choosing rows by number", fix)
    if (part := np.asarray(part)).dtype == bool:
        if part.shape != (length,):
            raise IndexError(f"A mask needs an entry for each of the {length:,} records, not the shape {part.shape}")
        part = np.flatnonzero(part)
    return Chosen(node, record_numbers("indices", part, length, from_end=True), "indices")
