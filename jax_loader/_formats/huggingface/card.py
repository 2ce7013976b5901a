"""What the YAML of a dataset card says about one config."""

import itertools
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jax_loader._base.checks import require
from jax_loader._base.errors import LoaderError
from jax_loader._formats.splits import require_choice
from jax_loader._storage.arrays import decode
from jax_loader._storage.confinement import DatasetFolder
from jax_loader._storage.files import FileSet

CARD = "README.md"
_FRONT_MATTER = re.compile(r"\ufeff?\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
_MOST_FEATURES = 100_000  # YAML's aliases can spell far more in a few lines.


class Feature(NamedTuple):
    """A feature that holds no others."""

    path: tuple[str, ...]  # A column, then a name for each struct within it.
    dtype: str  # As the card writes it, such as "int32", "image" or "class_label".
    depth: int = 0  # How many lists enclose it.
    classes: tuple[str, ...] = ()


class Card:
    """A repository with no card has one config, of which nothing is known.

    Attributes:
        settings: The config's own entry, which has such things as a CSV file's `sep`.
        patterns: The files of each split, if the card names them.
        counts: The number of records in each split, where the card gives it.
    """

    def __init__(self, folder: DatasetFolder, config: str | None) -> None:
        file = folder.files([CARD], folder.location)
        self.path, card = file.path(0), _front_matter(file)
        try:
            self.settings = _settings(card, config, folder.location)
            self.patterns = _patterns(self.settings.get("data_files"))
            self.data_dir = posixpath.normpath(self.settings.get("data_dir") or ".")
        except (KeyError, TypeError, AttributeError):
            raise LoaderError(
                f"The configs in {self.path} are malformed. Each needs a config_name, and data_files must be "
                "a pattern, a list of them, or a list of entries with a split and a path"
            ) from None
        try:
            info = _info(card, self.settings.get("config_name"))
            described = _features(self.settings.get("features") or info.get("features") or [], (), 0)
            self.features = list(itertools.islice(described, _MOST_FEATURES))
            self.counts = {str(it["name"]): int(it.get("num_examples") or 0) for it in info.get("splits") or ()}
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError, StopIteration) as error:
            raise LoaderError(
                f"The features or splits in {self.path} are malformed ({type(error).__name__}: {error}). "
                "Correct them in a local copy"
            ) from None


def _front_matter(file: FileSet) -> Mapping[str, Any]:
    if file.size(0) <= 0 or not (found := _FRONT_MATTER.match(decode(file.read(0)))):
        return {}
    yaml = require("yaml", extra="hub", purpose="Reading a dataset card")
    try:
        card = yaml.safe_load(found[1])
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise LoaderError(f"The YAML at the top of {file.path(0)} is invalid: {' '.join(str(error).split())}") from None
    return card if isinstance(card, dict) else {}


def _settings(card: Mapping[str, Any], name: str | None, location: str) -> dict[str, Any]:
    listed = [it for it in card.get("configs") or () if not isinstance(it, str)]  # Old cards list only names.
    configs = {str(config["config_name"]): config for config in listed} or {"default": {}}
    if name is None:
        defaults = [key for key, it in configs.items() if len(configs) == 1 or key == "default" or it.get("default")]
        name = defaults[0] if len(defaults) == 1 else None
    return configs[require_choice("config", name, configs, location)]


def _info(card: Mapping[str, Any], config: Any) -> Mapping[str, Any]:
    infos = card.get("dataset_info") or []
    listed = infos if isinstance(infos, list) else [infos]
    return next((it for it in listed if str(it.get("config_name", "default")) == str(config or "default")), {})


def _patterns(data_files: Any) -> dict[str, list[str]]:
    def patterns(paths: Any) -> list[str]:
        listed = [paths] if isinstance(paths, str) else paths
        return [path if "://" in path else posixpath.normpath(path) for path in listed]

    if not data_files:
        return {}
    if isinstance(data_files, str) or all(isinstance(entry, str) for entry in data_files[:]):
        return {"train": patterns(data_files)}
    return {str(entry["split"]): patterns(entry["path"]) for entry in data_files}


def _features(described: Any, path: tuple[str, ...], depth: int) -> Iterator[Feature]:
    if isinstance(described, str):
        yield Feature(path, described, depth)
    elif isinstance(described, list):
        for member in described:
            yield from _features(member, (*path, str(member["name"])), depth)
    elif key := next((key for key in described or () if key not in ("name", "length", "id")), None):
        inner = described[key]
        if key in ("dtype", "struct"):
            yield from _features(inner, path, depth)
        elif key in ("list", "large_list", "sequence"):
            yield from _features(inner, path, depth + 1)
        elif key == "class_label":
            names = inner.get("names") or ()
            listed = [names[number] for number in sorted(names, key=int)] if isinstance(names, dict) else names
            yield Feature(path, key, depth, tuple(map(str, listed)))
        elif re.fullmatch(r"array\d_d", key):
            yield Feature(path, inner["dtype"], depth + len(inner["shape"]))
        else:
            yield Feature(path, key, depth)
