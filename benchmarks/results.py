"""What a suite gives back: rates, and figures held against their targets."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

Rates: TypeAlias = Mapping[str, list[float] | str]  # By round, or why the contender did not run.


@dataclass(frozen=True)
class Figure:
    what: str
    value: float | str  # Text says why it was not measured.
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "×"  # noqa: RUF001

    @property
    def missed(self) -> bool:
        if isinstance(self.value, str):
            return False
        too_low = self.at_least is not None and self.value < self.at_least
        return too_low or (self.at_most is not None and self.value > self.at_most)


@dataclass(frozen=True)
class Result:
    figures: Sequence[Figure]
    rates: Rates = field(default_factory=dict)
    unit: str = ""


def ratio(rates: Rates, ours: str, peers: str, at_least: float | None) -> Figure:
    """The median over rounds, against the fastest contender whose name starts with `peers`."""
    ran = {name: own for name, own in rates.items() if name.startswith(peers) and not isinstance(own, str)}
    if peers in ran:
        ran = {peers: ran[peers]}
    if not ran or isinstance(own := rates[ours], str):
        return Figure(f"{ours} / {peers}", "not run", at_least)
    best = max(ran, key=lambda name: statistics.median(ran[name]))
    return Figure(f"{ours} / {best}", statistics.median(a / b for a, b in zip(own, ran[best], strict=True)), at_least)
