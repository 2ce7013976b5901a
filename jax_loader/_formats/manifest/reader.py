"""Tables in CSV, TSV or JSON Lines, whose columns may name other files."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from jax_loader._base.columns import Columns, Indices, Kind, Wanted, to_records
from jax_loader._base.errors import LoaderError, escaping_errors, isolate_bad_rows
from jax_loader._formats.classes import checked_classes
from jax_loader._formats.finding.siblings import sibling_files
from jax_loader._formats.manifest.csv_header import Dialect
from jax_loader._formats.manifest.csv_table import CsvTable
from jax_loader._formats.manifest.jsonl import JsonLines
from jax_loader._formats.manifest.labels import Labels
from jax_loader._formats.manifest.linked_column import LinkedColumn
from jax_loader._formats.manifest.segments import Segments
from jax_loader._formats.manifest.table_files import find_tables, is_table, json_layout
from jax_loader._formats.record_names import content_name, file_names
from jax_loader._formats.text_encoding import checked_encoding
from jax_loader._nodes.leaves.reader import FileReader, Reader
from jax_loader._source import Source, source_of
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.blocks import Pages
from jax_loader._storage.files import FileSet
from jax_loader._storage.listing import Options, Path, Paths, with_index
from jax_loader._storage.unpack import Unpacked


@escaping_errors()
def read_manifest(
    path: Paths,
    *,
    files: Sequence[str] = (),
    root: Path | None = None,
    segments: bool | None = None,
    label: str | None = None,
    classes: Sequence[str] | None = None,
    text: Sequence[str] = (),
    header: int | Sequence[str] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    quoting: bool | None = None,
    round_numbers: bool = False,
    index: Path | None = None,
    storage_options: Options = None,
) -> Source:
    """Reads the rows of CSV, TSV or JSON Lines files, or the items of JSON files, with a field for each column.

    The separator, header, decimal mark and encoding of a CSV file are detected, and its column names are put in lower
    case with `_` for spaces. An empty number, path or label is `None`.

    Args:
        path: A file, folder, glob, brace pattern or list of them, local or an fsspec URL. Files may be compressed with
            gzip, zstd, bzip2 or xz.
        files: Columns that hold paths. Each arrives as that file's bytes. If any record has a list of paths, every
            record gives a list of bytes, which may be empty.
        root: The folder that those paths are relative to. By default, the manifest's own.
        segments: Whether the columns `offset` and `duration`, in seconds, choose a part of each file in `files`, which
            then arrives as a WAV file. By default they do for sound files.
        label: A column of class names, to arrive as int32 numbers that index `.classes`. Integers keep their values.
            With `classes` it defaults to `"label"`.
        classes: The names in the order of their numbers, such as another source's `.classes`. By default they are
            sorted, and a file such as `val.csv` takes those of the `train.csv` beside it.
        text: CSV columns to keep as text even if they look like numbers.
        header: The line of a CSV file's header, counted from 1, or the column names if it has no header.
        delimiter: The separator of a CSV file.
        decimal: The decimal mark of a CSV file, `"."` or `","`.
        encoding: Needed only for files that are not UTF-8, UTF-16 or UTF-32.
        quoting: Whether `"` encloses cells, or is an ordinary character. By default it encloses them. Where quotes
            would merge lines that are each a whole row, a TSV file is read without quoting, and a CSV file is refused
            until you pass `True` or `False`.
        round_numbers: Whether to round numbers that have more digits than float64 holds, such as long ids in a column
            of floats. By default they are refused.
        index: The folder or URL that `jax-loader index --index` wrote to, if the index is not beside the data.
        storage_options: Passed to the fsspec file system.

    Example:
        >>> reviews = jl.read_manifest("data/reviews.csv", label="mood")
        >>> list(reviews.classes), reviews[0]["text"], int(reviews[0]["mood"])
        (['bad', 'good'], 'Loved it', 1)
    """
    storage_options = with_index(storage_options, index, path)
    if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"delimiter must be one character, such as ';' or '\\t', not {delimiter!r}")
    if quoting is not None and not isinstance(quoting, bool):
        raise ValueError(f"quoting must be True or False, not {quoting!r}")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
    if header is not None and (not header or isinstance(header, bool | str) or (type(header) is int and header < 0)):
        raise ValueError(f"header must be a line number from 1, or a list of column names, not {header!r}")
    label = "label" if label is None and classes is not None else label
    files = _names(files, "files")
    if label in files:
        raise ValueError(f"{label!r} is in both files and label, but a column holds either paths or class names")
    dialect = Dialect(
        header if header is None or isinstance(header, int) else _names(header, "header"),
        delimiter,
        decimal,
        checked_encoding(encoding),
        files if label is None else files + _names([label], "label"),
        _names(text, "text"),
        quoting,
    )
    classes = checked_classes(classes)
    reader = ManifestReader(find_tables(path, storage_options), dialect, exact=not round_numbers)
    for name in files:
        reader.link(name, root, storage_options, segments)
    if label is not None:
        reader.number_labels(label, classes)
    return source_of(reader)


class ManifestReader(FileReader):
    kind = "read_manifest"

    def __init__(self, files: FileSet, dialect: Dialect, *, exact: bool = False) -> None:
        """With `exact`, a number that float64 would round is an error."""
        super().__init__(files)
        self._table, self._dialect = _open(data := Unpacked(files), dialect, exact=exact), dialect
        self._unpacked = data if isinstance(self._table, JsonLines) else None  # A CSV file's cells are in its index.
        self.bounds = self._table.bounds
        self._linked: dict[str, LinkedColumn] = {}
        self._segments: dict[str, Segments] = {}
        self._label_advice: str | None = None
        self._labels: dict[str, Labels] = {}
        for name in dialect.text:
            self._field(name, "text")

    def number_labels(self, name: str, classes: tuple[str, ...] | None) -> None:
        """Makes a column of class names arrive as numbers."""
        field = self._field(name, "label")
        labels = self._labels[field] = _labels_of(self._table, self.files, self._dialect, field)
        if classes is None:
            siblings = sibling_files(self.files, is_table)
            labels.number_by_default(siblings, functools.partial(self._labels_in, name), self.key, self.location)
        else:
            labels.number_as(classes, self.key)
        self.classes, self._label_advice = labels.classes, labels.changed_default

    @functools.cached_property
    def _changed_default(self) -> str | None:  # type: ignore[override]
        cuts = any(it.cuts_any() for it in self._segments.values())
        advice = [self._label_advice, cuts and "Pass segments=False, which ignores offset and duration"]
        return ". ".join(it.rstrip(".") for it in advice if it) or None

    def _labels_in(self, name: str, sibling: FileSet) -> list[str]:
        try:
            table = _open(Unpacked(sibling), self._dialect, exact=False)
            field = table.field(name)
            return [] if field is None else _labels_of(table, sibling, self._dialect, field).names
        except (LoaderError, ValueError) as error:
            raise LoaderError(
                f"The labels of {self.location} are numbered like those of {sibling.location}, which cannot be read: "
                f"{error}. Or list the classes in classes="
            ) from None

    def _depends_on(self) -> tuple[Any, ...]:
        linked = [self._linked[name].files for name in sorted(self._linked)]
        numbers = {field: labels.numbers for field, labels in self._labels.items()}
        return (self.files, *linked, self._dialect, numbers, *sorted(self._segments))

    def _classes_by_field(self) -> Mapping[str, Sequence[str]]:
        numbered = {field: labels.classes for field, labels in self._labels.items() if labels.classes is not None}
        return numbered if self._labels else super()._classes_by_field()

    def _sequence_starts(self) -> Indices:
        return self.bounds[:-1]

    def _record_names(self, indices: Indices) -> Sequence[str] | None:
        """The path of each record's first file, so that correcting a label does not move it to another split."""
        if (column := next(iter(self._linked.values()), None)) is None:
            return None
        named = column.counts(indices) > 0
        paths = iter(file_names(column.files, column.bounds[indices[named]]))
        others = self._content_names(indices[~named])
        return [next(paths if has_file else others) for has_file in named.tolist()]

    def _content_names(self, indices: Indices) -> Iterator[str]:
        fields = tuple(name for name in self._table.kinds if name != next(iter(self._linked)))
        for rows, columns in isolate_bad_rows(lambda rows: self._table.read(indices[rows], fields), len(indices)):
            if isinstance(columns, Exception):  # The step that holds it reports it.
                yield ""
            else:
                yield from map(content_name, to_records(columns, rows.stop - rows.start))

    def identity(self) -> Identity:
        records, names, sizes = super().identity()
        return Identity(
            records, names, digest(sizes, *(self._linked[name].files.sizes for name in sorted(self._linked)))
        )

    def _first_records(self, count: int) -> Reader | None:
        if reader := cast(ManifestReader | None, super()._first_records(count)):
            reader._linked = {name: copy.copy(column) for name, column in self._linked.items()}
            for column in reader._linked.values():
                column.files = column.files.subset(np.arange(column.bounds[count]))
        return reader

    def _end_in_file(self, index: int) -> int | None:
        return self._table.end_in_file(index)

    def fields(self) -> Mapping[str, Kind]:
        linked: dict[str, Kind] = {name: "object" if it.has_lists else "bytes" for name, it in self._linked.items()}
        return {**self._table.kinds, **dict.fromkeys(self._labels, "number"), **linked}

    def key(self, index: int) -> str:
        return self._table.key(index)

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        if (column := self._linked.get(field)) is not None:
            return column.counts(indices) if column.has_lists else None
        return self._table.lengths(indices, field)

    def expect_blocks(self, block: int) -> Reader:
        reader = copy.copy(self)
        if isinstance(self._table, JsonLines):
            reader._table = self._table.paged(Pages.if_remote(self.files, self.bounds, block))
            reader._traits = dataclasses.replace(self._traits, caches_blocks=True)
        return reader

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        names = tuple(self._table.kinds) if wanted is None else wanted
        columns = self._table.read(indices, names)
        for name in self._linked.keys() & names:
            columns[name] = self._segments.get(name, self._linked[name]).read(indices)
        return columns | {name: labels.take(indices) for name, labels in self._labels.items() if name in names}

    def _field(self, name: str, argument: str) -> str:
        if (field := self._table.field(name)) is None:
            raise ValueError(
                f"{argument}= names the column {name!r}, but {self.location} has {list(self._table.kinds)[:30]}. "
                "If a CSV file has no header, name its columns with header=[...]"
            )
        return field

    def link(self, column: str, root: Path | None, options: Options, segments: bool | None = False) -> None:
        """Makes a column of paths arrive as those files' bytes."""
        field = self._field(column, "files")
        self._linked[field] = LinkedColumn(self._table, self.files, self._dialect, field, root, options)
        if parts := Segments.of(self._table, self._linked[field], segments):
            self._segments[field] = parts


def _names(names: Sequence[str], argument: str) -> tuple[str, ...]:
    listed = (names,) if isinstance(names, str) else tuple(names)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{argument} takes the names of columns, not {names!r}")
    return listed


def _labels_of(table: CsvTable | JsonLines, files: FileSet, dialect: Dialect, field: str) -> Labels:
    settings = dialect[: None if isinstance(table, CsvTable) else -1]  # Quoting does not concern JSON.
    return Labels(f"{field!a} {settings!a}", files, functools.partial(table.texts, field))


def _open(data: Unpacked, dialect: Dialect, *, exact: bool) -> CsvTable | JsonLines:
    if (layout := json_layout(data, dialect.encoding)) is None:
        return CsvTable(data, dialect, exact=exact)
    return JsonLines(data, dialect.encoding, dialect.names, layout, exact=exact)
