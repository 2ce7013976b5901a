"""`mix(missing="zeros")`: gives every source the fields that only some have."""

import contextlib
import io
import wave
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import (
    MISSING,
    Column,
    Columns,
    Indices,
    Kind,
    Wanted,
    flat_columns,
    is_present,
    kind_of,
    named,
)
from jax_loader._base.errors import BadRecord
from jax_loader._base.nesting import are_related
from jax_loader._images.header import checked_format, declared_size
from jax_loader._images.pillow import Image
from jax_loader._plan.facts import Facts
from jax_loader._plan.node import Node
from jax_loader._plan.probe import first_good_row, flat_fields_of
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._plan.stage import Stage, Staged
from jax_loader._plan.user_code import origin_of, record_error
from jax_loader._sounds.duration import seconds_in


def with_zeros(children: Mapping[str, Node]) -> dict[str, Node]:
    """The shape and dtype of a field's zeros are those in a record of the first source that has it."""
    fields = {name: flat_fields_of(children[name]) for name in children if children[name].length() != 0}
    holders = {field: name for name in reversed(fields) for field in fields[name]}
    uneven = sorted(field for field in holders if not all(field in own for own in fields.values()))
    zeros = {field: _zeros_like(_example(children[holders[field]], field)) for field in uneven}
    # A mark that some source has already, as after `window`, keeps its shape.
    filled = [field for field in uneven if field == (plain := field.removesuffix("_valid")) or plain not in zeros]
    marks = {field: zeros.pop(f"{field}_valid", np.False_) for field in filled if field in zeros}
    if not marks:
        return dict(children)
    kinds = {field: fields[holders[field]][field] for field in marks}
    dtypes = {field: children[holders[field]].facts().field(field).dtype for field in marks}
    return {
        name: _Zeros(child, zeros, marks, kinds, {it: dtypes[it] for it in marks if it not in fields.get(name, ())})
        for name, child in children.items()
    }


def _example(node: Node, field: str) -> Any:
    def value(rows: list[Rows]) -> Any:
        if not is_present(found := rows[0].read((field,)).get(field, [MISSING])[0]):
            raise record_error(origin_of(rows[0], 0), f"it has no {field!r}, from which mix could learn its shape")
        return found

    with Runtime(1) as runtime:
        return first_good_row({Scope(runtime): node}, value)


def _zeros_like(value: Any) -> Any:
    if kind_of(value) == "bytes":
        return _blank_file(bytes(value))
    if kind_of(value) == "number":
        with contextlib.suppress(ValueError):  # Nested lists of unequal lengths.
            return np.zeros_like(np.asarray(value))[()]
    if isinstance(value, list | tuple):
        return list(map(_zeros_like, value))
    if isinstance(value, np.ndarray | np.generic):
        return np.zeros_like(value)[()]
    return "" if isinstance(value, str) else None


def _blank_file(data: bytes) -> bytes:
    """A black image or a silent sound, which a transform can decode as it does the real ones."""
    file = io.BytesIO()
    with contextlib.suppress(BadRecord):
        size = declared_size(data, name := checked_format(data))
        Image.new("RGB" if name == "JPEG" else "L", size).save(file, "JPEG" if name == "JPEG" else "PNG")
        return file.getvalue()
    with contextlib.suppress(BadRecord, ImportError):
        frames = round(16_000 * seconds_in(data))
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 16_000, frames, "NONE", ""))
            sound.writeframes(bytes(2 * frames))
    return file.getvalue()


class _Zeros(Stage):
    """States do not know of it, so that a source keeps its place when another brings a new field.

    Args:
        zeros: One row's value, for each field that some source lacks.
        marks: For each of them, a false `<field>_valid`.
        kinds: Of the same fields.
        lacking: Those that this source lacks, with their dtypes where those are known.
    """

    kind = "zeros"

    def __init__(
        self, upstream: Node, zeros: Columns, marks: Columns, kinds: Mapping[str, Kind], lacking: Mapping[str, Any]
    ) -> None:
        super().__init__(upstream)
        self._zeros, self._marks, self._kinds, self._lacking = zeros, marks, kinds, lacking
        self.user_code = (zeros, marks)

    def label(self) -> str:
        return f"zeros({', '.join(self._lacking)})"

    def signature(self) -> str:
        return ""

    def fields(self) -> Mapping[str, Kind] | None:
        if (known := self.upstream.fields()) is None or "object" in known.values():
            return None
        marks: dict[str, Kind] = {f"{field}_valid": "number" for field in self._marks}
        return {**self._kinds, **known, **marks}

    def facts(self) -> Facts:
        facts = super().facts()
        for field, dtype in self._lacking.items():
            facts = facts.with_field(field, dtype=dtype)
        return facts

    def lengths(self, inner: Rows, field: str) -> Indices | None:
        return None if field.removesuffix("_valid") in self._marks else inner.lengths(field)

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        def is_wanted(field: str) -> bool:
            return wanted is None or any(are_related(it, own) for it in wanted for own in (field, f"{field}_valid"))

        fields, count = list(filter(is_wanted, self._marks)), len(rows)
        asked = wanted and tuple(dict.fromkeys([*wanted, *(field for field in fields if field not in self._lacking)]))
        if asked and (known := self.upstream.fields()) is not None:
            asked = tuple(name for name in asked if any(are_related(name, it) for it in known))
        columns = {} if asked == () else flat_columns(rows.inner.read(asked))
        columns = {name: column for name, column in columns.items() if not _missing(column).all()}
        for field in fields:
            column, own_marks = columns.get(field, [MISSING] * count), columns.get(f"{field}_valid", [MISSING] * count)
            present = ~_missing(column)
            columns[field] = _filled(column, self._zeros[field])
            if _missing(own_marks).all():
                shape = np.shape(self._marks[field])
                columns[f"{field}_valid"] = present.repeat(np.prod(shape, dtype=int)).reshape(count, *shape)
            else:
                columns[f"{field}_valid"] = _filled(own_marks, self._marks[field])
        return named(columns, wanted, count)


def _missing(column: Column) -> np.ndarray:
    return np.array([it is MISSING for it in column]) if type(column) is list else np.zeros(len(column), bool)


def _filled(column: Column, zero: Any) -> Column:
    if not (missing := _missing(column)).any():
        return column
    if missing.all() and isinstance(zero, np.ndarray | np.generic):
        return np.zeros((len(column), *zero.shape), zero.dtype)
    return [zero if it is MISSING else it for it in column]
