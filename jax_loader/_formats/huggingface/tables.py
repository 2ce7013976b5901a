"""Opens some of a config's files with the reader of their format, and applies the card's settings and features."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax_loader._base.columns import Columns, Indices, Wanted
from jax_loader._base.errors import FieldError, LoaderError
from jax_loader._formats.arrow.ipc import ArrowReader
from jax_loader._formats.arrow.parquet import ParquetReader
from jax_loader._formats.arrow.schema import FieldType
from jax_loader._formats.arrow.table import TableReader, TableSettings
from jax_loader._formats.finding.data_files import suffix_of
from jax_loader._formats.huggingface import conversions
from jax_loader._formats.huggingface.card import Feature
from jax_loader._formats.huggingface.changed_defaults import AS_STORED, UNAPPLIED
from jax_loader._formats.huggingface.csv_files import LAYOUT_SETTINGS, PANDAS_SETTINGS, CsvReader, CsvTypes, first_types
from jax_loader._formats.huggingface.features import TypedReader, features_to_apply
from jax_loader._formats.huggingface.json_member import JsonMemberReader
from jax_loader._formats.huggingface.passages import SEPARATORS, PassageReader
from jax_loader._formats.huggingface.repository import Config
from jax_loader._formats.manifest.csv_header import Dialect, field_name, rows_of
from jax_loader._formats.manifest.reader import ManifestReader
from jax_loader._formats.recognition import hub_format
from jax_loader._formats.text import TextReader
from jax_loader._formats.text_encoding import checked_encoding, sniff
from jax_loader._formats.webdataset.reader import WebDatasetReader
from jax_loader._nodes.leaves.reader import FileReader
from jax_loader._source import Source
from jax_loader._storage.confinement import DatasetFolder
from jax_loader._storage.files import FileSet
from jax_loader._storage.unpack import Unpacked


class Choices(NamedTuple):
    """The arguments of `read_huggingface` that say how to read."""

    apply_card: bool = True
    check_files: bool = True
    tidy_csv: bool = False
    python_values: bool = True

    def for_tables(self, folder: DatasetFolder) -> TableSettings:
        return TableSettings(self.python_values, dataset=folder, advice=AS_STORED)


class Table(NamedTuple):
    reader: FileReader
    finish: Callable[[Source], Source]  # Renames or selects its fields.
    changed_default: str = ""  # Besides the reader's own.


class _JsonReader(ManifestReader):
    """Its errors name the argument that `read_huggingface` has."""

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        try:
            return super().read(indices, wanted)
        except FieldError as error:
            raise FieldError(str(error).replace("round_numbers=True", "python_values=False")) from None


class Tables:
    def __init__(self, config: Config, choices: Choices) -> None:
        self._config, self._choices, card = config, choices, config.card
        self._settings = {key: it for key, it in card.settings.items() if choices.apply_card or key in LAYOUT_SETTINGS}
        self._encoding = checked_encoding(self._settings.get("encoding"))
        if self._settings.get("filters"):
            raise LoaderError(
                f"{card.path} sets filters, which read_huggingface cannot apply. Pass apply_card=False, and use .filter"
            )

    def open(self, numbers: Sequence[int], first: int) -> Table:
        """These files. `first` is the first one of the first split, which sets the types and classes of all."""
        files, first_file = self._subset(numbers), self._subset([first])
        format_ = hub_format(files.names[0])
        if hub_format(first_file.names[0]) != format_ or not first_file.size(0):
            first_file = files.subset([0])
        if format_ == "CSV":
            return self._csv(files, first_file)
        if format_ == "text":
            return self._text(files)
        if format_ == "JSON":
            if (member := self._settings.get("field")) is not None:
                return Table(self._typed(JsonMemberReader(files, self._encoding, str(member))), _as_it_is, UNAPPLIED)
            reader = _JsonReader(files, Dialect(encoding=self._encoding), exact=self._choices.python_values)
            return Table(self._typed(reader, numbered_before=True), _as_it_is)
        if format_ == "tar":
            unchecked = not self._choices.check_files
            options = self._config.folder.options
            tars = WebDatasetReader(self._paths(files), options, skip_links=unchecked, skip_extra_fields=unchecked)
            return Table(self._typed(tars, features=[]), _as_it_is)
        return self._arrow(files, first_file, ParquetReader if format_ == "Parquet" else ArrowReader)

    def _subset(self, numbers: Sequence[int]) -> FileSet:
        self._config.folder.check_links(files := self._config.files.subset(numbers))
        return dataclasses.replace(files, whole_folder=False)

    def _paths(self, files: FileSet) -> list[str]:
        """For readers that list files themselves, and would take braces in a remote name for a pattern."""
        folder, paths = self._config.folder, list(map(files.path, range(len(files))))
        for path in paths:
            if "{" in path and not folder.local:
                folder.check_pattern(folder.relative(path), folder.location)
        return paths

    def _arrow(self, files: FileSet, first: FileSet, make: Callable[..., TableReader]) -> Table:
        folder = self._config.folder
        reader = make(self._paths(files), folder.options, settings := self._choices.for_tables(folder))
        features = list(self._config.card.features)
        declared = {"/".join(it.path) for it in features if it.classes}
        own = {name: it for name, it in reader._classes_by_field().items() if name not in declared}
        if own and self._choices.apply_card and first.names[0] != files.names[0]:
            features += _like_training(own, make(self._paths(first), folder.options, settings)._classes_by_field())
        typed = self._typed(reader, features=features, types=reader.types)
        if columns := self._settings.get("columns"):
            return Table(typed, lambda source: source.select(*map(str, columns)), UNAPPLIED)
        return Table(typed, _as_it_is)

    def _text(self, files: FileSet) -> Table:
        if not isinstance(unit := self._settings.get("sample_by") or "line", str) or unit not in SEPARATORS:
            raise LoaderError(f"{self._config.card.path} sets sample_by to {unit!r}, not to one of {list(SEPARATORS)}")
        plain = unit == "line" and not self._settings.get("keep_linebreaks")
        reader = TextReader(files, self._encoding, False) if plain else PassageReader(files, self._encoding, unit)
        features = self._config.card.features if self._choices.apply_card else []
        if len(features) != 1 or (name := features[0].path[0]) == "text":
            return Table(reader, _as_it_is, UNAPPLIED * (not plain))
        return Table(reader, lambda source: source.rename({"text": name}), UNAPPLIED)

    def _csv(self, files: FileSet, first: FileSet) -> Table:
        settings = {key: it for key, it in self._settings.items() if key in LAYOUT_SETTINGS + PANDAS_SETTINGS}
        features, more = self._config.card.features, sorted(settings.keys() - set(LAYOUT_SETTINGS))
        strings = tuple(it.path[0] for it in features if it.dtype in conversions.TEXT)
        tidy = functools.partial(_tidy_csv, files, settings, strings)
        if self._choices.tidy_csv:
            if more:
                raise ValueError(f"{self._config.card.path} sets {more[0]}, so tidy_csv=True needs apply_card=False")
            return self._spelled(tidy(), {field_name(name): name for name in _header(files, settings)})
        # `datasets` looks up numeric cells among the class names only if the config itself has the features.
        by_name = "features" in self._settings
        text = [it.path[0] for it in features if (it.classes and by_name) or it.dtype.startswith("decimal")]
        types = first_types(first, settings, {it.path[0] for it in features})
        types = CsvTypes((*types.text, *strings, *text), types.floats)
        csv = CsvReader(files, settings, types, tidy, self._choices.python_values)
        return self._spelled(csv, csv.spellings)._replace(changed_default=UNAPPLIED * bool(more or text))

    def _spelled(self, reader: FileReader, spellings: Mapping[str, str]) -> Table:
        """CSV columns keep the spelling of their header, as in `datasets`."""

        def rename(source: Source) -> Source:
            known = source._node.fields() or {}
            changed = {old: new for old, new in spellings.items() if old in known and new not in known}
            return source.rename(changed) if changed else source

        fields = {new: old for old, new in spellings.items()}
        return Table(self._typed(reader, field_of=lambda name: fields.get(name, name), numbered_before=True), rename)

    def _typed(
        self,
        reader: FileReader,
        *,
        features: Sequence[Feature] | None = None,
        types: Mapping[str, FieldType] | None = None,
        field_of: Callable[[str], str] = str,
        numbered_before: bool = False,
    ) -> FileReader:
        """With `numbered_before`, columns of class names are numbered even if the card is not applied."""
        card = self._config.card.features
        kinds = reader.fields() or {}
        plain = [it for it in card if it.classes and (len(it.path), it.depth) == (1, 0)]
        before = [it for it in plain if numbered_before and kinds.get(field_of(it.path[0])) == "text"]
        chosen = before if not self._choices.apply_card else card if features is None else features
        chosen = [it for it in chosen if it.dtype != "json" or self._choices.python_values]
        applied = features_to_apply(chosen, reader, types or {}, field_of)
        classes = {field_of(it.path[0]): it.classes for it in plain}
        classes |= {"/".join(it.path): it.classes for it in applied if it.classes}
        if not applied and not classes:
            return reader
        return TypedReader(reader, applied, classes, self._config.folder, [field_of(it.path[0]) for it in before])


def _as_it_is(source: Source) -> Source:
    return source


def _like_training(own: Mapping[str, Sequence[str]], trained: Mapping[str, Sequence[str]]) -> list[Feature]:
    """Features that number each field's classes as the first split does, followed by any that it lacks."""
    return [
        Feature((name,), conversions.LABEL, 0, tuple(dict.fromkeys([*trained[name], *classes])))
        for name, classes in own.items()
        if trained.get(name, classes) != classes and not set(classes).isdisjoint(trained[name])
    ]


def _tidy_csv(files: FileSet, settings: Mapping[str, Any], strings: Sequence[str]) -> ManifestReader:
    text = tuple(name for name in _header(files, settings) if name in strings)
    return ManifestReader(files, _dialect(files, settings)._replace(text=text))


def _dialect(files: FileSet, settings: Mapping[str, Any]) -> Dialect:
    delimiter = (
        settings.get("delimiter") or settings.get("sep") or ("\t" if suffix_of(files.names[0]) == ".tsv" else ",")
    )
    header = tuple(map(str, settings.get("column_names") or settings.get("names") or ())) or 1
    return Dialect(header, delimiter, ".", checked_encoding(settings.get("encoding")), quoting=True)


def _header(files: FileSet, settings: Mapping[str, Any]) -> Sequence[str]:
    if isinstance((dialect := _dialect(files, settings)).header, tuple):
        return dialect.header
    lines = sniff(Unpacked(files), 0, dialect.encoding)[1].splitlines(keepends=True)
    return next(rows_of(lines, dialect.delimiter or ","), (0, []))[1]
