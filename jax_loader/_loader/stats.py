"""Where a loader's time goes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from jax_loader._base import markup
from jax_loader._base.meter import Meter
from jax_loader._loader.bad_records import BadRecords


@dataclass(frozen=True)
class NodeStats:
    """One stage's totals on this host, prefetched batches included.

    Attributes:
        records: Records or rows that it handled.
        seconds: Time spent in it. Stages overlap, so these can add up to more than the time that has passed.
        waiting: Its share, by `seconds`, of the time that `step` kept its caller waiting.
    """

    records: int
    seconds: float
    waiting: float


@dataclass(frozen=True)
class Stats(Mapping[str, NodeStats]):
    """A mapping from node id to `NodeStats`. The ids are those in `repr(source)`, "plan", "transform" and "deliver".

    Attributes:
        steps: Batches delivered.
        elapsed: Seconds from the first `step` to the end of the latest.
        waiting: The part of `elapsed` spent inside `step`.
        bad_records: Delivered rows that were masked or replaced.
    """

    nodes: Mapping[str, NodeStats]
    steps: int
    elapsed: float
    waiting: float
    bad_records: int

    @property
    def bottleneck(self) -> str | None:
        """The id of the stage that has taken the most time, or `None` before the first step."""
        return max(self.nodes, key=lambda node_id: self.nodes[node_id].seconds, default=None)

    def __getitem__(self, node_id: str) -> NodeStats:
        return self.nodes[node_id]

    def __iter__(self) -> Iterator[str]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def _repr_html_(self) -> str:
        rows = [
            (name, node.records, node.seconds, node.waiting, "bottleneck" if name == self.bottleneck else "")
            for name, node in self.nodes.items()
        ]
        return markup.card(self._summary(), markup.table(("node", "records", "seconds", "waiting", ""), rows, marked=4))

    def _summary(self) -> str:
        waited = f"waited {self.waiting:.3f} of {self.elapsed:.3f} s"
        return f"{self.steps:,} steps; {waited}; {self.bad_records:,} bad records"

    def __repr__(self) -> str:
        width = max(map(len, ["node", *self.nodes]))
        lines = [f"{'node':<{width}}  {'records':>11}  {'seconds':>9}  {'waiting':>9}"]
        for node_id, node in self.nodes.items():
            mark = "  <- bottleneck" if node_id == self.bottleneck else ""
            lines.append(f"{node_id:<{width}}  {node.records:>11,}  {node.seconds:>9.3f}  {node.waiting:>9.3f}{mark}")
        return "\n".join([*lines, self._summary()])


class Ledger:
    """The running totals behind `Stats`. They outlive `close`."""

    def __init__(self, policy: str, max_bad_share: float) -> None:
        self.meter, self.bad_records = Meter(), BadRecords(policy, max_bad_share)
        self._first = self._latest = 0.0

    def note_step(self, began: float, ended: float) -> None:
        self.meter.add("", 1, ended - began)
        self._first, self._latest = self._first or began, ended

    def stats(self, order: list[str]) -> Stats:
        totals = self.meter.totals()
        steps, waiting = totals.pop("", (0, 0.0))
        busy = sum(seconds for _, seconds in totals.values()) or 1
        ids = [node_id for node_id in ("plan", *order, "transform", "deliver") if node_id in totals]
        nodes = {node_id: NodeStats(*totals[node_id], waiting * totals[node_id][1] / busy) for node_id in ids}
        return Stats(nodes, steps, self._latest - self._first, waiting, self.bad_records.rows)
