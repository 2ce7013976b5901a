"""Tells from file and folder names whether they belong to several splits, such as `train` and `test`."""

import glob
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from jax_loader._storage.files import FileSet

TRAIN = "train"
_SPLITS = {
    TRAIN: "train training trainset trainingset trainval",
    "validation": "val valid validation valset validset validationset",
    "test": "test testing testset",
    "dev": "dev devset",
    "eval": "eval evaluation evalset",
    "holdout": "holdout heldout",
}
_SPLIT_OF = {word: split for split, words in _SPLITS.items() for word in words.split()}
_STEMS = (b"train", b"val", b"eval", b"test", b"dev", b"holdout", b"heldout")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+")
_EXTENSION = re.compile(r"(\.[a-z][a-z0-9_]{0,11})?(-\d+-of-\d+)?(\.(gz|zstd?|bz2|xz))?$", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"\d+[-_]of[-_]\d+(-[0-9a-f]{8,})?")
_DIGITS = re.compile(r"\d*")
# These say nothing of what a file holds, so `train_images` and `test` are named alike.
_FILLER_WORDS = "data dataset set split file files part shard image images img imgs photos audio clips videos labels"
_FILLER = frozenset(_FILLER_WORDS.split())


class Mention(NamedTuple):
    """The word for a split in the name of one file or folder."""

    split: str
    start: int
    stop: int
    rest: tuple[str, ...]  # As `words_of` gives them.


def mention_in(name: str) -> Mention | None:
    """The last one, since that tells `train_test_split-test` from `train_test_split-train`."""
    for word in reversed(list(_WORD.finditer(name))):
        if split := _SPLIT_OF.get(word[0].lower()):
            return Mention(split, *word.span(), words_of(f"{name[: word.start()]} {name[word.end() :]}"))
    return None


def words_of(name: str) -> tuple[str, ...]:
    """What a name says besides its extension, shard number and filler. `task1` keeps its digit."""
    stem = _SHARD_NUMBER.sub(" ", _EXTENSION.sub("", name, count=1))
    words = (word for word in _WORD.finditer(stem) if word[0].lower() not in _FILLER)
    return tuple(word[0].lower() + _DIGITS.findall(stem, word.end())[0] for word in words)


class _Entry(NamedTuple):
    """A file or folder whose name mentions a split."""

    parent: str  # Empty, or with a final slash.
    name: str
    mention: Mention

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(word.rstrip("0123456789") for word in self.mention.rest)


_Entries = dict[_Entry, list[str]]  # With the files that each holds. A file holds itself.


def splits_in(files: FileSet, *, media: bool = False) -> dict[str, list[str]]:
    """The paths or patterns of each split, if the files belong to several.

    Names that differ only in the word for a split always tell. Other names with such words tell if most files have
    them. The names of `media` files and their folders are everyday words, so they need both kinds of evidence.
    """
    text = files.names.data.tobytes().lower()
    if sum(stem in text for stem in _STEMS) < 2:
        return {}
    names = list(files.names)
    top = shared_folder(names)
    entries = _mentions(names, top)
    if media:
        above = posixpath.join(files.store.shown(files.root), top).rstrip("/").split("/")[-2:]
        if any(mention and not mention.rest for mention in map(mention_in, above)):
            # A split that was drawn from pooled photos may keep their old names.
            entries = {entry: held for entry, held in entries.items() if held != [entry.parent + entry.name]}
        telling = _rivals(entries, lambda entry: _media_keys(entry, entries[entry]))
        telling = telling if _are_most(telling, names) else {}
    elif telling := _rivals(entries, lambda entry: [(entry.parent, entry.words)]):
        depths = {entry.parent.count("/") for entry in telling}
        telling = {entry: held for entry, held in entries.items() if entry.parent.count("/") in depths}
    else:
        terse = {entry: held for entry, held in entries.items() if " " not in entry.name}
        telling = terse if _are_most(terse, names) else {}
    by_split = _by_split(telling)
    root = files.store.shown(files.root)
    return {split: _patterns(root, own) for split, own in sorted(by_split.items())} if len(by_split) > 1 else {}


def shared_folder(names: list[str]) -> str:
    """The folder that holds all of them: empty, or with a final slash."""
    shared = posixpath.commonprefix(names)
    return shared[: shared.rfind("/") + 1]


def _mentions(names: list[str], top: str) -> _Entries:
    hint = re.compile("|".join(map(bytes.decode, _STEMS)))
    folders: dict[str, list[_Entry]] = {}
    entries: _Entries = defaultdict(list)
    for name in names:
        folder = name[: name.rfind("/") + 1]
        if folder not in folders:
            folders[folder] = list(_entries_of(top, folder[len(top) :]))
        base = name[len(folder) :]
        for entry in (*folders[folder], *(_entries_of(folder, base) if hint.search(base.lower()) else ())):
            entries[entry].append(name)
    return entries


def _entries_of(parent: str, path: str) -> Iterator[_Entry]:
    for name in path.split("/"):
        if mention := mention_in(name):
            yield _Entry(parent, name, mention)
        parent += f"{name}/"


def _rivals(entries: _Entries, keys: Callable[[_Entry], Iterable[Hashable]]) -> _Entries:
    """Those that share a key with an entry of another split."""
    groups: dict[Hashable, list[_Entry]] = defaultdict(list)
    for entry in entries:
        for key in keys(entry):
            groups[key].append(entry)
    mixed = (group for group in groups.values() if len({entry.mention.split for entry in group}) > 1)
    return {entry: entries[entry] for group in mixed for entry in group}


def _media_keys(entry: _Entry, held: list[str]) -> Iterator[Hashable]:
    yield entry.parent, entry.words
    path = f"{entry.parent}{entry.name}/"
    if held[0].startswith(path):  # Folders may also share a word of their names, or a class.
        yield from ((entry.parent, word) for word in entry.words if " " not in entry.name)
        yield from {
            (entry.parent, "/", name[len(path) : end]) for name in held if (end := name.find("/", len(path))) > 0
        }


def _are_most(entries: _Entries, names: list[str]) -> bool:
    """Whether they hold half of the files, or are half of what their folders list."""
    if not entries:
        return False
    parents = {entry.parent for entry in entries}
    if len(parents) == 1:
        (parent,) = parents
        listed = {name[len(parent) :].partition("/")[0] for name in names if name.startswith(parent)}
        if parent == shared_folder(names) and 2 * len(entries) >= len(listed):
            return True
    return 2 * len({name for held in entries.values() for name in held}) >= len(names)


def _by_split(entries: _Entries) -> dict[str, list[_Entry]]:
    """By the word as it is written. A folder speaks for all that it holds."""
    found: dict[str, list[_Entry]] = defaultdict(list)
    words: dict[str, str] = {}
    taken: set[str] = set()
    for entry in sorted(entries, key=lambda entry: (entry.parent.count("/"), entry.parent, entry.name)):
        if entries[entry][0] not in taken:
            taken.update(entries[entry])
            word = entry.name[entry.mention.start : entry.mention.stop].lower()
            found[words.setdefault(entry.mention.split, word)].append(entry)
    return found


def _patterns(root: str, entries: list[_Entry]) -> list[str]:
    if len(entries) == 1:
        return [posixpath.join(root, entries[0].parent, entries[0].name)]
    return [posixpath.join(root, pattern) for pattern in sorted(set(map(_pattern, entries)))]


def _pattern(entry: _Entry) -> str:
    """A glob for the names that have this word at the same depth, between the same marks."""
    _, start, stop, _ = entry.mention
    before, after = entry.name[:start], entry.name[stop:]
    opening, closing = ("[0-9]" if mark.isdigit() else glob.escape(mark) for mark in (before[-1:], after[:1]))
    folders = "*/" * entry.parent.count("/")
    return folders + "*" * bool(before) + opening + entry.name[start:stop] + closing + "*" * bool(after)
