"""A Hugging Face dataset: a repository of data files, or a `save_to_disk` folder."""

import posixpath
import re

from jax_loader._base.errors import LoaderError
from jax_loader._formats.arrow.ipc import read_arrow
from jax_loader._formats.huggingface.data_files import DataFiles
from jax_loader._formats.huggingface.repository import Config
from jax_loader._formats.splits import SplitSlice, cut, read_splits, require_choice
from jax_loader._source import Source
from jax_loader._storage.files import FileSet
from jax_loader._storage.json_values import parse_json
from jax_loader._storage.listing import Options, Path, is_url, named_files


def read_huggingface(path: Path, split: str, *, config: str | None = None, storage_options: Options = None) -> Source:
    """Reads a Hugging Face dataset in place, without `datasets` and without converting it. It runs no dataset script.

    The card's YAML gives the configs and splits, or else the names of the files do, as on the Hub. Files may be
    Parquet, Arrow, JSON, CSV, text, WebDataset, or images, sounds and videos, with class folders or a `metadata` table.
    Media stay encoded, and nested columns are `a/b` fields.

    Args:
        path: A clone or a `save_to_disk` folder, local or an fsspec URL such as `"hf://datasets/ylecun/mnist"`.
        split: As `datasets` writes it: `"train"`, `"train[:90%]"`, `"train[:500]+test"` or `"all"`.
        config: By default, the card's default or only one.
        storage_options: Passed to fsspec, for tokens and endpoints.

    Raises:
        ValueError: If the split or config is unknown. The message lists those that exist.
    """
    dataset = open_dataset(path, config, storage_options)

    def read(part: SplitSlice) -> Source:
        source = dataset.read(part.name)
        return cut(source, part.rows(len(source)))

    return read_splits(split, dataset.splits, dataset.location, read)


class SavedDataset:
    """What `save_to_disk` wrote of a `DatasetDict`, which has a folder for each split, or of one `Dataset`."""

    def __init__(self, path: Path, markers: FileSet, options: Options) -> None:
        self.location, self._options, number = markers.location, options, int(markers.sizes.argmax())
        try:
            saved = parse_json(markers.read(number))
            if "splits" in saved:
                self.splits = {name: posixpath.join(str(path), posixpath.basename(name)) for name in saved["splits"]}
            else:
                self.splits = {re.split(r"[\[+]", saved.get("_split") or "train")[0]: str(path)}
        except (ValueError, TypeError, AttributeError) as error:
            raise LoaderError(f"{markers.path(number)} is damaged: {error}. Copy it again") from None

    def read(self, split: str) -> Source:
        return read_arrow(self.splits[split], storage_options=self._options)


def open_dataset(path: Path, config: str | None, options: Options) -> SavedDataset | DataFiles:
    if not is_url(str(path)) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(path)) and not posixpath.exists(path):
        raise FileNotFoundError(f"{path} does not exist. For the Hub's repository, pass 'hf://datasets/{path}'")
    markers = named_files(path, ["dataset_dict.json", "state.json", "dataset_info.json"], options)
    if markers.size(0) > 0 or markers.sizes[1:].min() > 0:
        if config is not None:
            require_choice("config", config, (), markers.location)
        return SavedDataset(path, markers.subset([0, 1]), options)
    return DataFiles(Config(path, config, options), options)
