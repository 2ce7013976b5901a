"""Which bucket gives each batch. The order is frozen.

A bucket's next batch is due at a random time within the share of the epoch that its rows stand for, and the batch that
is due first comes next. So buckets come in proportion and in random order, and the only state is how many rows each has
given. That count means the same under any batch sizes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Indices
from jax_loader._plan.facts import mixed_keys

_NO_LIMIT = 2**61


class Schedule(NamedTuple):
    """Each array has an entry for each bucket."""

    given: Indices  # Rows so far, over all epochs. Those that "drop" has skipped count too.
    lengths: Indices  # Rows in an epoch. A bucket with none never comes.
    key: int
    sizes: Indices
    policy: str

    @property
    def epoch(self) -> int:
        return epoch_of(self.given, self.lengths)

    def at(self, given: Indices) -> Schedule:
        return self._replace(given=given)

    def left(self, epoch: int | None = None) -> Indices:
        """The rows before the start of `epoch`, which by default is the next."""
        return np.maximum((self.epoch + 1 if epoch is None else epoch) * self.lengths - self.given, 0)

    def batches_in(self, rows: Indices) -> Indices:
        return rows // self.sizes if self.policy == "drop" else -(-rows // self.sizes)

    def taken(self) -> int:
        """The batches of this epoch so far."""
        rows = self.given - self.epoch * self.lengths
        return int((rows // self.sizes if self.policy == "fill" else self.batches_in(rows)).sum())

    def settled(self) -> Schedule:
        """Past the tails that "drop" skips, once no bucket has a whole batch left in this epoch."""
        while self.policy == "drop" and not self.batches_in(left := self.left()).any():
            self = self.at(self.given + left)
        return self

    def next_batch(self, until: int = 0) -> tuple[int, int, Schedule]:
        """Its bucket, its real rows, and the schedule after it. Where epoch `until` would begin, it ends short."""
        left = self.left()
        bucket = int(np.where(self.batches_in(left) > 0, self._due(self.given), np.inf).argmin())
        most = left[bucket] if self.policy != "fill" else self.left(until)[bucket] if until else _NO_LIMIT
        count, given = int(min(most, self.sizes[bucket])), self.given.copy()
        given[bucket] += count
        return bucket, count, self.at(given)

    def _due(self, starts: Indices) -> NDArray[np.float64]:
        """In epochs, for batches that begin at these rows. One that runs on into the next epoch is due in its first."""
        keys = mixed_keys(np.arange(len(starts), dtype=np.uint64) + np.uint64(self.key))
        share, lengths = (mixed_keys(keys + starts.view(np.uint64)) >> np.uint64(32)) / 2**32, self.lengths.clip(1)
        return (starts + share * np.minimum(self.sizes, lengths - starts % lengths)) / lengths

    def rewound(self) -> tuple[Schedule, int]:
        """The earliest schedule from which whole batches lead here, and how many."""
        if self.policy == "fill":
            return self.at(self.given % self.sizes), int((self.given // self.sizes).sum())
        return self.at(0 * self.given), self.epoch * int(self.batches_in(self.lengths).sum()) + self.taken()

    def forward(self, steps: int, rows: float = math.inf) -> tuple[Schedule, int]:
        """The schedule after `steps` batches, and how many of those remain if it stops once it has given `rows`."""
        while self.policy != "fill" and steps >= (ahead := int(self.batches_in(left := self.left()).sum())):
            self, steps = self.at(self.given + left).settled(), steps - ahead
            if (self.given == self.epoch * self.lengths).all():
                epochs, steps = divmod(steps, int(self.batches_in(self.lengths).sum()))
                self = self.at(self.given + epochs * self.lengths)
        goal = int(self.given.sum()) + rows
        batches, most = self._most_due(steps, rows), self.left() if self.policy != "fill" else _NO_LIMIT
        self, steps = self.at(self.given + np.minimum(batches * self.sizes, most)), steps - int(batches.sum())
        while steps and self.given.sum() < goal:
            self, steps = self.next_batch()[2], steps - 1
        return self, steps

    def _most_due(self, steps: int, rows: float) -> Indices:
        """The batches due by a time that bisection finds: nearly `steps` of them, unless they would reach `rows`."""
        used = self.lengths > 0
        most = np.minimum(used * _NO_LIMIT if self.policy == "fill" else self.batches_in(self.left()), steps + 1)
        early, late = float(self.epoch), ((self.given + (steps + 2.0) * self.sizes)[used] / self.lengths[used]).min()
        found = 0 * self.given
        while found.sum() < steps - 2 and early < (time := (early + late) / 2) < late:
            begun = ((time * self.lengths - self.given) // self.sizes).clip(0, most).astype(np.int64)
            due = np.minimum(begun + (self._due(self.given + begun * self.sizes) < time), most)
            if due.sum() <= steps and due @ self.sizes < rows:
                early, found = time, due
            else:
                late = time
        return found


def epoch_of(given: Indices, lengths: Indices) -> int:
    """The first epoch of which some bucket has rows left."""
    used = lengths > 0
    return int((given[used] // lengths[used]).min())
