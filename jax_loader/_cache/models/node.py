"""`map_batches` as a step: it cuts rows into the model's batches, whatever the loader's are."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple, cast

import numpy as np

from jax_loader._base.checks import whole_number
from jax_loader._base.columns import Columns, Indices, Wanted, interleave, named
from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import are_related
from jax_loader._base.threads import Lock
from jax_loader._cache.models.inputs import Inputs, Preparation
from jax_loader._cache.models.model import Model
from jax_loader._loader.buckets import by_key
from jax_loader._nodes.buckets.indexed import IndexedBuckets
from jax_loader._nodes.select import check_fields
from jax_loader._nodes.subset import Listed
from jax_loader._plan.batches import EPOCH_STRIDE
from jax_loader._plan.buckets.node import bucketing_of
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.graph import node_name, varies
from jax_loader._plan.node import Node
from jax_loader._plan.stage import Stage, Staged, split_stages, with_stages
from jax_loader._state.keys import host_key, join_words
from jax_loader._storage.arrays import bounds_of, groups, locate

_MOST_BATCHES_AT_ONCE = 8


class _Part(NamedTuple):
    """The settings for one bucket, or for all rows."""

    size: int
    preparation: Preparation


def mapped_batches(
    node: Node, fn: Callable[..., Any], sizes: Any, transform: Any, keep: tuple[str, ...], deterministic: bool
) -> Node:
    """After an unshuffled `bucket`, the rows get an index in which each bucket lies together."""
    model, buckets = Model(fn, deterministic), bucketing_of(node)
    check_fields(node, keep, "keep")

    def each(name: str, setting: Any) -> list[Any]:
        if not isinstance(setting, Mapping):
            return [setting] * (len(bounds) - 1)
        if buckets and upstream is node:
            raise ValueError(
                f"map_batches takes a {name} for each bucket only before any shuffle or mix. "
                "Write .bucket(...).map_batches(...).cache(folder), then shuffle the cache and bucket it again"
            )
        return list(by_key(name, setting, node).values())

    upstream, bounds = node, np.zeros(2, np.int64)
    if buckets and buckets.upstream and not buckets.endless and not varies(buckets):
        buckets = cast(IndexedBuckets, buckets)
        upstream, bounds = Listed(buckets.upstream, buckets.records(), "bucket"), bounds_of(buckets.lengths())
        upstream = with_stages(upstream, split_stages(node)[0])
    parts = [
        _Part(whole_number("batch_size", size, 1, 2**24), Preparation(upstream, own, keep, deterministic))
        for size, own in zip(each("batch_size", sizes), each("transform", transform), strict=True)
    ]
    return MapBatches(upstream, model, parts, bounds[:-1], keep)


class MapBatches(Stage):
    """Part `i` begins at the offset `starts[i]`. It runs in the training process, which has the accelerator."""

    kind = "map_batches"

    def __init__(
        self, upstream: Node, model: Model, parts: Sequence[_Part], starts: Indices, keep: tuple[str, ...]
    ) -> None:
        super().__init__(upstream)
        self._model, self._parts, self._starts, self._keep = model, parts, starts, keep
        self.user_code = (model.fn, keep, *(part.preparation.transform for part in parts))
        sizes = [part.size for part in parts]
        self.traits = Traits(
            randomises=any(part.preparation.is_random for part in parts),
            keeps_records=True,
            batch_rows=min(math.lcm(*sizes), _MOST_BATCHES_AT_ONCE * max(sizes)),
        )

    def label(self) -> str:
        return f"map_batches({self._model.name}{', with a random transform' * self.traits.randomises})"

    def fields(self) -> None:
        return None

    def facts(self) -> Facts:
        return super().facts().with_every_field(dtype=None, mapped=True)

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        made = []
        for part, own in groups(locate(self._starts, rows.offsets)):
            for start in range(0, len(own), size := self._parts[part].size):
                batch = own[start : start + size]
                made.append((batch, self._batch(cast(Staged, rows.pick(batch)), part)))
        return named(interleave(made, len(rows)), wanted, len(rows))

    def _batch(self, rows: Staged, part: int) -> Columns:
        scope, (size, preparation) = rows.scope, self._parts[part]
        if scope.runtime.workers.closed:
            raise CancelledError
        turn = scope.runtime.scratch((rows.node_id, "turn"), Lock)
        inputs = scope.runtime.scratch((rows.node_id, part), lambda: Inputs(preparation, size, scope.runtime))
        seed = join_words(host_key(scope.seed, scope.key_path + node_name(self)))
        positions = rows.epochs.astype(np.uint64) * np.uint64(EPOCH_STRIDE) + rows.offsets.astype(np.uint64)
        with self._model.settings():
            arrays, kept = inputs.of(rows.inner, seed, positions, rows.node_id)
            with scope.runtime.meter.timing(rows.node_id, len(rows)):
                results = self._model.results(arrays, len(rows), size, turn)
        if taken := [name for name in results if any(are_related(name, it) for it in self._keep)]:
            raise FieldError(f"{self.label()} returns {taken[0]!r}, which keep= names too. Rename the result")
        return results | kept
