"""Which rows each part of a split holds. The members for a seed are frozen."""

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._nodes.keys import keys_of
from jax_loader._nodes.passes import Version
from jax_loader._nodes.split.record_keys import lasting_keys, numbered_keys, origin_keys, row_keys
from jax_loader._plan.facts import NoUnits, UnitKeys
from jax_loader._plan.graph import walk
from jax_loader._plan.node import Node
from jax_loader._state.keys import fold, host_key, split_words

_ROLES = {"train": -1, "training": -1, "test": 1, "testing": 1}


@dataclass(frozen=True)
class Request:
    """The arguments of `Source.split`, checked."""

    shares: Mapping[str, float]
    seed: int
    stable: bool | Literal["origin"] | None
    by: str | None
    stratify: str | None
    allow_overlap: bool
    version: Version

    def __post_init__(self) -> None:
        shares = self.shares
        if not isinstance(shares, Mapping) or not all(isinstance(share, Real) for share in shares.values()):
            raise TypeError(f'split takes a dict of shares, such as {{"train": 0.9, "val": 0.1}}, not {shares!r}')
        if not all(share > 0 for share in shares.values()) or not math.isclose(sum(shares.values()), 1, abs_tol=1e-6):
            raise ValueError(f"split's shares must be positive and add up to 1, not {dict(shares)}")
        if self.stable not in (None, True, False, "origin"):
            raise ValueError(f'stable must be True, False or "origin", not {self.stable!r}')
        if self.stratify is not None and (self.stable or self.by is not None):
            raise ValueError(
                "stratify gives each value exact shares, which moves records as the data grows, so it cannot go with "
                "stable or by. Leave one of them out"
            )

    @property
    def lasting(self) -> bool:
        """Whether sides come from the records themselves, and not from where they lie."""
        return self.stable in (None, True)

    def names(self) -> list[str]:
        """The parts in the order in which they divide [0, 1). Under `lasting`, renaming one moves no record."""
        if not self.lasting:
            return sorted(self.shares)
        return sorted(self.shares, key=lambda name: (-self.shares[name], _ROLES.get(name, 0)))


class Sides(NamedTuple):
    members: dict[str, range | Indices]  # A range is one of a permutation of the rows.
    keeps_sequences: bool  # Whole episodes or groups were divided, not single rows.
    groups: int = 0  # How many of those there are, if a side is empty. Only that error needs the count.


class _Units(NamedTuple):
    first_rows: Indices
    of_row: Indices


def sides_of(node: Node, request: Request) -> Sides:
    """`node` has the same record at each offset in every epoch."""
    names, length = request.names(), node.length() or 0
    cuts = list(itertools.accumulate(Fraction(float(request.shares[name])) for name in names))[:-1]
    units = None if request.allow_overlap else _shared_units(node)
    if request.stable is False and request.by is None and request.stratify is None and units is None:
        edges = [0, *(min(round(cut * length), length) for cut in cuts), length]
        return Sides(dict(zip(names, itertools.starmap(range, itertools.pairwise(edges)), strict=True)), False)
    side = np.searchsorted(list(map(float, cuts)), fractions := _fractions(node, request, units), "right")
    side = side if units is None else side[units.of_row]
    members: dict[str, range | Indices] = {name: np.flatnonzero(side == at) for at, name in enumerate(names)}
    grouped = units is not None or request.by is not None
    lacks_some = grouped and not all(map(len, members.values()))
    return Sides(members, grouped, len(np.unique(fractions)) if lacks_some else 0)


def _shared_units(node: Node) -> _Units | None:
    """`None` where each row is a unit of its own."""
    facts = node.facts()
    if not facts.overlap:
        return None
    try:
        if facts.units is None:
            raise NoUnits
        keys = facts.units(np.arange(node.length() or 0), numbered_keys())
    except NoUnits:
        raise _leak(node, "its rows share records") from None
    _, first_rows, of_row = np.unique(keys, return_index=True, return_inverse=True)
    if len(first_rows) == 1 < len(keys):
        raise _leak(node, "all its rows come from one sequence or record")
    return None if len(first_rows) == len(keys) else _Units(first_rows, of_row)


def _leak(node: Node, why: str) -> ValueError:
    return ValueError(
        f"split after {node.facts().overlap} would put the same data in two parts, since {why}. Split first, or "
        "divide a series by time with slices such as source[:n] and source[n:]. To split the rows all the same, pass "
        "allow_overlap=True"
    )


def _fractions(node: Node, request: Request, units: _Units | None) -> np.ndarray:
    """A number in [0, 1) for each unit, which decides its side."""
    # Counting earlier splits keeps a split of a part independent of the one that made it.
    earlier = node.facts().splits if request.lasting else sum(step.traits.splits for step in walk(node))
    rows = np.arange(node.length() or 0) if units is None else units.first_rows

    def hashed(keys: np.ndarray, salt: str = "") -> np.ndarray:
        return fold(host_key(request.seed, f"split by key {earlier}{salt}"), split_words(keys))[0] / 2**32

    def values(field: str) -> UnitKeys:
        keys = keys_of(node, field, "split", request.version).each()
        if units is not None and (keys != keys[rows][units.of_row]).any():
            raise _leak(node, f"rows that share data differ in {field!r}")
        return keys[rows]

    if request.by is not None:
        return hashed(values(request.by))
    if request.stable == "origin":
        return hashed(origin_keys(node)[rows])
    if request.lasting and request.stratify is None:
        return hashed(_own_keys(node, request, rows))
    strata = np.zeros(len(rows), np.uint64) if request.stratify is None else values(request.stratify)
    order = np.lexsort((hashed(_own_keys(node, request, rows) if request.lasting else rows, " order"), strata))
    distinct, starts, counts = np.unique(strata[order], return_index=True, return_counts=True)
    # Evenly spaced within each value, from a random start: rare values then add up to the right shares too.
    fractions = np.empty(len(rows))
    fractions[order] = (np.arange(len(rows)) + (hashed(distinct) - starts).repeat(counts)) / counts.repeat(counts)
    return fractions


def _own_keys(node: Node, request: Request, rows: Indices) -> UnitKeys:
    facts = node.facts()
    if facts.units is None or (facts.overlap and request.allow_overlap):
        return row_keys(node, request.version)[rows]
    return facts.units(rows, functools.partial(lasting_keys, version=request.version))
