"""Finds one version of a dataset, laid out as `name/[config/]version/`, and the shards of its splits."""

import dataclasses
import fnmatch
import posixpath
import re
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import LoaderError
from jax_loader._formats.linked_files import folder_of
from jax_loader._formats.splits import require_choice
from jax_loader._storage.arrays import Strings, bounds_of, decode, encode
from jax_loader._storage.files import FileSet
from jax_loader._storage.json_values import parse_json
from jax_loader._storage.listing import Options, Path, find_files, named_files
from jax_loader._storage.store import ABSENT

INFO, FEATURES = "dataset_info.json", "features.json"
FILE_FORMATS = ("tfrecord", "array_record", "parquet")
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_VERSION = re.compile(r"\d+\.\d+\.\d+")


class Shards(NamedTuple):
    files: FileSet  # One that has not been downloaded has the size `ABSENT`.
    bounds: Indices
    file_format: str


class TfdsFolder:
    def __init__(self, path: Path, config: str | None, version: str | None, options: Options) -> None:
        listed = find_files(path, options)
        folder = _choose(listed, config, version, options)
        self.location = posixpath.join(listed.location, folder).rstrip("/")
        root = posixpath.join(listed.root, encode(folder)).rstrip(b"/")
        self._listed, self._root, prefix = listed, root, posixpath.join(folder, "")
        self._numbers = {name[len(prefix) :]: at for at, name in enumerate(listed.names) if name.startswith(prefix)}
        info = self.json(INFO)
        try:
            self._name, self._file_format = info["name"], info.get("fileFormat", "tfrecord")
            self.splits = {split["name"]: split for split in info["splits"]}
            self._bounds = {name: bounds_of(map(int, it.get("shardLengths", ()))) for name, it in self.splits.items()}
        except (KeyError, TypeError, ValueError):
            raise LoaderError(
                f"{self.location}/{INFO} lists no TFDS splits. For a Hugging Face folder, use jl.read_huggingface"
            ) from None

    def text(self, name: str) -> str | None:
        return decode(self._listed.read(self._numbers[name])) if name in self._numbers else None

    def json(self, name: str) -> Any:
        if (text := self.text(name)) is None:
            raise FileNotFoundError(f"{self.location} has no {name}. Copy it too, or use jl.read_tfrecord")
        try:
            return parse_json(text)
        except ValueError as error:
            raise LoaderError(f"{self.location}/{name} is not valid JSON: {error}. Copy it again") from None

    def shards(self, split: str) -> Shards:
        """Converted and renamed datasets keep their old metadata, so the files that are there have the last word."""
        if self._file_format not in FILE_FORMATS:
            raise LoaderError(f"{self.location} is stored as {self._file_format}. Prepare it as one of {FILE_FORMATS}")
        prefixes = {name.partition("-")[0] for name in self._numbers if f"-{split}." in name}
        datasets = [self._name, *(prefixes if len(prefixes) == 1 else ())]
        kinds = (self._file_format, *FILE_FORMATS)
        layouts = [(self._shard_names(dataset, split, kind), kind) for dataset in datasets for kind in kinds]
        names, kind = max(layouts, key=lambda layout: sum(name in self._numbers for name in layout[0]))
        numbers = np.array([self._numbers.get(name, -1) for name in names], np.int64)
        files = dataclasses.replace(
            self._listed.subset(numbers.clip(0)),
            root=self._root,
            names=Strings.of(names),
            sizes=np.where(numbers < 0, ABSENT, self._listed.sizes[numbers]),
            location=self.location,
            whole_folder=False,
        )
        return Shards(files, self._bounds[split], kind)

    def _shard_names(self, dataset: str, split: str, file_format: str) -> list[str]:
        count, template = len(self._bounds[split]) - 1, self.splits[split].get("filepathTemplate", _TEMPLATE)
        total = f"{count:05}"
        for variable, value in {"DATASET": dataset, "SPLIT": split, "FILEFORMAT": file_format}.items():
            template = template.replace(f"{{{variable}}}", value)
        template = template.replace("{SHARD_X_OF_Y}", "{SHARD_INDEX}-of-{NUM_SHARDS}").replace("{NUM_SHARDS}", total)
        return [template.replace("{SHARD_INDEX}", str(shard).zfill(len(total))) for shard in range(count)]


def _choose(files: FileSet, config: str | None, version: str | None, options: Options) -> str:
    """The version's folder, relative to the listing."""
    folders = [posixpath.dirname(name) for name in files.names if posixpath.basename(name) == INFO]
    if "" in folders:
        if config or version:
            raise ValueError(f"{files.location} is already one version of one config. Leave out config= and version=")
        return ""
    versions: dict[str, list[str]] = {}  # By config.
    for parent, name in map(posixpath.split, folders):
        if _VERSION.fullmatch(name):
            versions.setdefault(parent, []).append(name)
    if not versions:
        raise FileNotFoundError(
            f"{files.location} holds no prepared TFDS dataset: no folder such as 1.0.0/ has a {INFO}. "
            "For shards without metadata, use jl.read_tfrecord"
        )
    if config is None:
        config = "" if "" in versions else _default_config(files, list(versions), options)
    if config != "" or "" not in versions:
        config = require_choice("config", config, list(filter(None, versions)), files.location)
    found = sorted(versions[config], key=lambda name: tuple(map(int, name.split("."))))
    newest = [version, *fnmatch.filter(found, str(version or "*"))][-1]
    return posixpath.join(config, require_choice("version", newest, found, files.location))


def _default_config(files: FileSet, configs: list[str], options: Options) -> str | None:
    note = named_files(folder_of(files), [".config/metadata.json"], options)  # Listings leave out hidden files.
    if note.size(0) > 0:
        return parse_json(note.read(0)).get("default_config_name")
    return configs[0] if len(configs) == 1 else None
