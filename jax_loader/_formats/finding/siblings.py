"""Finds the other splits beside a held-out one: `train/` for `val/`, or `train.csv` for `test.csv`."""

import contextlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from jax_loader._base.errors import LoaderError
from jax_loader._formats.finding.split_names import TRAIN, mention_in, words_of
from jax_loader._storage.arrays import Strings, decode, encode
from jax_loader._storage.files import FileSet
from jax_loader._storage.store import ABSENT, Store

_LEVELS = 3  # How far up a path the word for its split may be.


def sibling_folders(files: FileSet) -> dict[str, list[str]]:
    """By split, the folders that correspond to the root of `files`. Empty unless that is held out beside training."""
    return _siblings(files.store, decode(files.root), None)


def sibling_files(files: FileSet, keep: Callable[[str], object]) -> dict[str, FileSet]:
    """As `sibling_folders`, for the first of `files`. Each split has all of its shards."""
    found = _siblings(files.store, decode(files.file(0).path), keep)
    return {split: _file_set(files.store, paths) for split, paths in found.items()}


def entries_of(store: Store, folder: str, *, folders: bool) -> list[str]:
    """The names of a folder's own folders, or of its own files. None if it is absent or may not be listed."""
    inner: list[bytes] = []
    own: list[bytes] = []
    with contextlib.suppress(PermissionError, FileNotFoundError, NotADirectoryError, LoaderError):
        # `append` gives None, so nothing is entered or looked up.
        list(store.walk(encode(folder), inner.append, own.append))  # type: ignore[arg-type]
    return sorted(map(decode, inner if folders else own))


def _siblings(store: Store, path: str, keep: Callable[[str], object] | None) -> dict[str, list[str]]:
    parts = path.split("/")
    levels = range(len(parts) - 1, max(len(parts) - 1 - _LEVELS, 0), -1)
    mentions = {level: mention.split for level in levels if (mention := mention_in(parts[level]))}
    own = next(iter(mentions.values()), TRAIN)
    for start in (level for level, split in mentions.items() if split == own != TRAIN):
        found: dict[str | None, list[str]] = {None: ["/".join(parts[:start]) or "/"]}
        for level in range(start, len(parts)):
            found = _descend(store, found, parts[level], keep if level == len(parts) - 1 else None)
        if TRAIN in found:
            return {split: paths for split, paths in found.items() if split and split != own}
    return {}


def _descend(
    store: Store, found: dict[str | None, list[str]], name: str, keep: Callable[[str], object] | None
) -> dict[str | None, list[str]]:
    """One level down in each split, to what corresponds to `name`. With `keep` these are files, or else folders."""
    deeper: dict[str | None, list[str]] = defaultdict(list)
    for split, folders in found.items():
        for folder in folders:
            entries = list(filter(keep, entries_of(store, folder, folders=keep is None) or _guess(store, folder, name)))
            for own, names in _counterparts(name, entries, keep is not None).items():
                if own is None or split in (None, own):
                    deeper[own or split] += [posixpath.join(folder, entry) for entry in names]
    return deeper


def _guess(store: Store, folder: str, name: str) -> list[str]:
    """For a web server that lists nothing, the usual name of the training split."""
    if mention := mention_in(name):
        name = name[: mention.start] + TRAIN + name[mention.stop :]
    with contextlib.suppress(PermissionError, LoaderError):
        return [name] * (store.look([encode(posixpath.join(folder, name))])[0].size != ABSENT)
    return []


def _counterparts(name: str, entries: list[str], are_files: bool) -> dict[str | None, list[str]]:
    """By the split that they mention, the entries that are named most like `name`."""
    ranked: dict[str | None, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    template, words = _parts(name, are_files)
    has_split = mention_in(name) is not None
    for entry in entries:
        if (mention := mention_in(entry)) or not has_split:
            other_template, other_words = _parts(entry, are_files)
            related = has_split and (words <= other_words or other_words <= words)
            likeness = [other_template == template, other_words == words and (has_split or are_files), related]
            if any(likeness):
                ranked[mention and mention.split][likeness.index(True)].append(entry)
    return {split: by_rank[min(by_rank)] for split, by_rank in ranked.items()}


def _parts(name: str, is_file: bool) -> tuple[tuple[str, str], set[str]]:
    """The text around the word for its split, less any shard number, and its other words."""
    mention = mention_in(name)
    before, after = (name[: mention.start], name[mention.stop :]) if mention else ("", name)
    after = re.sub(r"(?<![A-Za-z\d])\d+", "0", after) if is_file else after
    return (before, after), set(mention.rest if mention else words_of(name))


def _file_set(store: Store, paths: list[str]) -> FileSet:
    root = posixpath.dirname(posixpath.commonprefix(paths))
    sizes, stamps = np.array([file[1:] for file in store.look(list(map(encode, paths)))], np.int64).T.copy()
    names = Strings.of(path[len(root) :].lstrip("/") for path in paths)
    return FileSet(store, encode(root), names, sizes, stamps, store.shown(encode(paths[0])))
