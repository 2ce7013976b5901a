"""What a suite gives back: rates, and figures held against their targets."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Rates: TypeAlias = Mapping[str, list[float] | str]  # By round, or why the contender did not run.


@dataclass(frozen=True)
class Figure:
    what: str
    value: float | str  # Text says why it was not measured.
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "×"  # noqa: RUF001

    spread: tuple[float, float] | None = None  # The quartiles, where it was measured several times.
    pair: tuple[str, str] | None = None  # The two contenders, if it is a ratio of their rates.
    ceiling: bool = False  # The second of them is no loader, but shows what the machine can do at most.

    @classmethod
    def of(cls, what: str, values: Sequence[float], **target: Any) -> Figure:
        low, median, high = statistics.quantiles(values, method="inclusive") if len(values) > 1 else [values[0]] * 3
        return cls(what, median, spread=(low, high), **target)

    @property
    def verdict(self) -> str:
        """A target that lies within the spread is neither met nor missed."""
        if isinstance(self.value, str) or (self.at_least is None and self.at_most is None):
            return ""
        passed = [
            (self.at_least is None or value >= self.at_least) and (self.at_most is None or value <= self.at_most)
            for value in self.spread or [self.value]
        ]
        return "met" if all(passed) else "tie" if any(passed) else "missed"


@dataclass(frozen=True)
class Result:
    figures: Sequence[Figure]
    rates: Rates = field(default_factory=dict)
    unit: str = ""
    table: str = ""  # In Markdown, from a suite that lays out its own table for the manual.
    unlisted: Sequence[str] = ()  # Contenders that the manual leaves out, such as our own earlier commits.


def ratio(rates: Rates, ours: str, peers: str, at_least: float | None, *, ceiling: bool = False) -> Figure:
    """The median over rounds, against the fastest contender whose name starts with `peers`."""
    ran = {name: own for name, own in rates.items() if name.startswith(peers) and not isinstance(own, str)}
    if peers in ran:
        ran = {peers: ran[peers]}
    if not ran or isinstance(own := rates[ours], str):
        return Figure(f"{ours} / {peers}", "not run", at_least, pair=(ours, peers))
    best = max(ran, key=lambda name: statistics.median(ran[name]))
    ratios = [a / b for a, b in zip(own, ran[best], strict=True)]
    return Figure.of(f"{ours} / {best}", ratios, at_least=at_least, pair=(ours, best), ceiling=ceiling)
