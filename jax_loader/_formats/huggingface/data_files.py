"""A split's files as a source, through the reader of their format and with the settings of the card."""

import dataclasses
import itertools
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax_loader._base.errors import LoaderError
from jax_loader._base.reporting import warn
from jax_loader._formats.arrow.ipc import ArrowReader
from jax_loader._formats.arrow.parquet import ParquetReader
from jax_loader._formats.folders import AUDIO, IMAGES, VIDEOS
from jax_loader._formats.huggingface.media_folders import METADATA, DescribedFiles, LabelledFiles, parent_folders
from jax_loader._formats.huggingface.repository import Config
from jax_loader._formats.manifest.csv_header import Dialect, field_name, rows_of
from jax_loader._formats.manifest.reader import ManifestReader
from jax_loader._formats.shards import splits_among
from jax_loader._formats.splits import joined
from jax_loader._formats.text import TextReader
from jax_loader._formats.text_lines import checked_encoding, sniff, suffix_of
from jax_loader._formats.webdataset.reader import WebDatasetReader
from jax_loader._nodes.leaves.reader import FileReader
from jax_loader._source import Source, source_of
from jax_loader._storage.files import FileSet
from jax_loader._storage.listing import Options
from jax_loader._storage.unpack import Unpacked

_MEDIA = {"image": IMAGES.suffixes, "audio": AUDIO.suffixes, "video": VIDEOS.suffixes}
# Of two formats with as many files, the earlier is the data.
_SUFFIXES = {"parquet": "parquet", "arrow": "arrow", "json": "jsonl ndjson json", "csv": "csv tsv", "tar": "tar tgz"}
_SUFFIXES |= {**_MEDIA, "text": "txt"}
_FORMATS = {f".{suffix}": kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_BY_PATHS: dict[str, Callable[[list[str], Options], FileReader]] = {
    "parquet": ParquetReader,
    "arrow": ArrowReader,
    "tar": WebDatasetReader,
}
_KNOWN_SETTINGS = {"config_name", "data_files", "data_dir", "default", "description", "version", "features"}
_KNOWN_SETTINGS |= {"sep", "delimiter", "names", "column_names", "encoding", "drop_labels", "drop_metadata"}


class DataFiles:
    def __init__(self, config: Config, options: Options) -> None:
        self._config, self._options, self.location = config, options, config.location
        self._names = list(config.files.names)
        self._format = _format_of([self._names[at] for own in config.splits.values() for at in own], config.location)
        of_format = {split: [at for at in own if self._is_data(at)] for split, own in config.splits.items()}
        self.splits = {split: own for split, own in of_format.items() if own or self._metadata(split)}
        if ignored := sorted(map(str, config.settings.keys() - _KNOWN_SETTINGS)):
            warn(f"The card of {config.location} sets {', '.join(ignored)}, which read_huggingface does not apply")

    def _is_data(self, number: int) -> bool:
        return _FORMATS.get(suffix_of(self._names[number])) == self._format

    def _metadata(self, split: str) -> list[int]:
        if self._format not in _MEDIA or self._config.settings.get("drop_metadata"):
            return []
        return [at for at in self._config.splits[split] if posixpath.basename(self._names[at]) in METADATA]

    def read(self, split: str) -> Source:
        files = self._config.files
        if self._format not in _MEDIA:
            return joined([self._renamed(self._table(self._subset(run))) for run in _sorted_runs(self.splits[split])])
        if not (tables := sorted(self._metadata(split))):
            return source_of(LabelledFiles(files.subset(self.splits[split]), self._format, self._folder_classes()))
        table, folders = self._table(self._subset(tables)), [posixpath.dirname(self._names[at]) for at in tables]
        return self._renamed(DescribedFiles(table, folders, files, self._format), table)

    def _subset(self, numbers: Sequence[int]) -> FileSet:
        return dataclasses.replace(self._config.files.subset(numbers), whole_folder=False)

    def _table(self, files: FileSet) -> FileReader:
        kind, classes = _FORMATS[suffix_of(files.names[0])], self._card_classes()
        if kind in _BY_PATHS:
            reader: FileReader = _BY_PATHS[kind](list(map(files.path, range(len(files)))), self._options)
        elif kind == "text":
            reader = TextReader(files, checked_encoding(self._config.settings.get("encoding")), False)
        else:
            reader = manifest = ManifestReader(files, self._dialect(files))
            texts = [name for name in classes if "text" in map(manifest.fields().get, (name, field_name(name)))]
            if texts:  # The card numbers these labels, and a path or label column is read as it is written.
                reader = manifest = ManifestReader(files, self._dialect(files)._replace(names=tuple(texts)))
            for name in texts:
                manifest.number_labels(name, classes[name])
        reader.classes = classes.get("label") or next(iter(classes.values()), reader.classes)
        return reader

    def _dialect(self, files: FileSet) -> Dialect:
        """`datasets` guesses nothing about a CSV file."""
        settings, suffix = self._config.settings, suffix_of(files.names[0])
        encoding = checked_encoding(settings.get("encoding"))
        if _FORMATS[suffix] != "csv":
            return Dialect(encoding=encoding)
        delimiter = settings.get("delimiter") or settings.get("sep") or ("\t" if suffix == ".tsv" else ",")
        header = tuple(map(str, settings.get("column_names") or settings.get("names") or ())) or 1
        dialect = Dialect(header, delimiter, ".", encoding, quoting=True)
        declared = {it.get("name") for it in self._config.features if it.get("dtype") in ("string", "large_string")}
        return dialect._replace(text=tuple(name for name in _header(files, dialect) if name in declared))

    def _renamed(self, reader: Any, table: FileReader | None = None) -> Source:
        """CSV columns keep the spelling of their header, as in `datasets`."""
        files, source, known = (table or reader).files, source_of(reader), reader.fields()
        if _FORMATS[suffix_of(files.names[0])] != "csv":
            return source
        spellings = {field_name(name): name for name in _header(files, self._dialect(files)) if name not in known}
        changed = {old: new for old, new in spellings.items() if old in known}
        return source.rename(changed) if changed else source

    def _card_classes(self) -> dict[str, tuple[str, ...]]:
        classes = {}
        for feature in self._config.features:
            if isinstance(dtype := feature.get("dtype"), dict) and (names := dtype.get("class_label", {}).get("names")):
                listed = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
                classes[feature["name"]] = tuple(map(str, listed))
        return classes

    def _folder_classes(self) -> Sequence[str] | None:
        """The same for every split. Folders are classes if all files lie equally deep and they are not the splits."""
        drop = self._config.settings.get("drop_labels")
        files = self._config.files.subset([at for own in self.splits.values() for at in own])
        folders = sorted(set(parent_folders(files)))
        level = len({name.count("/") for name in files.names}) == 1
        if drop or (drop is None and not (level and len(folders) > 1 and splits_among(folders) != folders)):
            return None
        return self._card_classes().get("label", folders)


def _format_of(names: Sequence[str], location: str) -> str:
    """The commonest, as in `datasets`. A `metadata.csv` is the data only if there is nothing else."""
    counts = Counter((posixpath.basename(name) not in METADATA, _FORMATS.get(suffix_of(name))) for name in names)
    if known := [(data, kind) for data in (True, False) for kind in _SUFFIXES if counts[data, kind]]:
        return max(known, key=lambda key: (key[0], counts[key]))[1]
    if any(name.endswith(".zip") for name in names):
        raise LoaderError(f"{location} keeps its data in zip archives. Unzip them in a local copy, and read that")
    raise FileNotFoundError(
        f"Found no data files in {location}. If a script makes this dataset, it is never run: read the Parquet files "
        "of the revision refs/convert/parquet instead"
    )


def _header(files: FileSet, dialect: Dialect) -> Iterable[str]:
    if isinstance(dialect.header, tuple):
        return dialect.header
    lines = sniff(Unpacked(files), 0, dialect.encoding)[1].splitlines(keepends=True)
    return next(rows_of(lines, dialect.delimiter or ","), (0, []))[1]


def _sorted_runs(numbers: list[int]) -> list[list[int]]:
    """Readers take files in the order of their names, and a card may give another."""
    starts = [at for at in range(len(numbers)) if not at or numbers[at] < numbers[at - 1]]
    return [numbers[start:stop] for start, stop in itertools.pairwise([*starts, len(numbers)])]
