"""Finds the separator and the header of a table as a spreadsheet saved it.

The plain reading takes the first row for the header. Rows above a header are skipped in silence only where the file
shows them to be a title or comments. Any other doubt is an error.
"""

import csv
import itertools
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jax_loader._base.errors import LoaderError
from jax_loader._formats.manifest.csv_numbers import NUMERIC, Style, style_of

Row = tuple[int, list[str]]  # The line on which it starts, and its cells.
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_FILE_ENDING = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,3}$")
_REMARK = re.compile(r"# .*|.*:")


class Dialect(NamedTuple):
    """What the user said about the files. `None` leaves a choice to detection."""

    header: int | tuple[str, ...] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    names: tuple[str, ...] = ()  # The columns of paths and labels.
    text: tuple[str, ...] = ()
    quoting: bool | None = None


class Header(NamedTuple):
    line: int  # Data starts below it.
    names: list[str]  # Empty for a column without a name.
    delimiter: str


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


def _delimiter_of(sample: Sequence[str], usual: str) -> str:
    """The separator that gives the most rows one width."""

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
    at = next((at for at, (_, cells) in enumerate(listed) if not _is_remark(cells)), 0)
    # numpy.savetxt writes its header as a comment.
    if at and _numbers(listed[at]) and len(listed[at - 1][1]) == len(listed[at][1]) == _filled(listed[at - 1]):
        line, (first, *others) = listed[at - 1]
        return [(line, [first.removeprefix("# "), *others]), *listed[at:]]
    return listed[at:]


def _is_remark(cells: list[str]) -> bool:
    labels = len(cells) > 1 and all(cell.strip().endswith(":") for cell in cells)  # Such as `Question:,Answer:`.
    return not labels and _REMARK.fullmatch(cells[0].strip()) is not None


def _numbers(row: Row) -> list[str]:
    return [cell for cell in map(str.strip, row[1]) if style_of(cell) in NUMERIC]


def _filled(row: Row) -> int:
    return sum(map(bool, map(str.strip, row[1])))


def find_header(sample: list[str], dialect: Dialect, usual: str, where: str) -> Header | None:
    """The header among a file's first lines, or `None` if they are blank. `usual` is its extension's separator."""
    told = dialect.delimiter
    if sample and (line := _SEPARATOR_LINE.fullmatch(sample[0])):
        told, sample = told or line[1], ["\n", *sample[1:]]
    delimiter, quoted = told or _delimiter_of(sample, usual), dialect.quoting is not False
    rows = list(rows_of(sample, delimiter, quoted=quoted))
    if not rows:
        return None
    if rows[0][1][0].startswith("```"):
        raise LoaderError(
            f"{where}, line {rows[0][0]}: the table is inside a Markdown code fence. Remove the ``` lines"
        )
    wanted = set(map(field_name, dialect.names + dialect.text))
    if isinstance(dialect.header, tuple):
        row: Row | None = (rows[0][0] - 1, list(dialect.header))
    elif dialect.header:
        if not (row := next((row for row in rows if row[0] == dialect.header), None)):
            raise LoaderError(
                f"{where}, line {dialect.header}: header={dialect.header} names a blank line. Lines count from 1"
            )
    elif not (row := next((row for row in rows if wanted and wanted <= set(map(field_name, row[1]))), None)):
        plain = rows if told or len(rows[0][1]) > 1 else list(rows_of(sample, usual, quoted=quoted))
        row = _weigh(plain, rows, delimiter, sample, where)
        _refuse_file_names(row, rows, where)
    assert row is not None
    names = _names(row[1], "header=" if isinstance(dialect.header, tuple) else f"{where}, line {row[0]}")
    return Header(row[0], names, delimiter if told or len(names) > 1 else usual)


def _weigh(plain: list[Row], rows: list[Row], delimiter: str, sample: list[str], where: str) -> Row:
    """The header by the `plain` reading or by a guess among `rows`. Where both are plausible, an error."""
    first = plain[0]
    consistent = max(len(cells) for _, cells in plain) == _filled(first)
    try:
        guess = _guess(_uncommented(rows), where)
    except LoaderError:
        if consistent and not _numbers(first):
            return first
        raise
    if guess[0] == first[0]:
        return guess
    above, below = [row for row in rows if row[0] < guess[0]], [row for row in rows if row[0] > guess[0]]
    titled = len(first[1]) == 1 < len(guess[1])
    typed = any(_is_numeric([cells[at] for _, cells in below if at < len(cells)]) for at in range(len(guess[1])))
    typed &= len(_numbers(guess)) < len(guess[1])
    apart = above[-1][0] < guess[0] - 1 and bool(below) and below[0][0] == guess[0] + 1
    commented = all(cells[0].startswith("# ") for _, cells in above)
    # A separator that is always followed by a space is more likely punctuation.
    text = "".join(sample[guess[0] - 1 :])
    prose = titled and not typed and not commented and text.count(delimiter) == text.count(delimiter + " ")
    question = f"{where}: the header may be line {first[0]} or line {guess[0]}"
    settle = f"Say which with header={first[0]} or header={guess[0]}"
    if prose and not consistent:
        raise LoaderError(
            f"{question}. If it is line {first[0]}, put quotes around cells that hold {delimiter!r}, or pass "
            f"delimiter='\\t' to keep lines whole. If not, pass header={guess[0]}"
        )
    if prose:
        return first
    if consistent and not (typed or apart):
        raise LoaderError(f"{question}. {settle}")
    if commented or ((titled or not consistent) and (typed or apart or all(_is_remark(cells) for _, cells in above))):
        return guess
    raise LoaderError(f"{question}. {settle}")


def _refuse_file_names(header: Row, rows: list[Row], where: str) -> None:
    """A list of files often has no header, and no number to show that."""
    below = [cells for line, cells in rows if line > header[0]]
    for at, cell in enumerate(header[1]):
        endings = {_ending(cells[at]) for cells in below if at < len(cells)}
        if _ending(cell) in endings and "" not in endings:
            raise LoaderError(
                f"{where}, line {header[0]}: this should be the header, but {cell.strip()!r} is a file name like those "
                f"below it. Pass header=[<names>] if the file has no header, or else header={header[0]}"
            )


def _ending(cell: str) -> str:
    found = _FILE_ENDING.search(cell.strip())
    return found[0].lower() if found else ""


def _is_numeric(cells: list[str]) -> bool:
    styles = {style_of(cell.strip()) for cell in cells} - {Style.NULL}
    return bool(styles) and Style.TEXT not in styles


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
