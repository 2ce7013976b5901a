"""CSV and TSV files as typed columns, parsed once and kept in an index."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np

from jax_loader._base.columns import Column, Columns, Indices, Kind
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._base.warning import warn
from jax_loader._formats import manifest_numbers as numbers
from jax_loader._formats.manifest_cells import Chunk, read_cells
from jax_loader._formats.manifest_header import Dialect, field_name
from jax_loader._formats.manifest_numbers import Style
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, dataset_index
from jax_loader._storage.rows import locate
from jax_loader._storage.scanning import scan_each
from jax_loader._storage.strings import Strings, bounds_of
from jax_loader._storage.unpack import Unpacked

_MOST_WARNINGS = 3  # Shards of one table share their doubts.
_TOTALS = ("total", "totals", "grand total", "sum")


class Sheet:
    def __init__(self, data: Unpacked, dialect: Dialect) -> None:
        self._files = data.files
        self._index = dataset_index(f"sheet {tuple(dialect)}", 2, data.files, functools.partial(_build, data, dialect))
        for doubt in itertools.islice(self._index["doubts"], _MOST_WARNINGS):
            warn(doubt)
        self.bounds: Indices = np.array(self._index["bounds"])
        self.kinds: dict[str, Kind] = {
            name: "text" if isinstance(self._index[f"values {name}"], Strings) else "number"
            for name in self._index["names"]
        }

    def field(self, name: str) -> str | None:
        return next((found for found in (name.strip(), field_name(name)) if found in self.kinds), None)

    def key(self, index: int) -> str:
        return _key(self._files, self.bounds, self._index["lines"], index)

    def texts(self, name: str) -> Strings:
        return self._index[f"values {name}"]  # type: ignore[no-any-return]

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        return None

    def read(self, indices: Indices, names: tuple[str, ...]) -> Columns:
        return {name: self._column(name, indices) for name in names}

    def _column(self, name: str, indices: Indices) -> Column:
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
    columns = {name: [chunk for sheet in filled.values() for chunk in sheet.columns[name]] for name in first.columns}
    as_text = set(map(field_name, dialect.names + dialect.text))
    counts = {
        name: sum((numbers.tally(chunk.styles) for chunk in chunks), Counter[int]())
        for name, chunks in columns.items()
        if field_name(name) not in as_text
    }
    numeric = {name: tally for name, tally in counts.items() if numbers.is_numeric(tally)}
    found: dict[str, Any] = {"names": Strings.of(columns), "bounds": bounds, "lines": lines}
    found["doubts"] = Strings.of(doubt for sheet in sheets for doubt in sheet.doubts)
    for name, chunks in columns.items():
        if name in numeric:
            mark = dialect.decimal or numbers.decimal_mark(numeric[name], numeric.values(), first.delimiter)
            if mark is None:
                raise _ambiguous(name, chunks, key)
            convert = functools.partial(numbers.to_numbers, mark=mark, whole=numbers.is_whole(numeric[name], mark))
            found |= _typed(name, chunks, numbers.readable(mark), convert)
        elif name in counts and counts[name].keys() - {Style.NULL} == {Style.TRUTH}:
            found |= _typed(name, chunks, [Style.TRUTH], numbers.to_truths)
        else:
            found[f"values {name}"] = Strings.joined([chunk.cells for chunk in chunks])
    _refuse_units({name: chunks[0] for name, chunks in columns.items()}, numeric.keys(), key)
    _refuse_totals([found[f"values {name}"] for name in columns], key)
    return found


def _typed(name: str, chunks: list[Chunk], styles: list[int], convert: Callable[[list[str]], Any]) -> dict[str, Any]:
    """The values, and the rows and cells that have none."""
    parts, fits, cells = [], [], []
    for chunk in chunks:
        fits.append(np.isin(chunk.styles, styles))
        converted = convert(chunk.cells.take(np.flatnonzero(fits[-1])))
        parts.append(np.zeros(len(chunk.styles), converted.dtype))
        parts[-1][fits[-1]] = converted
        cells.append(Strings.of(chunk.cells.take_bytes(np.flatnonzero(~fits[-1]))))
    gaps = np.flatnonzero(~np.concatenate(fits))
    lacking = {f"gaps {name}": gaps, f"cells {name}": Strings.joined(cells)} if len(gaps) else {}
    return {f"values {name}": np.concatenate(parts), **lacking}


def _ambiguous(name: str, chunks: list[Chunk], key: Callable[[int], str]) -> LoaderError:
    doubtful = [Style.COMMA, Style.COMMA_OR_THOUSANDS, Style.POINT_OR_THOUSANDS]
    row = int(np.isin(np.concatenate([chunk.styles for chunk in chunks]), doubtful).argmax())
    cell = Strings.joined([chunk.cells for chunk in chunks])[row]
    return LoaderError(
        f"{key(row)}: {cell!r} in the column {name!r} can be read in more than one way. "
        f"Name the decimal mark with decimal=',' or decimal='.', or pass text=[{name!r}]"
    )


def _refuse_units(first: dict[str, Chunk], numeric: Container[str], key: Callable[[int], str]) -> None:
    filled = {name: chunk for name, chunk in first.items() if chunk.cells[0]}
    if len(first) > 1 and all(
        name in numeric and (chunk.styles[0] == Style.TEXT or chunk.cells[0] == "-") for name, chunk in filled.items()
    ):
        raise LoaderError(f"{key(0)}: this row holds units or remarks where the rows below it hold numbers. Remove it")


def _refuse_totals(columns: list[Any], key: Callable[[int], str]) -> None:
    def sums() -> Iterator[bool]:
        for values in columns:
            if isinstance(values, np.ndarray) and len(values) > 2 and values[-1]:
                with np.errstate(all="ignore"):
                    yield math.isclose(values[:-1].sum(dtype=np.float64), values[-1], rel_tol=1e-3)

    if any(isinstance(texts, Strings) and texts[-1].lower().rstrip(":") in _TOTALS for texts in columns) and any(
        sums()
    ):
        raise LoaderError(f"{key(len(columns[0]) - 1)}: this row holds the totals of the rows above it. Remove it")
