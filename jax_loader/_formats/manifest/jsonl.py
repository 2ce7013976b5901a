"""JSON Lines and JSON arrays: one scan finds each field's type, and a record is parsed when it is read."""

from __future__ import annotations

import array
import copy
import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jax_loader._base.columns import MISSING, Column, Columns, Indices
from jax_loader._base.errors import BadRecord, LoaderError, isolate_bad_rows
from jax_loader._formats.arrow.schema import FieldType, merged
from jax_loader._formats.linked_files import storable
from jax_loader._formats.manifest.json_array import ArrayItems
from jax_loader._formats.manifest.labels import label_name
from jax_loader._formats.manifest.rounding import LARGE, is_rounded, rounding_error
from jax_loader._formats.manifest.table_files import JsonLayout
from jax_loader._formats.text_lines import Lines
from jax_loader._formats.text_scan import Survey
from jax_loader._storage.arrays import Strings, locate
from jax_loader._storage.blocks import Pages
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found
from jax_loader._storage.json_values import parse_json
from jax_loader._storage.unpack import Unpacked

Texts = Lines | ArrayItems  # The JSON text of each record.
_LINES = JsonLayout()
_RECORDS_AT_ONCE = 1024
_LONG_NUMBER = re.compile(r"\d[\d.]{15}|[eE]\+?\d{3}")
_ANYTHING = FieldType("object")
_SCALARS = {
    type(None): FieldType(None),
    bool: FieldType("number", "bool"),
    int: FieldType("number", "int64"),
    float: FieldType("number", "float64"),
    str: FieldType("text"),
}


class JsonLines:
    """`named` are the fields of paths and labels, whose values the index keeps."""

    def __init__(
        self,
        data: Unpacked,
        encoding: str | None,
        named: tuple[str, ...],
        layout: JsonLayout = _LINES,
        *,
        exact: bool = False,
    ) -> None:
        kind = f"json {'lines' if layout.by_line else 'items'} {encoding} {named!a}" + " of strings" * layout.strings
        self._parse, self._exact = _parse_string if layout.strings else _parse, exact
        survey = Survey(kind, functools.partial(_examine, self._parse, named), ("lengths ",))
        self._lines: Texts = (
            Lines(data, encoding, True, survey) if layout.by_line else ArrayItems(data, encoding, survey)
        )
        self.bounds, self._index = self._lines.bounds, self._lines.index
        self._pages: Pages | None = None
        # The first release stored the schema itself.
        schema = json.loads(self._index["schema"][0]) if "schema" in self._index else _schema(self._index["survey"])
        if not schema:
            raise _no_records(self._lines, data.files)
        self._types = {name: (FieldType(*holds), width) for name, (holds, width) in schema.items()}
        self.kinds = {name: holds.field_kind for name, (holds, _) in self._types.items()}

    def paged(self, pages: Pages | None) -> JsonLines:
        table = copy.copy(self)
        table._pages = pages
        return table

    def field(self, name: str) -> str | None:
        return name if name in self.kinds else None

    def key(self, index: int) -> str:
        return self._lines.key(index)

    def end_in_file(self, index: int) -> int | None:
        return self._lines.end_in_file(index) if isinstance(self._lines, Lines) else None

    def is_nested(self, name: str) -> bool:
        """Whether some of its values are lists, or they differ in type."""
        holds = self._types[name][0]
        return bool(holds.depth) or holds.kind == "object"

    def values(self, name: str) -> Iterator[Any]:
        """Of every record, as parsed. A bad record gives `None`, and is reported when it is read."""

        def parsed(indices: Indices, rows: slice) -> list[Any]:
            return [self._parse(text).get(name) for text in self._lines.read(indices[rows])]

        for start in range(0, len(self._lines), _RECORDS_AT_ONCE):
            indices = np.arange(start, min(start + _RECORDS_AT_ONCE, len(self._lines)))
            for _, found in isolate_bad_rows(functools.partial(parsed, indices), len(indices)):
                yield from [None] if isinstance(found, Exception) else found

    def texts(self, name: str) -> Strings:
        if self.is_nested(name):
            raise ValueError(f"{name!r} does not hold one label in each record. Convert it with .map instead")
        return self._index[f"texts {name!a}"]  # type: ignore[no-any-return]

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        known = self._index.get(f"lengths {field!a}")
        if known is None or len(known) < len(self._lines):
            return None
        self._index.fetch(locate(self.bounds, indices))
        return known[indices]  # type: ignore[no-any-return]

    def read(self, indices: Indices, names: tuple[str, ...]) -> Columns:
        texts = self._lines.read(indices, self._pages)
        records = list(map(self._parse, texts))
        columns = {name: to_column([it.get(name, MISSING) for it in records], *self._types[name]) for name in names}
        if self._exact and (floats := [name for name in names if self._types[name][0].dtype == "float64"]):
            for row in sorted({row for name in floats for row in _large_rows(columns[name])}):
                self._refuse_rounding(texts[row], floats, int(indices[row]))
        return columns

    def _refuse_rounding(self, text: str, names: list[str], index: int) -> None:
        if _LONG_NUMBER.search(text):
            written = dict(flat_items(json.loads(text.removeprefix("\ufeff"), parse_float=str, parse_int=str)))
            for name in names:
                if number := next(filter(is_rounded, _leaves(written.get(name))), None):
                    raise rounding_error(self.key(index), number, name, "Write it as a string")


def _large_rows(column: Column) -> list[int]:
    """Those that have a number which may have been rounded."""
    if isinstance(column, np.ndarray):
        return np.flatnonzero((abs(column) >= LARGE).reshape(len(column), -1).any(1)).tolist()
    return [row for row, value in enumerate(column) if any(np.any(abs(it) >= LARGE) for it in _leaves(value))]


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif value is not None and value is not MISSING:
        yield value


def _json(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        cause = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRecord(f"the record is not valid JSON: {cause}. Correct it or remove it") from None


def _parse_string(text: str) -> dict[str, Any]:
    if type(value := _json(text)) is not str:
        raise BadRecord("the record is not a string, as the first one is. Correct it or remove it")
    return {"text": value}


def _parse(text: str) -> dict[str, Any]:
    record = _json(text)
    if type(record) is not dict:
        raise BadRecord('the record is not a JSON object. Write each record as {"name": value, ...}')
    if dict not in map(type, record.values()):
        return record
    items = list(flat_items(record))
    if len(flat := dict(items)) < len(items):
        raise BadRecord('the record has both a key "a/b" and an object "a" with a key "b". Rename one')
    return flat


def _examine(parse: Callable[[str], dict[str, Any]], named: tuple[str, ...], records: Iterator[str]) -> Found:
    """What some records hold, by field. A bad one counts as empty, and is reported when it is read."""
    types: dict[str, FieldType] = {}
    widths: dict[str, set[int]] = {}  # Of the inner lists of a list of lists, until they are seen to vary.
    lengths: dict[str, array.array[int]] = {}
    texts: dict[str, list[str]] = {name: [] for name in named}
    count = 0
    for text in records:
        count += 1
        try:
            record = parse(text)
        except BadRecord:
            record = {}
        for name, value in record.items():
            holds = holds_of(value)
            if types.setdefault(name, holds) != holds:
                types[name] = joined(types[name], holds)
            if type(value) is list:
                lengths.setdefault(name, array.array("q")).append(len(value))
                if holds.depth == 2 and len(seen := widths.setdefault(name, set())) < 2:
                    seen.update(len(item) for item in value if item is not None)
        for name, values in texts.items():
            value = record.get(name)
            values.append("" if value is None else value if isinstance(value, str) else label_name(value))
    survey = {name: (holds, sorted(widths.get(name, ()))[:2]) for name, holds in types.items()}
    return {
        "survey": Strings.of([json.dumps(survey)]),
        **{f"texts {name!a}": Strings.of(storable(values)) for name, values in texts.items()},
        **{f"lengths {name!a}": np.frombuffer(it, np.int64) for name, it in lengths.items() if len(it) == count},
    }


def _schema(surveys: Strings) -> dict[str, tuple[FieldType, int]]:
    """Each field's type in all the surveys, and the width of its inner lists, or 0."""
    types: dict[str, FieldType] = {}
    widths: dict[str, set[int]] = {}
    for survey in dict.fromkeys(surveys):
        for name, (stored, seen) in json.loads(survey).items():
            holds = FieldType(*stored)
            types[name] = joined(types.get(name, holds), holds)
            widths.setdefault(name, set()).update(seen)
    parents = {name[: slash.start()] for name in types for slash in re.finditer("/", name)}
    return {
        name: (holds, widths[name].pop() if len(widths[name]) == 1 else 0)
        for name, holds in types.items()
        if holds.kind or name not in parents  # A null that stands for a whole object is not a field.
    }


def _no_records(lines: Texts, files: FileSet) -> LoaderError:
    try:
        if len(lines):
            _parse(lines.read(np.zeros(1, np.int64))[0])
    except BadRecord as error:
        return LoaderError(f"{lines.key(0)}: {error}. No other line holds a record either")
    return LoaderError(f"{files.location} has no records. Export it again")


def flat_items(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if type(value) is dict:
            yield from flat_items(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


@functools.lru_cache(maxsize=1024)
def joined(first: FieldType, second: FieldType) -> FieldType:
    return merged(first, second) or _ANYTHING


def holds_of(value: Any) -> FieldType:
    if type(value) is not list:
        too_large = type(value) is int and not -(2**63) <= value < 2**63
        return _ANYTHING if too_large else _SCALARS.get(type(value), _ANYTHING)
    if value and set(map(type, value)) in ({int}, {float}):
        value = [min(value), max(value)]
    inner = functools.reduce(joined, set(map(holds_of, value)), FieldType(None))
    return _ANYTHING if inner == _ANYTHING or inner.depth > 30 else inner._replace(depth=inner.depth + 1)


def to_column(values: list[Any], holds: FieldType, width: int) -> Column:
    """`width` is the length of the inner lists of a field of lists of lists, or 0 if they vary."""
    if holds.kind != "number":
        return values
    if not holds.depth and None not in values and MISSING not in values:
        return np.array(values, holds.dtype)
    return [_numbers(value, np.dtype(holds.dtype), holds.depth, width) for value in values]


def _numbers(value: Any, dtype: np.dtype[Any], depth: int, width: int) -> Any:
    if value is None or value is MISSING:
        return value
    if not depth:
        return dtype.type(value)
    if not value:
        return np.empty((0, *[width] * (depth - 1)), dtype)
    if depth == 1 and None not in value:  # NumPy would turn a null into NaN.
        return np.array(value, dtype)
    items = [_numbers(item, dtype, depth - 1, width) for item in value]
    regular = all(isinstance(item, np.ndarray) and item.shape == items[0].shape for item in items)
    return np.stack(items) if regular else items
