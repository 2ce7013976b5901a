"""Finds the separator and the header of a table as a spreadsheet saved it."""

from __future__ import annotations

import csv
import itertools
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jax_loader._base.errors import LoaderError
from jax_loader._formats.manifest_numbers import NUMERIC, style_of

Row = tuple[int, list[str]]  # The line on which it starts, and its cells.
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_REMARK = re.compile(r"# .*|sep=.?|.*:", re.IGNORECASE)


class Header(NamedTuple):
    line: int  # Data starts below it.
    names: list[str]  # Empty for a column without a name.


def field_name(cell: str) -> str:
    """`" Image  Path"` and `"image_path"` are one name."""
    return "_".join(unicodedata.normalize("NFC", cell).lower().split())


def rows_of(lines: Iterable[str], delimiter: str, *, quoted: bool = True, strict: bool = False) -> Iterator[Row]:
    """The rows that are not blank. A `csv.Error` carries the line on which its row starts."""
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        skipinitialspace=True,
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line, str(error)) from None


def delimiter_of(sample: Sequence[str], usual: str) -> str:
    """The separator that gives the most rows one width."""
    if sample and (told := _SEPARATOR_LINE.fullmatch(sample[0])):
        return told[1]

    def evenness(delimiter: str) -> int:
        widths = [len(cells) for _, cells in _uncommented(rows_of(sample, delimiter))]
        width, count = max(Counter(widths).items(), key=lambda item: item[::-1], default=(1, 0))
        # In a lone column of tags such as "a;b", neither the header nor every cell splits.
        lone = width == 1 or (widths[0] == 1 and 1 in itertools.dropwhile(lambda cells: cells == 1, widths[:-1]))
        return 0 if lone else count

    return max(dict.fromkeys([usual, "\t", ";", ",", "|"]), key=evenness)


def _uncommented(rows: Iterable[Row]) -> list[Row]:
    """The rows below any comments and details such as `Exported:,today`."""
    listed = list(rows)
    at = next((at for at, (_, cells) in enumerate(listed) if not _REMARK.fullmatch(cells[0].strip())), 0)
    # numpy.savetxt writes its header as a comment.
    if at and _numbers(listed[at]) and len(listed[at - 1][1]) == len(listed[at][1]) == _filled(listed[at - 1]):
        line, (first, *others) = listed[at - 1]
        return [(line, [first.removeprefix("# "), *others]), *listed[at:]]
    return listed[at:]


def _numbers(row: Row) -> list[str]:
    return [cell for cell in map(str.strip, row[1]) if style_of(cell) in NUMERIC]


def _filled(row: Row) -> int:
    return sum(map(bool, map(str.strip, row[1])))


def find_header(rows: list[Row], told: int | Sequence[str] | None, expected: Iterable[str], where: str) -> Header:
    """`rows` are the first of the file, `told` is the user's `header=`, and the user has named `expected` columns."""
    if told is not None and not isinstance(told, int):
        return Header(0, _names(list(told), "header="))
    if rows and rows[0][1][0].startswith("```"):
        raise LoaderError(
            f"{where}, line {rows[0][0]}: the table is inside a Markdown code fence. Remove the ``` lines"
        )
    if told is None:
        rows = _uncommented(rows)
    if not rows:
        raise LoaderError(f"{where} is empty: it has no header and no rows. Export it again")
    wanted = set(map(field_name, expected))
    if told is None:
        row = next((row for row in rows if wanted and wanted <= set(map(field_name, row[1]))), None)
        row = row or _guess(rows, where)
    elif (row := next((row for row in rows if row[0] == told), None)) is None:
        raise LoaderError(f"{where}, line {told}: header={told} names a blank line. Lines count from 1")
    return Header(row[0], _names(row[1], f"{where}, line {row[0]}"))


def _guess(rows: list[Row], where: str) -> Row:
    typical = statistics.median_high(map(_filled, rows))
    first = rows[0][1]
    from_pandas = not first[0].strip() and _filled(rows[0]) == len(first) - 1  # It leaves the first cell empty.
    at = 0 if from_pandas else next(at for at, row in enumerate(rows) if _filled(row) >= typical)
    line, cells = rows[at]
    fix = "Pass header=<its line number>, or header=[<names>] if the file has none"
    if at and _filled(rows[at - 1]) > 1 and rows[at - 1][0] == line - 1:
        raise LoaderError(f"{where}: cannot tell whether the header is line {line - 1} or line {line}. {fix}")
    numbers = _numbers(rows[at])
    if numbers and not _counts_up(numbers):
        raise LoaderError(f"{where}, line {line}: this should be the header, but it has the number {numbers[0]}. {fix}")
    return line, cells


def _counts_up(numbers: list[str]) -> bool:
    """Years and pixel numbers do name columns."""
    if len(numbers) < 2 or not all(number.isdigit() for number in numbers):
        return False
    return all(int(second) == int(first) + 1 for first, second in itertools.pairwise(numbers))


def _names(cells: list[str], where: str) -> list[str]:
    folded = [field_name(cell) for cell in cells]
    counts = Counter(folded)
    names = [name if counts[name] == 1 else cell.strip() for name, cell in zip(folded, cells, strict=True)]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise LoaderError(f"{where}: two columns are named {name!r}. Rename one")
    return names
