"""Which files make up each split of a config: as its card says, or else by the Hub's conventions."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence

from jax_loader._base.checks import LazyModule
from jax_loader._base.errors import LoaderError
from jax_loader._formats.huggingface.card import CARD, Card
from jax_loader._storage.confinement import DatasetFolder
from jax_loader._storage.listing import find_files, has_wildcard, is_url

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
        files: The folder that holds all its files.
        splits: Each split's files, as numbers in `files`, in the order that `datasets` reads them.
    """

    def __init__(self, folder: DatasetFolder, name: str | None) -> None:
        self.folder, self.location, self.card = folder, folder.location, (card := Card(folder, name))
        patterns = [pattern for own in card.patterns.values() for pattern in own]
        folder.check_pattern(card.data_dir, card.path)
        for pattern in patterns:
            whole = pattern if is_url(pattern) or card.data_dir == "." else posixpath.join(card.data_dir, pattern)
            folder.check_pattern(whole, card.path)
            if is_url(pattern):
                raise LoaderError(f"{card.path} takes its data from a URL. Pass that to the reader of its format")
        # A repository may have hundreds of configs, so only this one's folder is listed.
        shared = _common_folder(patterns)
        inner = posixpath.normpath(posixpath.join(card.data_dir, shared))
        self.files = find_files(folder.path if inner == "." else folder.joined(inner), folder.options)
        self._numbers = {posixpath.join(shared, name): at for at, name in enumerate(self.files.names)}
        if patterns:
            self.splits = {split: _matching(own, self._numbers) for split, own in card.patterns.items()}
        else:
            self.splits = _by_convention(self._numbers) or {"train": self.everything()}

    def everything(self) -> list[int]:
        """The files that the config has if it is one split."""
        return _matching(["**"], self._numbers)

    def would_match(self, split: str, name: str) -> bool:
        """Whether a file of this name in `files` would belong to the split."""
        name = next(iter(self._numbers)).removesuffix(self.files.names[0]) + name
        patterns = self.card.patterns.get(split, ["**"])
        return bool(_matching(list(filter(has_wildcard, patterns)), {name: 0}))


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
    splits = next((splits for splits in choices if any(splits.values())), {})
    return {split: numbers for split, numbers in splits.items() if numbers}


def _by_keywords(templates: Sequence[str], names: Mapping[str, int]) -> dict[str, list[int]]:
    splits = {}
    for split, keywords in _KEYWORDS.items():
        candidates = {name: at for name, at in names.items() if any(keyword in name for keyword in keywords)}
        patterns = [template.format(keyword, _SEPARATOR) for keyword in keywords for template in templates]
        splits[split] = _matching(patterns, candidates)
    return splits
