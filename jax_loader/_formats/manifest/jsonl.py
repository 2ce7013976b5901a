"""JSON Lines and JSON arrays: one scan finds each field's type, and a record is parsed when it is read."""

from __future__ import annotations

import array
import copy
import functools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import MISSING, Column, Columns, Indices
from jax_loader._base.errors import BadRecord, LoaderError, isolate_bad_rows
from jax_loader._base.reporting import report_progress
from jax_loader._formats.arrow.schema import FieldType, merged
from jax_loader._formats.linked_files import storable
from jax_loader._formats.manifest.json_array import ArrayItems
from jax_loader._formats.manifest.labels import label_name
from jax_loader._formats.text_lines import Lines
from jax_loader._storage.arrays import Strings
from jax_loader._storage.blocks import Pages
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, dataset_index
from jax_loader._storage.json_values import parse_json
from jax_loader._storage.scanning import scan_each
from jax_loader._storage.unpack import Unpacked

Texts = Lines | ArrayItems  # The JSON text of each record.
_SCAN_LINES = 256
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

    def __init__(self, data: Unpacked, encoding: str | None, named: tuple[str, ...], *, array: bool = False) -> None:
        self._lines: Texts = ArrayItems(data, encoding) if array else Lines(data, encoding, skip_blank=True)
        self.bounds = self._lines.bounds
        self._pages: Pages | None = None
        build = functools.partial(_build, self._lines, named)
        self._index = dataset_index(f"json {'items' if array else 'lines'} {encoding} {named!a}", 1, data.files, build)
        schema = json.loads(self._index["schema"][0])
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

    def texts(self, name: str) -> Strings:
        holds = self._types[name][0]
        if holds.depth or holds.kind == "object":
            raise ValueError(f"{name!r} does not hold one path or label in each record. Convert it with .map instead")
        return self._index[f"texts {name!a}"]  # type: ignore[no-any-return]

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        known = self._index.get(f"lengths {field!a}")
        return None if known is None else known[indices]

    def read(self, indices: Indices, names: tuple[str, ...]) -> Columns:
        records = list(map(_parse, self._lines.read(indices, self._pages)))
        return {name: to_column([it.get(name, MISSING) for it in records], *self._types[name]) for name in names}


def _parse(line: str) -> dict[str, Any]:
    try:
        record = parse_json(line)
    except ValueError as error:
        cause = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRecord(f"the record is not valid JSON: {cause}. Correct it or remove it") from None
    if type(record) is not dict:
        raise BadRecord('the record is not a JSON object. Write each record as {"name": value, ...}')
    items = list(flat_items(record))
    if len(flat := dict(items)) < len(items):
        raise BadRecord('the record has both a key "a/b" and an object "a" with a key "b". Rename one')
    return flat


def _records(lines: Texts, number: int) -> Iterator[dict[str, Any]]:
    """Every record of one file. A bad one is empty here, and is reported when it is read."""
    first, stop = lines.bounds[number : number + 2].tolist()
    for start in range(first, stop, _SCAN_LINES):
        report_progress((start - first) / (stop - first))
        yield from _parse_all(lines, np.arange(start, min(start + _SCAN_LINES, stop)))


def _parse_all(lines: Texts, indices: Indices) -> Iterator[dict[str, Any]]:
    for _, result in isolate_bad_rows(lambda rows: list(map(_parse, lines.read(indices[rows]))), len(indices)):
        yield from [{}] if isinstance(result, Exception) else result


class _Survey(NamedTuple):
    """What the records of one file hold, by field."""

    types: dict[str, FieldType]
    widths: dict[str, set[int]]  # Of the inner lists of a list of lists, until they are seen to vary.
    lengths: dict[str, array.array[int]]
    texts: dict[str, Strings]


def _survey(lines: Texts, named: tuple[str, ...], files: FileSet, number: int) -> _Survey:
    types: dict[str, FieldType] = {}
    widths: dict[str, set[int]] = {}
    lengths: dict[str, array.array[int]] = {}
    texts: dict[str, list[str]] = {name: [] for name in named}
    for record in _records(lines, number):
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
    return _Survey(types, widths, lengths, {name: Strings.of(storable(values)) for name, values in texts.items()})


def _build(lines: Texts, named: tuple[str, ...], files: FileSet) -> Found:
    surveys = scan_each(functools.partial(_survey, lines, named), files)
    types: dict[str, FieldType] = {}
    widths: dict[str, set[int]] = {}
    lengths: dict[str, array.array[int]] = {}
    for survey in surveys:
        for name, holds in survey.types.items():
            types[name] = joined(types.get(name, holds), holds)
        for name, seen in survey.widths.items():
            widths.setdefault(name, set()).update(seen)
        for name in list(survey.lengths):
            lengths.setdefault(name, array.array("q")).extend(survey.lengths.pop(name))  # Not held twice.
    if not types:
        raise _no_records(lines, files)
    parents = {name[: slash.start()] for name in types for slash in re.finditer("/", name)}
    schema = {
        name: (holds, widths[name].pop() if len(widths.get(name, ())) == 1 else 0)
        for name, holds in types.items()
        if holds.kind or name not in parents  # A null that stands for a whole object is not a field.
    }
    return {
        "schema": Strings.of([json.dumps(schema)]),
        **{f"texts {name!a}": Strings.joined([survey.texts[name] for survey in surveys]) for name in named},
        **{f"lengths {name!a}": np.frombuffer(it, np.int64) for name, it in lengths.items() if len(it) == len(lines)},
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
