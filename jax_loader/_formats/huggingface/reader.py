"""A Hugging Face dataset: a repository of data files, or a `save_to_disk` folder."""

import posixpath
import re

from jax_loader._base.errors import LoaderError, escaping_errors
from jax_loader._formats.arrow.ipc import ArrowReader
from jax_loader._formats.huggingface.data_files import DataFiles
from jax_loader._formats.huggingface.file_checks import current_snapshot
from jax_loader._formats.huggingface.repository import Config
from jax_loader._formats.huggingface.tables import Choices
from jax_loader._formats.splits import SplitSlice, cut, read_splits, require_choice
from jax_loader._source import Source, source_of
from jax_loader._storage.confinement import DatasetFolder
from jax_loader._storage.files import FileSet
from jax_loader._storage.json_values import parse_json
from jax_loader._storage.listing import Options, Path, is_url, with_index

_DEFAULTS = Choices()


@escaping_errors()
def read_huggingface(
    path: Path,
    split: str,
    *,
    config: str | None = None,
    apply_card: bool = True,
    check_files: bool = True,
    tidy_csv: bool = False,
    python_values: bool = True,
    trust_paths: bool = False,
    index: Path | None = None,
    storage_options: Options = None,
) -> Source:
    """Reads a Hugging Face dataset in place, without `datasets` and without converting it. It runs no dataset script.

    The card's YAML gives the configs and splits, or else the names of the files do, as on the Hub. Files may be
    Parquet, Arrow, JSON, CSV, text, WebDataset, or images, sounds and videos, with class folders or a `metadata` table.
    Media stay encoded, and nested columns are `a/b` fields.

    Args:
        path: A clone or a `save_to_disk` folder, local or an fsspec URL such as `"hf://datasets/ylecun/mnist"`.
        split: As `datasets` writes it: `"train"`, `"train[:90%]"`, `"train[:500]+test"` or `"all"`.
        config: By default, the card's default or only one.
        apply_card: Applies the card's features and settings. If false, it applies only the names of plain class labels
            and a CSV file's separator, column names, text columns and encoding.
        check_files: Refuses a split that lacks shards, has more or fewer records than the card counts, or mixes
            formats or revisions. If false, it reads whatever files the Hub's conventions choose.
        tidy_csv: Reads CSV cells as `read_manifest` does, which strips spaces and knows spreadsheets' numbers. By
            default they have the values that `datasets` gives.
        python_values: As in `read_parquet`. If false, long numbers in columns of floats are rounded too.
        trust_paths: Follows paths and symbolic links that lead outside the folder.
        index: The folder or URL that `jax-loader index --index` wrote to, if the index is not beside the data.
        storage_options: Passed to fsspec, for tokens and endpoints.

    Raises:
        ValueError: If the split or config is unknown. The message lists those that exist.
    """
    storage_options = with_index(storage_options, index, path)
    folder = DatasetFolder(path, storage_options, trust_paths)
    dataset = open_dataset(folder, config, Choices(apply_card, check_files, tidy_csv, python_values))

    def read(part: SplitSlice) -> Source:
        source = dataset.read(part.name)
        return cut(source, part.rows(len(source)))

    return read_splits(split, dataset.splits, dataset.location, read)


class SavedDataset:
    """What `save_to_disk` wrote of a `DatasetDict`, which has a folder for each split, or of one `Dataset`."""

    def __init__(self, folder: DatasetFolder, markers: FileSet, choices: Choices) -> None:
        self.location, self._folder, self._choices = folder.location, folder, choices
        number = int(markers.sizes.argmax())
        try:
            saved = parse_json(markers.read(number))
            if "splits" in saved:
                self.splits = {name: posixpath.basename(name) for name in saved["splits"]}
            else:
                self.splits = {re.split(r"[\[+]", saved.get("_split") or "train")[0]: ""}
        except (ValueError, TypeError, AttributeError) as error:
            raise LoaderError(f"{markers.path(number)} is damaged: {error}. Copy it again") from None
        for name in self.splits.values():
            folder.check_pattern(name or ".", markers.path(number))

    def read(self, split: str) -> Source:
        folder, name = self._folder, self.splits[split]
        path = folder.joined(name) if name else folder.path
        return source_of(ArrowReader(path, folder.options, self._choices.for_tables(folder)))


def open_dataset(folder: DatasetFolder, config: str | None, choices: Choices = _DEFAULTS) -> SavedDataset | DataFiles:
    name = folder.location
    if not is_url(name) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not posixpath.exists(name):
        raise FileNotFoundError(f"{name} does not exist. For the Hub's repository, pass 'hf://datasets/{name}'")
    snapshot = current_snapshot(folder) if choices.check_files else None
    folder = snapshot or folder
    markers = folder.files(["dataset_dict.json", "state.json", "dataset_info.json"], folder.location)
    if markers.size(0) > 0 or markers.sizes[1:].min() > 0:
        if config is not None:
            require_choice("config", config, (), folder.location)
        return SavedDataset(folder, markers.subset([0, 1]), choices)
    return DataFiles(Config(folder, config), choices, regrouped=snapshot is not None)
