"""`group`: runs of rows that share a field's value."""

import functools
from typing import cast

import numpy as np

from jax_loader._base.checks import one_of, whole_number
from jax_loader._base.columns import Indices
from jax_loader._nodes.keys import keys_of
from jax_loader._nodes.passes import Version
from jax_loader._nodes.select import check_fields
from jax_loader._nodes.shuffle import Shuffle, unshuffled
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.graph import varies, walk
from jax_loader._plan.indexed import Indexed, fixed_length
from jax_loader._plan.many_permutations import permute_each
from jax_loader._plan.node import Node
from jax_loader._plan.permutation import Keys, permute
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import digest
from jax_loader._state.keys import fold, split_words
from jax_loader._storage.arrays import bounds_of

_TRIES_IN_THE_RUN = 32


class Group(Indexed):
    """It takes the place of the shuffle before it: that one's key orders the runs, and the records of each value."""

    kind = "group_by"
    upstream: Node

    def __init__(
        self, upstream: Node, field: str, size: int, remainder: str | None, keep_runs: bool, version: Version
    ) -> None:
        check_fields(upstream, [field], "group")
        upstream.facts().refuse_to_break_runs(
            "group", "Group once, by a field made with .map that combines both values"
        )
        self._shuffle = next((cast(Shuffle, step) for step in walk(upstream) if step.traits.permutes), None)
        self.upstream, self.traits = unshuffled(upstream), Traits(reorders=self._shuffle is not None)
        if not upstream.indexed or varies(self.upstream):
            fixed_length(self.upstream, "group")
        self._field, self._size, self._version = field, whole_number("group's size", size, 1), version
        self._may_lose, self._keep_runs = remainder is not None, keep_runs
        self.repeats = remainder is not None and one_of("remainder", remainder, ("drop", "repeat")) == "repeat"

    def label(self) -> str:
        shuffle = f", in place of {self._shuffle.signature()}" if self._shuffle else ""
        return f"group({self._field}, {self._size}{', remainder=repeat' * self.repeats}{shuffle})"

    def signature(self) -> str:
        return f"{self.label()[:-1]}, digest {digest(*self._table):08x})"

    @functools.cached_property
    def _table(self) -> tuple[Indices, Indices, Indices]:
        """The records sorted by value, and where each value starts among those and among the runs."""
        keys = keys_of(self.upstream, self._field, "group", self._version).each()
        counts = np.unique(keys, return_counts=True)[1]
        runs = -(-counts // self._size) if self.repeats else counts // self._size
        fix = 'Use a smaller size, or remainder="repeat"'
        if not runs.any():
            raise ValueError(f"{self.label()} is empty: no value has more than {counts.max(initial=0)} records. {fix}")
        # Under a shuffle, other records are left over in each epoch.
        if (lost := (counts[runs == 0] if self._shuffle else np.maximum(counts - runs * self._size, 0))).any() and (
            not self._may_lose
        ):
            raise ValueError(
                f"{self.label()} would never give {lost.sum():,} records, since {np.count_nonzero(lost):,} values have "
                f'too few left to fill a run. {fix} to keep them all, or pass remainder="drop" to leave them out'
            )
        return np.argsort(keys, kind="stable"), bounds_of(counts), bounds_of(runs)

    def facts(self) -> Facts:
        facts = self.upstream.facts().at_rows(lambda offsets: self._records(None, offsets)[0])
        return facts.but(
            overlap=facts.overlap or "group" * self.repeats,
            repeats=facts.repeats or self.repeats,
            starts="group",
            run=self._size if self._keep_runs else 1,
            cheap_rereads=False,
        )

    def length(self) -> int:
        return int(self._table[2][-1]) * self._size

    def left_out(self) -> int:
        return 0 if self.repeats else len(self._table[0]) - self.length()

    def substitutes(self, scope: Scope, epochs: Indices, offsets: Indices, draws: Indices, attempt: int) -> Rows:
        """Others of the same run, and if those are bad too, any record with the same value."""
        if self._size == 1:
            return super().substitutes(scope, epochs, offsets, draws, attempt)
        if attempt <= _TRIES_IN_THE_RUN:
            within = (offsets + 1 + draws % (self._size - 1)) % self._size
            return self.locate(scope, epochs, offsets - offsets % self._size + within)
        (records, first, _), value = self._table, self._records(self._keys(scope, epochs), offsets)[1]
        return self.upstream.locate(scope, epochs, records[first[value] + draws % np.diff(first)[value]])

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        return self.upstream.locate(scope, epochs, self._records(self._keys(scope, epochs), offsets)[0])

    def _keys(self, scope: Scope, epochs: Indices) -> Keys | None:
        return self._shuffle.keys(scope, epochs) if self._shuffle else None

    def _records(self, keys: Keys | None, offsets: Indices) -> tuple[Indices, Indices]:
        """The record at each offset, and the number of its value."""
        (records, first_record, first_run), (run, row) = self._table, np.divmod(offsets, self._size)
        if keys:
            run = permute(run, int(first_run[-1]), keys)
        value = first_run.searchsorted(run, "right") - 1
        count = first_record[value + 1] - first_record[value]
        member = ((run - first_run[value]) * self._size + row) % count
        if keys:
            epoch = 0 if keys.of_row is None else keys.of_row
            pairs, of_row = np.unique(value * len(offsets) + epoch, return_inverse=True)
            values, which = np.divmod(pairs, len(offsets))
            high, low = keys.folded(0).words
            member = permute_each(member, count, Keys(fold((high[which], low[which]), split_words(values)), of_row))
        return records[first_record[value] + member], value
