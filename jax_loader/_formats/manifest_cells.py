"""Reads the cells of one CSV or TSV file, by column."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Iterator
from typing import NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Indices
from jax_loader._base.errors import LoaderError
from jax_loader._base.limits import limits
from jax_loader._formats.manifest_header import Header, Row, delimiter_of, field_name, find_header, rows_of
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


class Dialect(NamedTuple):
    """What the user said about the files. `None` leaves a choice to detection."""

    header: int | tuple[str, ...] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    names: tuple[str, ...] = ()  # The columns of paths and labels.
    text: tuple[str, ...] = ()


class Chunk(NamedTuple):
    cells: Strings
    styles: NDArray[np.uint8]


class Cells(NamedTuple):
    delimiter: str
    lines: Indices
    columns: dict[str, list[Chunk]]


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
        delimiter = dialect.delimiter or delimiter_of(sample, "\t" if suffix_of(path) in (".tsv", ".tab") else ",")
        header = find_header(list(rows_of(sample, delimiter)), dialect.header, dialect.names + dialect.text, path)
        try:
            return _by_column(rows_of(lines(), delimiter, strict=True), header, delimiter, dialect, path)
        except csv.Error:
            if delimiter != "\t":
                raise
            # Programs often write tab-separated text in which a quote is an ordinary character.
            return _by_column(rows_of(lines(), delimiter, quoted=False), header, delimiter, dialect, path)
    except csv.Error as error:
        line, cause = error.args
        raise LoaderError(
            f'{path}, line {line}: a quoted cell does not end properly ({cause}). Close it, and write "" for a " in it'
        ) from None
    except UnicodeDecodeError as error:
        raise _undecodable(lines("replace"), encoding, error, path) from None


def _undecodable(lines: TextIO, encoding: Encoding, error: UnicodeDecodeError, path: str) -> LoaderError:
    line = next((at for at, text in enumerate(lines, 1) if "\ufffd" in text), 1)
    return LoaderError(f"{path}, line {line}: {encoding.complaint(error)}")


def _by_column(rows: Iterator[Row], header: Header, delimiter: str, dialect: Dialect, path: str) -> Cells:
    width = len(header.names)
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
    return Cells(delimiter, np.concatenate(lines), named)


def _spare_name(at: int, names: list[str]) -> str:
    name = f"column_{at + 1}"
    while name in names:
        name += "_"
    return name
