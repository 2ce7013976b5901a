"""A reader whose values have the types that a card's features declare."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Column, Columns, Indices, Kind, Wanted, is_present, named
from jax_loader._base.errors import BadRecord
from jax_loader._fingerprint.data import sampled_runs
from jax_loader._formats.arrow.media import NamedMedia, fetch_media, named_media
from jax_loader._formats.arrow.schema import FieldType
from jax_loader._formats.huggingface import conversions as to
from jax_loader._formats.huggingface.card import Feature
from jax_loader._formats.huggingface.changed_defaults import UNAPPLIED, ComparesWithRelease, all_of, are_alike
from jax_loader._formats.huggingface.media_folders import for_good_rows
from jax_loader._formats.manifest.jsonl import to_column
from jax_loader._nodes.leaves.reader import FileReader, Reader
from jax_loader._state.cursor import Identity
from jax_loader._storage.arrays import locate
from jax_loader._storage.confinement import DatasetFolder
from jax_loader._storage.files import FileSet

_ROWS_COMPARED = 256


class TypedReader(ComparesWithRelease, FileReader):
    """The records of `stored`, converted as they are read.

    Args:
        features: What to convert. In each path, the first name is a field of the records.
        classes: The class names of each field.
        folder: Holds the media files that rows name.
        as_before: Fields that the release before this conversion converted too.
    """

    def __init__(
        self,
        stored: FileReader,
        features: Sequence[Feature],
        classes: Mapping[str, tuple[str, ...]],
        folder: DatasetFolder,
        as_before: Sequence[str] = (),
    ) -> None:
        super().__init__(stored.files)
        self._stored, self._folder, self._as_before = stored, folder, as_before
        self.kind, self.bounds, self._traits = stored.kind, stored.bounds, stored._traits
        self._unpacked = stored._unpacked
        self._classes = {**stored._classes_by_field(), **classes} if stored.classes else dict(classes)
        first = self._classes.get("label") or next(iter(self._classes.values()), None)
        self.classes = None if first is None else tuple(first)
        self._features: dict[str, list[Feature]] = {}
        for feature in features:
            self._features.setdefault(feature.path[0], []).append(feature)
        self._stored_kinds = dict(stored.fields() or {})
        self._sources: dict[str, list[str]] = {}  # JSON gives an object as several fields, which a feature may join.
        for name in self._stored_kinds:
            whole = next((it for it in self._features if name.startswith(f"{it}/")), name)
            self._sources.setdefault(whole, []).append(name)
        self._labels = {it.classes: _positions(it.classes) for it in features if it.classes}

    def identity(self) -> Identity:
        return self._stored.identity()

    def key(self, index: int) -> str | None:
        return self._stored.key(index)

    def fields(self) -> Mapping[str, Kind]:
        return {name: self._type_of(name).field_kind for name in self._sources}

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        feature = self._whole(field)
        return self._stored.lengths(indices, field) if feature is None or feature.depth else None

    def expect_blocks(self, block: int) -> Reader:
        return self._over(self._stored.expect_blocks(block))

    def _blocks(self) -> Indices | None:
        return self._stored._blocks()

    def _for_own_blocks(self) -> Reader:
        return self._over(self._stored._for_own_blocks())

    def _with_views(self) -> Reader:
        return self if self._features else self._over(self._stored._with_views())

    def _over(self, stored: Any) -> Reader:
        if stored is self._stored:
            return self
        reader = copy.copy(self)
        reader._stored, reader._traits = stored, stored._traits
        return reader

    def _record_names(self, indices: Indices) -> Sequence[str] | None:
        return self._stored._record_names(indices)

    def _classes_by_field(self) -> Mapping[str, Sequence[str]]:
        return self._classes

    def _files_and_bounds(self) -> tuple[FileSet, Indices] | None:
        return self._stored._files_and_bounds()

    def _depends_on(self) -> tuple[Any, ...]:
        return *self._stored._depends_on(), self._features, NamedMedia(self._named_media)

    def _own_advice(self) -> str | None:
        changed = any(self._changes(name) for name in self._features if name not in self._as_before)
        return all_of(self._stored._changed_default, UNAPPLIED * changed)

    def _changes(self, name: str) -> bool:
        """Whether the field's values differ from the stored ones, in a sample of the rows."""
        if self._sources[name] != [name] or any(it.dtype in to.MEDIA for it in self._features[name]):
            return True
        rows = np.concatenate([np.arange(it.start, it.stop) for it in sampled_runs(len(self), _ROWS_COMPARED)])
        try:
            return not are_alike(self._stored.read(rows, (name,))[name], self.read(rows, (name,))[name])
        except BadRecord:
            return True

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        names = tuple(self._sources if wanted is None else filter(self._sources.__contains__, wanted))
        stored = self._stored.read(indices, tuple(source for name in names for source in self._sources[name]))
        if not self._features:
            return stored
        return {name: self._column(name, stored, indices, self._fetch) for name in names}

    def _column(self, name: str, stored: Columns, indices: Indices, fetch: Callable[[int, str], bytes]) -> Column:
        column = self._joined(name, stored, len(indices))
        for feature in self._features.get(name, ()):
            try:
                column = self._converted(name, column, feature, indices, fetch)
            except (ValueError, TypeError, OverflowError, NotImplementedError) as error:
                raise BadRecord(
                    f"its card says that {'/'.join(feature.path)!r} is {feature.dtype}, but {error}. "
                    "Correct one of them, or pass apply_card=False"
                ) from None
        return column

    def _joined(self, name: str, stored: Columns, count: int) -> Column:
        if not (inner := {it: stored[it] for it in self._sources[name] if it != name}):
            return stored[name]
        objects = named(inner, (name,), count)[name]
        pairs = zip(stored[name] if name in self._sources[name] else objects, objects, strict=True)
        return [joined if is_present(joined) else own for own, joined in pairs]

    def _converted(
        self, name: str, column: Column, feature: Feature, indices: Indices, fetch: Callable[[int, str], bytes]
    ) -> Column:
        (_, *path), dtype, depth, classes = feature
        number = "int32" if classes else to.number_dtype(dtype)
        if number and not path and self._stored_kinds.get(name) == "number":
            return to.on_arrays(
                column, self._renumbering(name, classes) if classes else functools.partial(to.cast, number)
            )
        if dtype in to.TEXT and to.is_all_text(column, tuple(path), depth):
            return column
        if dtype in to.MEDIA:
            tables = locate(self.bounds, indices).tolist()
            converts = [functools.partial(to.to_media, functools.partial(fetch, table)) for table in tables]
            return [to.within(value, tuple(path), depth, it) for value, it in zip(column, converts, strict=True)]
        convert = functools.partial(to.to_label, self._labels[classes]) if classes else _conversion(dtype)
        values = [to.within(value, tuple(path), depth, convert) for value in column]
        return to_column(values, FieldType("number", number, depth), 0) if number and not path else values

    def _renumbering(self, name: str, classes: tuple[str, ...]) -> to.Convert:
        """A table may have names of its own for its numbers. Other names than the card's are taken to be renamed."""
        own, positions = self._stored._classes_by_field().get(name, classes), self._labels[classes]
        if own == classes or not all(map(positions.__contains__, own)):
            return functools.partial(to.renumbered, len(classes), None)
        return functools.partial(to.renumbered, len(own), np.array([positions[it] for it in own]))

    def _whole(self, name: str) -> Feature | None:
        return next((it for it in self._features.get(name, ()) if len(it.path) == 1), None)

    def _type_of(self, name: str) -> FieldType:
        if (feature := self._whole(name)) is None:
            return FieldType(self._stored_kinds.get(name, "object"))
        if feature.classes or to.number_dtype(feature.dtype):
            return FieldType("number")
        is_bytes = feature.dtype in to.MEDIA or feature.dtype.endswith("binary")
        return FieldType("bytes" if is_bytes else "text" if feature.dtype in to.TEXT else "object", None, feature.depth)

    def _fetch(self, table: int, path: str) -> bytes:
        return fetch_media(self._folder, self.files.path(table), path)

    def _named_media(self) -> Iterator[Any]:
        paths: dict[int, dict[str, None]] = {}

        def note(table: int, path: str) -> bytes:
            paths.setdefault(table, {})[path] = None
            return b""

        for name in [name for name, own in self._features.items() if any(it.dtype in to.MEDIA for it in own)]:
            for_good_rows(functools.partial(self._note, name, note), len(self))
        return (named_media(self._folder, self.files.path(table), list(own)) for table, own in paths.items())

    def _note(self, name: str, note: Callable[[int, str], bytes], rows: Indices) -> None:
        self._column(name, self._stored.read(rows, tuple(self._sources[name])), rows, note)


def features_to_apply(
    features: Sequence[Feature], reader: FileReader, types: Mapping[str, FieldType], field_of: Callable[[str], str]
) -> list[Feature]:
    """Those that the reader may store as something else, each with its path starting at a field.

    Args:
        types: The fields' stored types, where the format declares them.
        field_of: The reader's name for a column.
    """
    kinds, found = reader.fields() or {}, []
    objects = {name.rpartition("/")[0] for name in kinds}
    for feature in features:
        path, dtype = (field_of(feature.path[0]), *feature.path[1:]), feature.dtype
        if not (feature.classes or dtype in to.MEDIA or _conversion(dtype)):
            continue
        if (whole := "/".join(path)) in objects and dtype in to.TEXT + to.MEDIA:
            found.append(feature._replace(path=(whole,)))
        elif at := next((at for at in range(len(path), 0, -1) if "/".join(path[:at]) in kinds), 0):
            name = "/".join(path[:at])
            stored = types.get(name, FieldType(kinds[name]))
            if not _is_stored_as(feature, stored, declared=name in types) and not (name in types and path[at:]):
                found.append(feature._replace(path=(name, *path[at:])))
    return found


def _is_stored_as(feature: Feature, stored: FieldType, *, declared: bool) -> bool:
    if feature.dtype in to.TEXT:
        return stored.kind == "text" or (declared and stored.kind != "number")
    if feature.classes or (number := to.number_dtype(feature.dtype)):
        return not feature.classes and stored.dtype in (number, "object")
    if feature.dtype.startswith(("json", "decimal")) and stored.kind == "number":
        return True
    return declared and stored.kind not in ("text", "number")


def _conversion(dtype: str) -> Any:
    if number := to.number_dtype(dtype):
        return functools.partial(to.to_number, number)
    return to.to_text if dtype in to.TEXT else to.from_json if dtype == "json" else to.other_conversion(dtype)


def _positions(classes: Sequence[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(classes)}
