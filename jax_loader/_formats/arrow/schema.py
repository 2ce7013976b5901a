"""The flat fields of an Arrow schema, and how the fields of several shards combine."""

import functools
import json
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.checks import LazyModule, require
from jax_loader._base.columns import Indices, Kind, Wanted
from jax_loader._base.errors import LoaderError
from jax_loader._storage.arrays import Strings
from jax_loader._storage.files import FileSet

_import = functools.partial(require, extra="arrow", purpose="Reading Parquet and Arrow files")
pa, compute, parquet = (LazyModule(name, _import) for name in ("pyarrow", "pyarrow.compute", "pyarrow.parquet"))
_FLOAT64_DIGITS = 15  # A decimal of up to so many digits can be told from its nearest float64.
NANOSECONDS = "timedelta64[ns]"  # For a time of day that `datetime.time` would cut to microseconds.
Path = tuple[str, ...]  # A column, then a name for each struct within it.


class Decoding(NamedTuple):
    """Which values arrive as Python's own, rather than as float64, text and flat fields."""

    python_values: bool = True
    any_json: bool = False  # Also JSON columns that no Hugging Face feature describes.


class FieldType(NamedTuple):
    """What a field holds, in terms that ignore how Arrow happens to lay it out."""

    kind: Kind | None  # `None` for a column that has only nulls.
    dtype: str | None = None
    depth: int = 0  # How many lists enclose each value.

    @property
    def field_kind(self) -> Kind:
        return "object" if self.kind is None or (self.depth and self.kind != "number") else self.kind

    def __str__(self) -> str:
        return "lists of " * self.depth + ("decimal" if self.dtype == "object" else str(self.dtype or self.kind))


class Field(NamedTuple):
    path: Path
    holds: FieldType
    column: int
    leaves: range  # The primitive columns that store it, numbered as Parquet numbers them.
    json: tuple[Path, ...] = ()  # Where its values hold JSON text to decode. An empty path is the value itself.

    @property
    def is_media(self) -> bool:
        return self.holds.kind == "bytes" and len(self.leaves) == 2


def is_list(type_: Any) -> bool:
    return str(type_).partition("<")[0] in ("list", "large_list", "fixed_size_list", "list_view", "large_list_view")


def is_media(type_: Any) -> bool:
    """Whether this is how Hugging Face stores an image, a sound or a video."""
    return pa.types.is_struct(type_) and sorted(child.name for child in type_) == ["bytes", "path"]


def flat_fields(schema: Any, where: str, decoding: Decoding) -> dict[str, Field]:
    fields: dict[str, Field] = {}
    json_paths, leaf = _json_paths(schema, decoding), 0
    for at, column in enumerate(schema):
        for path, holds, leaves in _flatten(column.type, (column.name,), 0, decoding.python_values):
            name = "/".join(path)
            if name in fields:
                raise LoaderError(f"{where} has two columns named {name!r}. Write it again with distinct names")
            inside = tuple(other[len(path) :] for other in json_paths if other[: len(path)] == path)
            holds = FieldType("object", None, holds.depth) if inside else holds
            fields[name] = Field(path, holds, at, range(leaf, leaf + leaves), inside)
            leaf += leaves
    return fields


def _flatten(type_: Any, path: Path, depth: int, python_values: bool) -> Iterator[tuple[Path, FieldType, int]]:
    if isinstance(type_, pa.BaseExtensionType):
        yield from _flatten(type_.storage_type, path, depth, python_values)
    elif pa.types.is_dictionary(type_) or pa.types.is_run_end_encoded(type_):
        yield from _flatten(type_.value_type, path, depth, python_values)
    elif is_list(type_):
        yield from _flatten(type_.value_type, path, depth + 1, python_values)
    elif is_media(type_):
        yield path, FieldType("bytes", None, depth), 2
    elif pa.types.is_struct(type_):
        for child in type_:
            if python_values and depth and _stays_whole(child.type):
                yield (*path, child.name), FieldType("object", None, depth), _leaf_count(child.type)
            else:
                yield from _flatten(child.type, (*path, child.name), depth, python_values)
    elif python_values and pa.types.is_decimal(type_) and type_.precision > _FLOAT64_DIGITS:
        yield path, FieldType("number", "object", depth), 1
    elif python_values and type_ == pa.time64("ns"):
        yield path, FieldType("object", NANOSECONDS, depth), 1
    else:
        dtype = numpy_dtype(type_)
        yield path, FieldType("number" if dtype else _plain_kind(type_), dtype, depth), _leaf_count(type_)


def _stays_whole(member: Any) -> bool:
    """Whether this member of a list of structs is a struct that flat names could not describe, as tool calls are."""
    types = [type_ for _, type_ in _nested_types(member, ())]
    if not pa.types.is_struct(member) or any(map(is_media, types)):
        return False
    listed = any(is_list(it) and pa.types.is_struct(it.value_type) for it in types)
    structs = [it for it in types if pa.types.is_struct(it)]
    return listed or any(not it.num_fields or any("/" in child.name for child in it) for it in structs)


def _nested_types(type_: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    yield path, type_
    if is_list(type_):
        yield from _nested_types(type_.value_type, path)
    elif pa.types.is_struct(type_):
        for child in type_:
            yield from _nested_types(child.type, (*path, child.name))


def _json_paths(schema: Any, decoding: Decoding) -> Collection[Path]:
    if not decoding.python_values:
        return ()
    decoded = {path: it.get("decode", True) for path, it in _features(schema).items() if it["_type"] == "Json"}
    for column in schema if decoding.any_json else ():
        for path, type_ in _nested_types(column.type, (column.name,)):
            if getattr(type_, "extension_name", None) == "arrow.json":
                decoded.setdefault(path, True)
    return [path for path, decode in decoded.items() if decode]


def innermost(array: Any, path: Path) -> Any:
    """The values of the field at `path`, out of all their lists."""
    if isinstance(array.type, pa.BaseExtensionType):
        return innermost(array.storage, path)
    if is_list(array.type):
        return innermost(array.flatten(), path)
    if path and pa.types.is_struct(array.type):
        return innermost(array.flatten()[array.type.get_field_index(path[0])], path[1:])
    return array


def has_values(array: Any, path: Path) -> bool:
    """Whether the field at `path` holds anything but nulls and empty lists."""
    array.validate(full=True)
    values = innermost(array, path)
    return bool(values.null_count < len(values))


def numpy_dtype(type_: Any) -> str | None:
    """The dtype in which a numeric Arrow type arrives."""
    types = pa.types
    if types.is_boolean(type_):
        return "bool"
    if types.is_decimal(type_):
        return "float64"
    if types.is_floating(type_):
        return f"float{type_.bit_width}"
    return str(type_) if types.is_integer(type_) else None


def _plain_kind(type_: Any) -> Kind | None:
    name = str(type_).split("[")[0]
    if name in ("string", "large_string", "string_view"):
        return "text"
    if name in ("binary", "large_binary", "binary_view", "fixed_size_binary"):
        return "bytes"
    return None if name == "null" else "object"


def _leaf_count(type_: Any) -> int:
    type_ = getattr(type_, "storage_type", type_)
    return sum(_leaf_count(type_.field(at).type) for at in range(type_.num_fields)) or 1


def merged(first: FieldType, second: FieldType) -> FieldType | None:
    """What holds the values of both, or `None` if nothing does."""
    for blank, other in ((first, second), (second, first)):
        if blank.kind is None and blank.depth <= other.depth:
            return other
    if (first.kind, first.depth) != (second.kind, second.depth):
        return None
    if first.dtype is None or second.dtype is None:
        return first
    dtype = np.promote_types(first.dtype, second.dtype)
    # NumPy joins int64 and uint64 as float64, which would change large values.
    if dtype.kind == "f" and "float" not in first.dtype + second.dtype:
        return None
    return first._replace(dtype=dtype.name)


def class_names(schema: Any) -> dict[str, tuple[str, ...]]:
    """The names of each Hugging Face `ClassLabel` field."""
    labels = {path: it.get("names") for path, it in _features(schema).items() if it["_type"] == "ClassLabel"}
    return {"/".join(path): tuple(map(str, names)) for path, names in labels.items() if isinstance(names, list)}


def _features(schema: Any) -> dict[Path, dict[str, Any]]:
    """The innermost Hugging Face features in a schema's metadata."""
    try:
        return dict(_innermost(json.loads(schema.metadata[b"huggingface"])["info"]["features"], ()))
    except (TypeError, KeyError, ValueError, RecursionError):
        return {}


def _innermost(feature: Any, path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    if isinstance(feature, list):
        for item in feature:
            yield from _innermost(item, path)
    elif isinstance(feature, dict):
        if not isinstance(feature.get("_type"), str):
            for name, child in feature.items():
                yield from _innermost(child, (*path, name))
        elif "feature" in feature:
            yield from _innermost(feature["feature"], path)
        else:
            yield path, feature


class Schemas:
    """Columns that cannot be joined are an error only when they are read."""

    def __init__(
        self,
        files: FileSet,
        serialised: Strings,
        rows: Indices,
        has_values: Callable[[list[tuple[int, Field]]], bool],
        decoding: Decoding,
    ) -> None:
        """`rows` are each file's. `has_values` tells whether any of these files has a value in its field."""
        self.holds: dict[str, FieldType] = {}
        self.has_python_values = False  # Whether `python_values=False` would give other fields or values.
        self._conflicts: dict[str, str] = {}
        self._of_file: list[dict[str, Field]] = [{}] * len(files)
        labels: dict[str, tuple[tuple[str, ...], str]] = {}
        distinct: dict[bytes, dict[str, Field]] = {}
        types: dict[str, dict[FieldType, list[tuple[int, Field]]]] = {}
        for number in np.flatnonzero(rows).tolist() or [0]:
            (data,) = serialised.take_bytes(np.array([number]))
            if data not in distinct:
                path, schema = files.path(number), pa.ipc.read_schema(pa.py_buffer(data))
                try:
                    distinct[data] = flat_fields(schema, path, decoding)
                    self.has_python_values |= distinct[data] != flat_fields(schema, path, Decoding(False))
                except UnicodeDecodeError:
                    raise LoaderError(f"{path} is damaged: a name in its schema is not UTF-8. Copy it again") from None
                for name, names in class_names(schema).items():
                    if labels.setdefault(name, (names, path))[0] != names:
                        self._conflicts[name] = f"numbers its classes differently in {labels[name][1]} and {path}"
            self._of_file[number] = distinct[data]
            for name, field in distinct[data].items():
                types.setdefault(name, {}).setdefault(field.holds, []).append((number, field))
        for name, places in types.items():
            # Writers give a column of nulls any type, often float64. Only reading tells, so only a conflict is read.
            if sum(holds.kind is not None for holds in places) > 1:
                places = {holds: own for holds, own in places.items() if has_values(own)} or places
            paths = [files.path(own[0][0]) for own in places.values()]
            for holds, path in zip(places, paths, strict=True):
                self._add(name, holds, paths[0], path)
        self.classes_by_field = {name: names for name, (names, _) in labels.items()}
        self.classes = (labels.get("label") or next(iter(labels.values()), (None,)))[0]

    def of_file(self, number: int) -> dict[str, Field]:
        return self._of_file[number]

    def usable(self, wanted: Wanted) -> tuple[str, ...]:
        names = tuple(self.holds) if wanted is None else wanted
        for name in names:
            if name in self._conflicts:
                raise LoaderError(
                    f"The column {name!r} {self._conflicts[name]}. Read them separately, or .select the other columns"
                )
        return names

    def _add(self, name: str, holds: FieldType, first_path: str, path: str) -> None:
        so_far = self.holds.setdefault(name, holds)
        if both := merged(so_far, holds):
            self.holds[name] = both
        else:
            self._conflicts[name] = f"holds {so_far} in {first_path}, but {holds} in {path}"
