"""A split's files as a source."""

import itertools
import posixpath
from collections import Counter
from collections.abc import Sequence

from jax_loader._base.errors import LoaderError
from jax_loader._formats.finding.data_files import refuse_pointers
from jax_loader._formats.finding.split_names import TRAIN, mention_in
from jax_loader._formats.huggingface import file_checks
from jax_loader._formats.huggingface.changed_defaults import UNCHECKED, add_advice, all_of
from jax_loader._formats.huggingface.false_splits import corrected_splits
from jax_loader._formats.huggingface.media_folders import METADATA, DescribedFiles, LabelledFiles, parent_folders
from jax_loader._formats.huggingface.repository import Config
from jax_loader._formats.huggingface.tables import Choices, Tables
from jax_loader._formats.recognition import hub_format, main_format, unsupported
from jax_loader._formats.splits import joined
from jax_loader._nodes.leaves.reader import Reader
from jax_loader._source import Source, source_of

_MEDIA = ("image", "audio", "video")
# Of two formats with as many files, the earlier is the data.
_READABLE = ("Parquet", "Arrow", "JSON", "CSV", "tar", *_MEDIA, "text")


class DataFiles:
    """`regrouped` says that `check_files=False` would choose other files."""

    def __init__(self, config: Config, choices: Choices, *, regrouped: bool = False) -> None:
        self._config, self._checks, self.location = config, choices.check_files, config.location
        self._names, self._tables = list(config.files.names), Tables(config, choices)
        if self._checks:
            file_checks.check_config(config)
        self._format = self._format_of([self._names[at] for own in config.splits.values() for at in own])
        by_convention = config.splits
        if self._checks:
            config.splits = corrected_splits(config, self._format, media=self._format in _MEDIA)
        self._regrouped = {
            split for split, own in config.splits.items() if regrouped or own != by_convention.get(split)
        }
        of_format = {split: [at for at in own if self._is_data(at)] for split, own in config.splits.items()}
        self.splits = {split: own for split, own in of_format.items() if own or self._has_others(split)}

    def _is_data(self, number: int) -> bool:
        return hub_format(self._names[number]) == self._format

    def _has_others(self, split: str) -> bool:
        if self._format in _MEDIA:
            return bool(self._metadata(split))
        return self._checks and bool(file_checks.strays(self._config, split, self._format))

    def _metadata(self, split: str) -> list[int]:
        if self._config.card.settings.get("drop_metadata"):
            return []
        return [at for at in self._config.splits[split] if posixpath.basename(self._names[at]) in METADATA]

    def read(self, split: str) -> Source:
        source = self._media(split) if self._format in _MEDIA else self._records(split)
        if self._checks:
            file_checks.check_count(self._config, split, len(source))
        return source

    def _records(self, split: str) -> Source:
        numbers, sizes = self.splits[split], self._config.files.sizes
        if self._checks:
            file_checks.check_split(self._config, split, numbers, self._format)
        first = next(at for own in (self.splits.get(TRAIN, ()), *self.splits.values()) for at in own)
        runs = _sorted_runs(numbers)
        if self._format in ("Parquet", "Arrow", "tar"):
            runs = [filled for run in runs if (filled := [at for at in run if sizes[at]])] or runs
        tables = [self._tables.open(run, first) for run in runs]
        return joined([table.finish(self._source(split, table.reader, table.changed_default)) for table in tables])

    def _media(self, split: str) -> Source:
        config, files = self._config, self._config.files.subset(self.splits[split])
        if self._checks:
            refuse_pointers(files)
        if not (numbers := sorted(self._metadata(split))):
            if self._checks and not config.card.patterns and not config.card.settings.get("drop_metadata"):
                file_checks.check_metadata(config)
            config.folder.check_links(files)
            return self._source(split, LabelledFiles(files, self._format, self._folder_classes()))
        refuse_pointers(config.files.subset(numbers))
        first = next(at for name in (TRAIN, split) if name in self.splits for at in self._metadata(name))
        table, folders = self._tables.open(numbers, first), [posixpath.dirname(self._names[at]) for at in numbers]
        reader = DescribedFiles(table.reader, folders, config.files, self._format, config.folder)
        return table.finish(self._source(split, reader, table.changed_default))

    def _source(self, split: str, reader: Reader, changed_default: str = "") -> Source:
        add_advice(reader, all_of(UNCHECKED * (split in self._regrouped), changed_default))
        return source_of(reader)

    def _folder_classes(self) -> Sequence[str] | None:
        """The same for every split. Folders are classes if all files lie equally deep and they are not the splits."""
        drop = self._config.card.settings.get("drop_labels")
        files = self._config.files.subset([at for own in self.splits.values() for at in own])
        folders = sorted(set(parent_folders(files)))
        level = len({name.count("/") for name in files.names}) == 1
        if drop or (drop is None and not (level and len(folders) > 1 and not all(map(mention_in, folders)))):
            return None
        return next((it.classes for it in self._config.card.features if it.path == ("label",) and it.classes), folders)

    def _format_of(self, names: Sequence[str]) -> str:
        """The commonest, as in `datasets`. A `metadata.csv` is the data only if there is nothing else."""
        counts = Counter((posixpath.basename(name) not in METADATA, hub_format(name)) for name in names)
        others = sorted({name for _, name in counts if name} - set(_READABLE)) * self._checks
        if known := [(data, name) for data in (True, False) for name in (*_READABLE, *others) if counts[data, name]]:
            if (found := max(known, key=lambda key: (key[0], counts[key]))[1]) in others:
                raise LoaderError(unsupported(found, self.location))
            return found
        if main := main_format(names):
            raise LoaderError(unsupported(main.name, self.location))
        if any(name.endswith(".zip") for name in names):
            raise LoaderError(
                f"{self.location} keeps its data in zip archives. Unzip them in a local copy, and read that"
            )
        raise FileNotFoundError(
            f"Found no data files in {self.location}. If a script makes this dataset, it is never run: read the "
            "Parquet files of the revision refs/convert/parquet instead"
        )


def _sorted_runs(numbers: list[int]) -> list[list[int]]:
    """Readers take files in the order of their names, and a card may give another."""
    starts = [at for at in range(len(numbers)) if not at or numbers[at] < numbers[at - 1]]
    return [numbers[start:stop] for start, stop in itertools.pairwise([*starts, len(numbers)])]
