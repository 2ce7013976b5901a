"""`map` and `random_map`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jax_loader._base.checks import function, name_of
from jax_loader._base.columns import Columns, Record, Wanted, to_columns, to_records
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.graph import node_name
from jax_loader._plan.node import Node
from jax_loader._plan.purity import for_each_pure
from jax_loader._plan.stage import Stage, Staged
from jax_loader._plan.user_code import checked_record, origin_of, own_copy
from jax_loader._state.keys import host_key, join_words


class Map(Stage):
    kind = "map"

    def __init__(self, upstream: Node, fn: Callable[..., Any]) -> None:
        super().__init__(upstream)
        self.fn = function(f"{self.kind}'s fn", fn)
        self.user_code = (fn,)

    def label(self) -> str:
        return f"{self.kind}({name_of(self.fn)})"

    def fields(self) -> None:
        return None

    def facts(self) -> Facts:
        return super().facts().with_every_field(dtype=None, mapped=True)

    def call(self, rows: Staged, row: int, record: Record) -> Any:
        return self.fn(record)

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        records, what = to_records(rows.inner.read(None), len(rows)), self.label()
        with rows.scope.runtime.meter.timing(rows.node_id, len(rows)):
            results = for_each_pure(
                rows.scope,
                rows.node_id,
                self.fn,
                len(rows),
                lambda row: checked_record(self.call(rows, row, own_copy(records[row])), what),
                what,
                lambda row: origin_of(rows, row),
            )
            return to_columns(results, wanted)


class RandomMap(Map):
    kind = "random_map"
    traits = Traits(randomises=True)

    def call(self, rows: Staged, row: int, record: Record) -> Any:
        key = join_words(host_key(rows.scope.seed, rows.scope.key_path + node_name(self)))
        counter = np.array([0, 0, rows.offsets[row], rows.epochs[row]], np.uint64)
        return self.fn(record, np.random.Generator(np.random.Philox(key=key, counter=counter)))
