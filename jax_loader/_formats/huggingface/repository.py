"""Which files make up each config and split of a repository: as its card says, or else by the Hub's conventions."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax_loader._base.checks import LazyModule, require
from jax_loader._base.errors import LoaderError
from jax_loader._formats.splits import require_choice
from jax_loader._storage.arrays import decode
from jax_loader._storage.files import FileSet
from jax_loader._storage.listing import Options, Path, find_files, has_wildcard, named_files

CARD = "README.md"
FRONT_MATTER = re.compile(r"\ufeff?\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
SHARDED = re.compile(r"data/([^/]+?)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_NOT_DATA = (CARD, "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "dummy_data.zip")
_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_IN_FOLDER_NAMES = ("**/{0}/**", "**/{0}{1}*/**", "**/*{1}{0}/**", "**/*{1}{0}{1}*/**")
_IN_FILE_NAMES = ("**/{0}{1}*", "**/*{1}{0}{1}*")
_SEPARATOR = "[-._ 0-9]"
fsspec_utils = LazyModule("fsspec.utils")


class Config:
    """One config of a repository.

    Attributes:
        settings: What the card says of it, such as a CSV file's `sep`.
        features: The card's list of its features, if there is one.
        files: The folder that holds all its files.
        splits: Each split's files, as numbers in `files`, in the order that `datasets` reads them.
    """

    def __init__(self, path: Path, name: str | None, options: Options) -> None:
        card_file = named_files(path, [CARD], options)
        self.location, card = card_file.location, _card(card_file)
        try:
            self.settings = _settings(card, name, self.location)
            self.features = self.settings.get("features") or _features(card, self.settings.get("config_name"))
            patterns = _declared(self.settings.get("data_files"))
            data_dir = posixpath.normpath(self.settings.get("data_dir") or ".")
        except (KeyError, TypeError, AttributeError):
            raise LoaderError(
                f"The configs in {card_file.path(0)} are malformed. Each needs a config_name, and data_files must be "
                "a pattern, a list of them, or a list of entries with a split and a path"
            ) from None
        for pattern in (data_dir, *(pattern for own in patterns.values() for pattern in own)):
            if "://" in pattern or pattern.split("/")[0] in ("", ".."):
                raise LoaderError(f"{card_file.path(0)} names {pattern!r}, which is outside the repository")
        # A repository may have hundreds of configs, so only this one's folder is listed.
        folder = _common_folder(pattern for own in patterns.values() for pattern in own)
        inner = posixpath.normpath(posixpath.join(data_dir, folder))
        self.files = find_files(path if inner == "." else posixpath.join(str(path), inner), options)
        names = {posixpath.join(folder, name): at for at, name in enumerate(self.files.names)}
        if patterns:
            self.splits = {split: _matching(own, names) for split, own in patterns.items()}
        else:
            self.splits = _by_convention(names)


def _card(file: FileSet) -> Mapping[str, Any]:
    if file.size(0) <= 0 or not (found := FRONT_MATTER.match(decode(file.read(0)))):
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


def _features(card: Mapping[str, Any], config: Any) -> list[Any]:
    infos = card.get("dataset_info") or []
    for info in infos if isinstance(infos, list) else [infos]:
        if info.get("config_name", "default") == (config or "default"):
            return info.get("features") or []
    return []


def _declared(data_files: Any) -> dict[str, list[str]]:
    def patterns(paths: Any) -> list[str]:
        return [posixpath.normpath(path) for path in ([paths] if isinstance(paths, str) else paths)]

    if not data_files:
        return {}
    if isinstance(data_files, str) or all(isinstance(entry, str) for entry in data_files[:]):
        return {"train": patterns(data_files)}
    return {str(entry["split"]): patterns(entry["path"]) for entry in data_files}


def _common_folder(patterns: Iterable[str]) -> str:
    folder = posixpath.commonpath([posixpath.dirname(pattern) for pattern in patterns] or [""])
    while has_wildcard(folder):
        folder = posixpath.dirname(folder)
    return folder


def _matching(patterns: Sequence[str], names: Mapping[str, int]) -> list[int]:
    """Pattern by pattern, and each file once."""
    found: dict[str, None] = {}
    for pattern in patterns:
        if pattern in names:
            found[pattern] = None
        elif has_wildcard(pattern):
            # fsspec takes `**` only as a whole part of a path, but cards also have `data/**.csv`.
            glob = re.sub(r"(?<=[^/*])\*\*+", "*", re.sub(r"(^|/)\*\*(?=[^/])", r"\1**/*", pattern))
            matches = re.compile(fsspec_utils.glob_translate(glob)).match
            found |= dict.fromkeys(sorted(name for name in names if matches(name) and _is_data(name)))
        else:
            raise FileNotFoundError(f"The dataset card lists {pattern}, which is missing. Download it again")
    return [names[name] for name in found]


def _is_data(name: str) -> bool:
    return posixpath.basename(name) not in _NOT_DATA and "/__" not in f"/{posixpath.dirname(name)}"


def _by_convention(names: Mapping[str, int]) -> dict[str, list[int]]:
    sharded: dict[str, list[int]] = {split: [] for split in _KEYWORDS}
    for name in sorted(names):
        if match := SHARDED.fullmatch(name):
            sharded.setdefault(match[1], []).append(names[name])
    choices = (
        [sharded] if any(sharded.values()) else (_by_keywords(it, names) for it in (_IN_FOLDER_NAMES, _IN_FILE_NAMES))
    )
    splits = next((splits for splits in choices if any(splits.values())), None) or {"train": _matching(["**"], names)}
    return {split: numbers for split, numbers in splits.items() if numbers}


def _by_keywords(templates: Sequence[str], names: Mapping[str, int]) -> dict[str, list[int]]:
    splits = {}
    for split, keywords in _KEYWORDS.items():
        candidates = {name: at for name, at in names.items() if any(keyword in name for keyword in keywords)}
        patterns = [template.format(keyword, _SEPARATOR) for keyword in keywords for template in templates]
        splits[split] = _matching(patterns, candidates)
    return splits
