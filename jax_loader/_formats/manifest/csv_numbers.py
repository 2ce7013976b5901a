"""Decides what a column of spreadsheet cells holds, and converts it."""

import enum
import re
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

_GROUP = "[ \u00a0\u202f'\u2019]"
_EXPONENT = "(?:[eE][+-]?[0-9]+)?"
_SIGN = "[+\\-\u2212]?"
_LEAD = "[1-9][0-9]{0,2}"


class Style(enum.IntEnum):
    """How one cell is written. The first pattern that matches decides."""

    NULL = 0
    CODE = 1  # Digits that a number would not preserve: leading zeros, or more than 64 bits.
    WHOLE = 2
    POINT_OR_THOUSANDS = 3
    COMMA_OR_THOUSANDS = 4
    POINT = 5
    COMMA = 6
    FLOAT = 7  # Neither mark: 1e5, nan, inf.
    TRUTH = 8
    TEXT = 9


_PATTERNS = (
    "|-|(?i:n/?a|#n/a|null|none)",
    f"{_SIGN}0[0-9]+|{_SIGN}[0-9]{{20,}}",
    f"{_SIGN}(?:[0-9]+|{_LEAD}(?:{_GROUP}[0-9]{{3}}){{1,5}})",
    rf"{_SIGN}{_LEAD}\.[0-9]{{3}}",
    f"{_SIGN}{_LEAD},[0-9]{{3}}",
    rf"{_SIGN}(?:(?:[0-9]+\.[0-9]*|\.[0-9]+){_EXPONENT}|{_LEAD}(?:(?:,|{_GROUP})[0-9]{{3}})+(?:\.[0-9]*)?)",
    rf"{_SIGN}(?:[0-9]+,[0-9]+{_EXPONENT}|{_LEAD}(?:(?:\.|{_GROUP})[0-9]{{3}})+(?:,[0-9]+)?)",
    f"{_SIGN}(?:[0-9]+[eE][+-]?[0-9]+|(?ai:nan|inf|infinity))",
    "(?ai:true|false)",
)
_match = re.compile("|".join(f"({pattern})" for pattern in _PATTERNS)).fullmatch
_SPACES = {**dict.fromkeys(map(ord, " \u00a0\u202f'\u2019")), 0x2212: "-"}
_TO_PYTHON = {".": {**_SPACES, ord(","): None}, ",": {**_SPACES, ord("."): None, ord(","): "."}}
NUMERIC = tuple(Style(value) for value in range(Style.WHOLE, Style.FLOAT + 1))


def style_of(cell: str) -> int:
    found = _match(cell)
    if found is None or found.lastindex is None:
        return Style.TEXT
    if len(cell) > 18 and found.lastindex - 1 == Style.WHOLE and not -(2**63) <= int(cell.translate(_SPACES)) < 2**63:
        return Style.CODE
    return found.lastindex - 1


def styles_of(cells: list[str]) -> NDArray[np.uint8]:
    return np.fromiter(map(style_of, cells), np.uint8, len(cells))


def tally(styles: NDArray[np.uint8]) -> Counter[int]:
    return Counter({style: count for style, count in enumerate(np.bincount(styles).tolist()) if count})


def is_numeric(counts: Counter[int]) -> bool:
    """A few stray words do not turn a column of numbers into text: they are reported instead."""
    numbers = sum(counts[style] for style in NUMERIC)
    return not counts[Style.CODE] and numbers > counts[Style.TEXT] + counts[Style.TRUTH]


def decimal_mark(counts: Counter[int], others: Iterable[Counter[int]], delimiter: str) -> str | None:
    """The mark that a numeric column uses, or `None` if only its author can tell."""
    together = sum(others, Counter[int]())
    for evidence in (counts, together):
        if evidence[Style.COMMA] > evidence[Style.POINT]:
            # Among commas, "1,5" is as likely to be a list of two.
            has_commas = counts[Style.COMMA] or counts[Style.COMMA_OR_THOUSANDS]
            return "," if delimiter != "," else None if has_commas else "."
        if evidence[Style.POINT]:
            return "."
    ambiguous = counts[Style.COMMA_OR_THOUSANDS] or (counts[Style.POINT_OR_THOUSANDS] and delimiter == ";")
    return None if ambiguous else "."


def is_whole(counts: Counter[int], mark: str) -> bool:
    thousands = Style.COMMA_OR_THOUSANDS if mark == "." else Style.POINT_OR_THOUSANDS
    return not any(counts[style] for style in readable(mark) if style not in (Style.WHOLE, thousands))


def readable(mark: str) -> list[int]:
    """The styles that are numbers where `mark` is the decimal mark."""
    return [style for style in NUMERIC if style != (Style.COMMA if mark == "." else Style.POINT)]


def as_python(cells: list[str], mark: str) -> list[str]:
    """Numbers as Python writes them."""
    return "\n".join(cells).translate(_TO_PYTHON[mark]).split("\n") if cells else []


def to_numbers(cells: list[str], mark: str, whole: bool) -> NDArray[np.number]:
    return np.fromiter(
        map(int if whole else float, as_python(cells, mark)), np.int64 if whole else np.float64, len(cells)
    )


def to_truths(cells: list[str]) -> NDArray[np.bool_]:
    return np.array([cell.lower() == "true" for cell in cells], np.bool_)
