"""Checks shards whose names say how many there are, as `train-00001-of-00003.parquet` does."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_NUMBERED = re.compile(r"(.*?)(?<!\d)(\d{1,6})([-_]of[-_])(\d{1,6})(?!\d)([^/]*)", re.DOTALL)


class Series(NamedTuple):
    """The shards that one run of a writer made. What follows the count may differ, as a hash does."""

    before: str
    total: int


def series_in(names: Iterable[str]) -> dict[Series, dict[int, re.Match[str]]]:
    found: dict[Series, dict[int, re.Match[str]]] = defaultdict(dict)
    for name in names:
        if "of" in name and (match := _NUMBERED.fullmatch(name)) and int(match[2]) <= int(match[4]):
            found[Series(match[1], int(match[4]))][int(match[2])] = match
    return found


def missing_shards(found: dict[Series, dict[int, re.Match[str]]]) -> Iterator[str]:
    """The names that the series lack. Numbers start at 0, or at 1 where the last one equals the count."""
    spread: dict[Series, list[int]] = defaultdict(list)  # A series may be spread over several folders.
    for (before, count), shards in found.items():
        spread[Series(posixpath.basename(before), count)] += shards
    for (before, count), shards in found.items():
        everywhere = spread[Series(posixpath.basename(before), count)]
        if len(shards) < count and not len(everywhere) == len(set(everywhere)) == count:
            first, (_, digits, of, total, after) = int(count in shards), shards[min(shards)].groups()
            lacking = (number for number in range(first, first + count) if number not in shards)
            yield from (f"{before}{number:0{len(digits)}}{of}{total}{after}" for number in lacking)


def rival_shards(found: dict[Series, dict[int, re.Match[str]]]) -> tuple[str, str] | None:
    """Two names that differ in their count. A second export leaves the shards of the first beside its own."""
    seen: dict[str, str] = {}
    for series, shards in found.items():
        name = shards[min(shards)].string
        if (other := seen.setdefault(series.before, name)) != name:
            return other, name
    return None
