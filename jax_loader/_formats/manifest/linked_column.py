"""A manifest's column of paths, with one path or a list of them in each record."""

import ast
import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_loader._base.columns import Column, Indices
from jax_loader._base.errors import LoaderError
from jax_loader._formats.linked_files import beside, find_listed, folder_of, portable, require_some, storable
from jax_loader._formats.manifest.csv_header import Dialect
from jax_loader._formats.manifest.csv_table import CsvTable
from jax_loader._formats.manifest.jsonl import JsonLines
from jax_loader._storage.arrays import Strings, bounds_of, locate
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, dataset_index
from jax_loader._storage.json_values import parse_json
from jax_loader._storage.listing import Options, Path

Table = CsvTable | JsonLines

_LIST_IN_A_CELL = re.compile(r"""\[\s*(["'].*["']\s*)?\]""", re.DOTALL)


class LinkedColumn:
    """Record `i` names the `files` from `bounds[i]` up to `bounds[i + 1]`."""

    def __init__(
        self, table: Table, manifests: FileSet, dialect: Dialect, field: str, root: Path | None, options: Options
    ) -> None:
        self.has_lists = table.is_nested(field) if isinstance(table, JsonLines) else _has_lists(table.texts(field))
        if self.has_lists:
            build = functools.partial(_listed_paths, table, field)
            index = dataset_index(f"paths {field!a} {tuple(dialect)!a}", 1, manifests, build)
            paths, self.bounds = index["paths"], bounds_of(index["counts"])
        else:
            self.bounds = bounds_of(np.diff((paths := table.texts(field)).bounds) > 0)
        names = [portable(path) for path in paths if path]
        if root is None and any("/" in name for name in manifests.names):
            numbers = locate(self.bounds[table.bounds], np.arange(len(names))).tolist()
            names = list(map(functools.partial(beside, manifests), numbers, names))
        self.files = find_listed(folder_of(manifests) if root is None else root, names, options)
        require_some(self.files, lambda at: table.key(int(locate(self.bounds, np.array(at)))), "root=")

    def counts(self, indices: Indices) -> Indices:
        return self.bounds[indices + 1] - self.bounds[indices]

    def read(self, indices: Indices) -> Column:
        counts = self.counts(indices)
        if not self.has_lists and counts.all():
            return self.files.read_files(self.bounds[indices])
        ends = bounds_of(counts)
        found = self.files.read_files(np.arange(ends[-1]) + (self.bounds[indices] - ends[:-1]).repeat(counts))
        spans = itertools.pairwise(ends.tolist())
        if self.has_lists:
            return [list(map(bytes, found[start:stop])) for start, stop in spans]
        return [found[start] if start < stop else None for start, stop in spans]


def _has_lists(cells: Strings) -> bool:
    filled = np.flatnonzero(np.diff(cells.bounds))
    bracketed = filled[cells.data[cells.bounds[filled]] == ord("[")]
    return any(_LIST_IN_A_CELL.fullmatch(cells[row]) for row in bracketed)


def _cell_value(cell: str) -> Any:
    """A list is written as JSON, or by pandas as Python. One that is neither gives `False`."""
    if not _LIST_IN_A_CELL.fullmatch(cell):
        return cell
    with contextlib.suppress(ValueError):
        return parse_json(cell)
    try:
        # NumPy prints no commas, and Python would then join the strings.
        return ast.literal_eval(re.sub(r"(?<=[^\s,[]')\s+(?=')", ",", cell))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return False


def _listed_paths(table: Table, field: str, _: FileSet) -> Found:
    values = table.values(field) if isinstance(table, JsonLines) else map(_cell_value, table.texts(field))
    counts = np.zeros(table.bounds[-1], np.int64)

    def paths() -> Iterator[str]:
        for row, value in enumerate(values):
            own = value if isinstance(value, list) else [] if value in (None, "") else [value]
            if not all(isinstance(path, str) and path.strip() for path in own):
                raise LoaderError(
                    f"{table.key(row)}: {field!r} is not a path or a list of paths. "
                    'Write it as ["a.jpg", "b.jpg"], or as [] for none'
                )
            counts[row] = len(own)
            yield from own

    return {"paths": Strings.of(storable(paths())), "counts": counts}
