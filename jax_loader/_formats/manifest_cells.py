"""Reads the cells of one CSV or TSV file, by column."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Indices
from jax_loader._base.errors import LoaderError
from jax_loader._base.limits import limits
from jax_loader._formats.manifest_header import Dialect, Header, Row, field_name, find_header, rows_of
from jax_loader._formats.manifest_numbers import styles_of
from jax_loader._formats.text_encoding import Encoding
from jax_loader._formats.text_lines import sniff, suffix_of
from jax_loader._storage.files import FileSet
from jax_loader._storage.scan_progress import report_progress
from jax_loader._storage.stream import RangeFile
from jax_loader._storage.strings import Strings
from jax_loader._storage.unpack import Unpacked

_SAMPLE_LINES = 200
_CHUNK_CELLS = 1 << 18


class Chunk(NamedTuple):
    cells: Strings
    styles: NDArray[np.uint8]


class Cells(NamedTuple):
    delimiter: str
    lines: Indices
    columns: dict[str, list[Chunk]]
    doubts: tuple[str, ...] = ()


def read_cells(data: Unpacked, dialect: Dialect, files: FileSet, number: int) -> Cells:
    path = files.path(number)
    encoding, _ = sniff(data, number, dialect.encoding)
    csv.field_size_limit(max(csv.field_size_limit(), min(limits.record_bytes, 2**31 - 1)))
    size = data.size(number)

    def fetch(start: int, stop: int) -> bytes:
        report_progress(start / size)
        return data.read(number, start, stop)

    def lines(errors: str = "strict") -> TextIO:
        raw = io.BufferedReader(RangeFile(fetch, size), 1 << 20)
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
                unpaired = any(
                    cell.count('"') % 2 and cell.lstrip(" ")[0] == '"' for cell in line.split(header.delimiter)
                )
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
    doubt = (
        f"{path}: quotes join some lines or cells, though each line would be a whole row without them. Pass "
        "quoting=False if they are ordinary characters, or quoting=True if they do enclose cells"
    )
    return cells._replace(doubts=(*cells.doubts, doubt))


def _undecodable(lines: TextIO, encoding: Encoding, error: UnicodeDecodeError, path: str) -> LoaderError:
    line = next((at for at, text in enumerate(lines, 1) if "\ufffd" in text), 1)
    return LoaderError(f"{path}, line {line}: {encoding.complaint(error)}")


def _by_column(rows: Iterator[Row], header: Header, dialect: Dialect, path: str) -> Cells:
    width, delimiter = len(header.names), header.delimiter
    verbatim = [field_name(name) in map(field_name, dialect.text) for name in header.names]
    lines, columns = [np.zeros(0, np.int64)], [list[Chunk]() for _ in range(width)]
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
            named[name or _spare_name(at, header.names)] = chunks
    return Cells(delimiter, np.concatenate(lines), named, (header.doubt,) if header.doubt else ())


def _spare_name(at: int, names: list[str]) -> str:
    name = f"column_{at + 1}"
    while name in names:
        name += "_"
    return name
