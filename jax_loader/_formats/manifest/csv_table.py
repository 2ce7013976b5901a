"""CSV and TSV files as typed columns, parsed once and kept in an index."""

from __future__ import annotations

import csv
import functools
import io
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Column, Columns, Indices, Kind
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._base.limits import limits
from jax_loader._formats.finding.data_files import suffix_of
from jax_loader._formats.manifest import csv_numbers as numbers
from jax_loader._formats.manifest.csv_header import Dialect, Header, Row, field_name, find_header, rows_of
from jax_loader._formats.manifest.csv_numbers import Style, styles_of
from jax_loader._formats.manifest.rounding import LARGE, is_rounded, rounding_error
from jax_loader._formats.text_encoding import Encoding, sniff
from jax_loader._storage.arrays import Strings, bounds_of, locate
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, dataset_index
from jax_loader._storage.scanning import scan_each
from jax_loader._storage.unpack import Unpacked

_TOTALS = ("total", "totals", "grand total", "sum")
_EXACT_DIGITS = 15
_SAMPLE_LINES = 200
_CHUNK_CELLS = 1 << 18


class CsvTable:
    def __init__(self, data: Unpacked, dialect: Dialect, *, exact: bool = False) -> None:
        self._files, self._exact = data.files, exact
        self._index = dataset_index(f"sheet {tuple(dialect)}", 3, data.files, functools.partial(_build, data, dialect))
        self.bounds: Indices = np.array(self._index["bounds"])
        values = {name: self._index[f"values {name}"] for name in self._index["names"]}
        self.kinds: dict[str, Kind] = {name: "text" if type(it) is Strings else "number" for name, it in values.items()}

    def field(self, name: str) -> str | None:
        return next((found for found in (name.strip(), field_name(name)) if found in self.kinds), None)

    def key(self, index: int) -> str:
        return _key(self._files, self.bounds, self._index["lines"], index)

    def end_in_file(self, index: int) -> int:
        """The offset of the line on which the next record of the same file begins."""
        file = self._files.open(int(locate(self.bounds, np.array(index))), 1 << 20)
        return sum(map(len, itertools.islice(file, int(self._index["lines"][index + 1]) - 1)))

    def texts(self, name: str) -> Strings:
        return self._index[f"values {name}"]  # type: ignore[no-any-return]

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        return None

    def read(self, indices: Indices, names: tuple[str, ...]) -> Columns:
        return {name: self._column(name, indices) for name in names}

    def _column(self, name: str, indices: Indices) -> Column:
        if self._exact and (rounded := self._index.get(f"rounded {name}")) is not None:
            row, number = rounded
            raise rounding_error(self.key(int(row)), number, name, f"Pass text=[{name!r}]")
        values = self._index[f"values {name}"].take(indices)
        if (gaps := self._index.get(f"gaps {name}")) is None:
            return values
        at = np.searchsorted(gaps, indices).clip(max=len(gaps) - 1)
        if not (lacking := gaps[at] == indices).any():
            return values
        for cell in self._index[f"cells {name}"].take(at[lacking]):
            if numbers.style_of(cell) != Style.NULL:
                raise BadRecord(
                    f"{cell!r:.60} is not a number like the other cells of the column {name!r}. "
                    f"Correct it, or pass text=[{name!r}] to read the column as text"
                )
        return [None if gap else value for gap, value in zip(lacking.tolist(), values, strict=True)]


def _key(files: FileSet, bounds: Indices, lines: Indices, index: int) -> str:
    return f"{files.path(int(locate(bounds, np.array(index))))}, line {lines[index]}"


def _build(data: Unpacked, dialect: Dialect, files: FileSet) -> Found:
    sheets = scan_each(functools.partial(read_cells, data, dialect), files)
    filled = {number: sheet for number, sheet in enumerate(sheets) if len(sheet.lines)}
    if not filled:
        what = "has a header but no rows" if any(sheet.columns for sheet in sheets) else "is empty"
        raise LoaderError(f"{files.location} {what}. Export it again")
    first = filled[min(filled)]
    for number, sheet in filled.items():
        if odd := first.columns.keys() ^ sheet.columns.keys():
            raise LoaderError(
                f"Only one of {files.path(min(filled))} and {files.path(number)} has the column {min(odd)!r}. "
                "Pass files that have the same columns"
            )
    bounds, lines = bounds_of(len(sheet.lines) for sheet in sheets), np.concatenate([sheet.lines for sheet in sheets])
    key = functools.partial(_key, files, bounds, lines)
    columns = {name: _joined([sheet.columns[name] for sheet in filled.values()]) for name in first.columns}
    as_text = set(map(field_name, dialect.names + dialect.text))
    counts = {name: numbers.tally(it.styles) for name, it in columns.items() if field_name(name) not in as_text}
    numeric = {name: tally for name, tally in counts.items() if numbers.is_numeric(tally)}
    found: dict[str, Any] = {"names": Strings.of(columns), "bounds": bounds, "lines": lines}
    for name, column in columns.items():
        if name in numeric:
            mark = dialect.decimal or numbers.decimal_mark(numeric[name], numeric.values(), first.delimiter)
            if mark is None:
                raise _ambiguous(name, column, key)
            convert = functools.partial(numbers.to_numbers, mark=mark, whole=numbers.is_whole(numeric[name], mark))
            found |= _typed(name, column, numbers.readable(mark), convert)
            found |= _first_rounded(name, column, found[f"values {name}"], mark)
        elif name in counts and counts[name].keys() - {Style.NULL} == {Style.TRUTH}:
            found |= _typed(name, column, [Style.TRUTH], numbers.to_truths)
        else:
            found[f"values {name}"] = column.cells
    _refuse_totals([found[f"values {name}"] for name in columns], key)
    return found


def _joined(chunks: list[Chunk]) -> Chunk:
    return Chunk(Strings.joined([it.cells for it in chunks]), np.concatenate([it.styles for it in chunks]))


def _typed(name: str, column: Chunk, styles: list[int], convert: Callable[[list[str]], Any]) -> dict[str, Any]:
    """The values, and the rows and cells that have none."""
    fits = np.isin(column.styles, styles)
    parts = np.array_split(np.flatnonzero(fits), len(fits) // _CHUNK_CELLS + 1)
    converted = np.concatenate([convert(column.cells.take(rows)) for rows in parts])
    values, gaps = np.zeros(len(fits), converted.dtype), np.flatnonzero(~fits)
    values[fits] = converted
    lacking = {f"gaps {name}": gaps, f"cells {name}": Strings.of(column.cells.take_bytes(gaps))} if len(gaps) else {}
    return {f"values {name}": values, **lacking}


def _first_rounded(name: str, column: Chunk, values: np.ndarray, mark: str) -> dict[str, Strings]:
    """The row and the text of the first number that float64 has changed."""
    if values.dtype.kind == "f":
        long = np.diff(column.cells.bounds) > _EXACT_DIGITS
        suspects = np.flatnonzero((long & (abs(values) >= LARGE)) | np.isinf(values))
        for rows in np.array_split(suspects, len(suspects) // _CHUNK_CELLS + 1):
            for row, number in zip(rows.tolist(), numbers.as_python(column.cells.take(rows), mark), strict=True):
                if is_rounded(number):
                    return {f"rounded {name}": Strings.of([str(row), number])}
    return {}


def _ambiguous(name: str, column: Chunk, key: Callable[[int], str]) -> LoaderError:
    row = int(np.isin(column.styles, [Style.COMMA, Style.COMMA_OR_THOUSANDS, Style.POINT_OR_THOUSANDS]).argmax())
    cell = column.cells[row]
    return LoaderError(
        f"{key(row)}: {cell!r} in the column {name!r} can be read in more than one way. "
        f"Name the decimal mark with decimal=',' or decimal='.', or pass text=[{name!r}]"
    )


def _refuse_totals(columns: list[Any], key: Callable[[int], str]) -> None:
    named = any(isinstance(texts, Strings) and texts[-1].lower().rstrip(":") in _TOTALS for texts in columns)
    numeric = [values for values in columns if isinstance(values, np.ndarray) and len(values) > 2 and values[-1]]
    with np.errstate(all="ignore"):
        summed = named and any(math.isclose(it[:-1].sum(dtype=np.float64), it[-1], rel_tol=1e-3) for it in numeric)
    if summed:
        raise LoaderError(f"{key(len(columns[0]) - 1)}: this row holds the totals of the rows above it. Remove it")


class Chunk(NamedTuple):
    cells: Strings
    styles: NDArray[np.uint8]


class Cells(NamedTuple):
    delimiter: str
    lines: Indices
    columns: dict[str, Chunk]


def read_cells(data: Unpacked, dialect: Dialect, files: FileSet, number: int) -> Cells:
    path = files.path(number)
    encoding, _ = sniff(data, number, dialect.encoding)
    csv.field_size_limit(max(csv.field_size_limit(), min(limits.record_bytes, 2**31 - 1)))

    def lines(errors: str = "strict") -> TextIO:
        raw = data.open(number, 1 << 20)
        raw.seek(encoding.mark_bytes)
        text = io.TextIOWrapper(raw, encoding.name, errors, newline="")
        text._CHUNK_SIZE = 1 << 20  # type: ignore[attr-defined]  # Or it would bypass the buffer, 8 KB a request.
        return text

    try:
        sample = list(itertools.islice(lines(), _SAMPLE_LINES + (dialect.header if type(dialect.header) is int else 0)))
        header = find_header(sample, dialect, "\t" if suffix_of(path) in (".tsv", ".tab") else ",", path)
        if header is None and any(map(str.strip, itertools.islice(lines(), len(sample), None))):
            raise LoaderError(f"{path} begins with {len(sample)} blank lines. Pass header=<the header's line number>")
        return Cells(",", np.zeros(0, np.int64), {}) if header is None else _parse(lines, header, dialect, path)
    except csv.Error as error:
        line, cause = error.args
        raise LoaderError(
            f'{path}, line {line}: a quoted cell does not end properly ({cause}). Close it, and write "" for a " in '
            "it. If quotes are ordinary characters in this file, pass quoting=False"
        ) from None
    except UnicodeDecodeError as error:
        raise _undecodable(lines("replace"), encoding, error, path) from None


def _parse(lines: Callable[[], TextIO], header: Header, dialect: Dialect, path: str) -> Cells:
    """Programs often write tab-separated text in which a quote is an ordinary character."""

    unpaired = False  # Some quote is not closed before the next separator or line end.

    def watched() -> Iterator[str]:
        nonlocal unpaired
        for line in lines():
            if '"' in line and not unpaired:
                parts = line.split(header.delimiter)
                unpaired = any(cell.count('"') % 2 and cell.lstrip(" ")[0] == '"' for cell in parts)
            yield line

    def parse(quoted: bool) -> Cells:
        return _by_column(rows_of(watched(), header.delimiter, quoted=quoted, strict=True), header, dialect, path)

    def each_line_is_a_row() -> bool:
        rows = filter(str.strip, itertools.islice(lines(), header.line, None))
        if len(header.names) == 1:
            return any(line.strip() == '"' for line in rows)
        return all(line.count(header.delimiter) == len(header.names) - 1 for line in rows)

    if dialect.quoting is not None:
        return parse(dialect.quoting)
    tabs = header.delimiter == "\t"
    try:
        cells = parse(True)
    except (csv.Error, LoaderError) as error:
        if tabs and (isinstance(error, csv.Error) or each_line_is_a_row()):
            return parse(False)
        raise
    if not unpaired or not each_line_is_a_row():
        return cells
    if tabs and len(header.names) > 1:
        return parse(False)
    raise LoaderError(
        f"{path}: quotes join some lines or cells, though each line would be a whole row without them. Pass "
        "quoting=False if they are ordinary characters, or quoting=True if they do enclose cells"
    )


def _undecodable(lines: TextIO, encoding: Encoding, error: UnicodeDecodeError, path: str) -> LoaderError:
    line = next((at for at, text in enumerate(lines, 1) if "\ufffd" in text), 1)
    return LoaderError(f"{path}, line {line}: {encoding.complaint(error)}")


def _by_column(rows: Iterator[Row], header: Header, dialect: Dialect, path: str) -> Cells:
    width, delimiter = len(header.names), header.delimiter
    verbatim = [field_name(name) in map(field_name, dialect.text) for name in header.names]
    lines, columns = [np.zeros(0, np.int64)], [[Chunk(Strings.of([]), styles_of([]))] for _ in range(width)]
    rows = (row for row in rows if row[0] > header.line)
    while chunk := list(itertools.islice(rows, _CHUNK_CELLS // width + 1)):
        for line, cells in chunk:
            if len(cells) != width:
                if any(map(str.strip, cells[width:])):
                    raise LoaderError(
                        f"{path}, line {line}: the row has {len(cells)} cells, but the header has {width}. "
                        f"Put quotes around any cell that contains {delimiter!r}, or pass delimiter= or header="
                    )
                cells[:] = (cells + [""] * width)[:width]
        lines.append(np.array([line for line, _ in chunk], np.int64))
        for at, chunks in enumerate(columns):
            texts = [cells[at] if verbatim[at] else cells[at].strip() for _, cells in chunk]
            chunks.append(Chunk(Strings.of(texts), styles_of(texts)))
    named = {}
    for at, (name, chunks) in enumerate(zip(header.names, columns, strict=True)):
        if name or any(len(chunk.cells.data) for chunk in chunks):
            named[name or _spare_name(at, header.names)] = _joined(chunks)
    return Cells(delimiter, np.concatenate(lines), named)


def _spare_name(at: int, names: list[str]) -> str:
    name = f"column_{at + 1}"
    while name in names:
        name += "_"
    return name
