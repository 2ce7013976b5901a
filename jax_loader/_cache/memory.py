"""`.cache(memory=...)`: records kept with their images decoded, as far as a budget reaches."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Columns, Indices, Kind, Record, Wanted, kind_of, to_columns
from jax_loader._base.errors import BadRecord
from jax_loader._base.threads import Lock
from jax_loader._images.recoding import Sides, decoded
from jax_loader._nodes.subset import Slice
from jax_loader._plan.facts import Traits
from jax_loader._plan.node import Node
from jax_loader._plan.rows import RowRange, Rows
from jax_loader._plan.scope import Scope
from jax_loader._plan.stage import Stage, Staged
from jax_loader._plan.user_code import origin_of, own_records, record_error
from jax_loader._state.cursor import Cursor

_OVERHEAD = 200  # Python's bytes for each value.


class _RecordCache:
    """Nothing is evicted: every epoch reads every record, so the first that fit are as good as any."""

    def __init__(self, budget: int) -> None:
        self.budget, self.used = budget, 0
        self.records: dict[int, Record] = {}
        self._lock = Lock()

    def offer(self, offset: int, record: Record) -> None:
        size = sum(_OVERHEAD + _size(value) for value in record.values())
        with self._lock:
            if offset not in self.records and self.used + size <= self.budget:
                self.records[offset] = record
                self.used += size

    def __reduce__(self) -> tuple[Any, ...]:
        return _RecordCache, (self.budget,)


def _size(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(32 + _size(item) for item in value)
    if isinstance(value, dict):
        return _size(list(value.items()))
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0)


class InMemory(Stage):
    kind = "cache_in_memory"
    traits = Traits(keeps_records=True)

    def __init__(self, upstream: Node, budget: int, images: Sequence[str], sides: Sides) -> None:
        super().__init__(upstream)
        self._images, self._sides, self._cache = tuple(images), sides, _RecordCache(budget)

    def signature(self) -> str:
        side = "min_side" if self._sides.min_side else "max_side"
        return f"{self.kind}(images={list(self._images)}, {side}={self._sides.min_side or self._sides.max_side})"

    def fields(self) -> Mapping[str, Kind] | None:
        known = self.upstream.fields()
        return known and {**known, **dict.fromkeys(self._images, "number")}

    def lengths(self, inner: Rows, field: str) -> Indices | None:
        return None if field in self._images else inner.lengths(field)

    def cycle(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        # By way of `locate`, so that a substitute for a bad record comes with its own offset.
        return Slice(self, range(self.length() or 0)).cycle(scope, cursor, count)

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        return self.cycle(scope, cursor, min(count, (self.length() or 0) - cursor.offset))

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        with rows.scope.runtime.meter.timing(rows.node_id, len(rows)):
            keys = rows.offsets.tolist()
            records = [self._cache.records.get(key) for key in keys]
            if lacking := [row for row, record in enumerate(records) if record is None]:
                for row, record in zip(lacking, self._fetched(rows, np.array(lacking)), strict=True):
                    records[row] = record
                    self._cache.offer(keys[row], record)
            return to_columns(list(filter(None, records)), wanted)

    def _fetched(self, rows: Staged, lacking: Indices) -> list[Record]:
        inner = rows.inner.pick(lacking)
        records = own_records(inner.read(None), len(inner))

        def decode(row: int) -> Record:
            images = [name for name in self._images if kind_of(records[row].get(name)) == "bytes"]
            try:
                return records[row] | {name: decoded(records[row][name], self._sides) for name in images}
            except BadRecord as error:
                raise record_error(origin_of(inner, row), str(error)) from error

        return rows.scope.runtime.workers.map(decode, range(len(records)))
