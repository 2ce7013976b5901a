"""Lists a reader's files, and refuses a folder or pattern that would mix splits, lose records or repeat them."""

import contextlib
import dataclasses
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from jax_loader._base.errors import LFS_POINTER, LoaderError
from jax_loader._base.threads import run_all
from jax_loader._formats.finding.numbered import missing_shards, rival_shards, series_in
from jax_loader._formats.finding.split_names import shared_folder, splits_in
from jax_loader._storage.arrays import Strings, decode, encode
from jax_loader._storage.files import FileSet
from jax_loader._storage.listing import NothingFound, Options, Paths, Search, list_files

# Given the files that were found and one that was passed over, whether that one holds data too.
Lookalike: TypeAlias = Callable[[FileSet, FileSet], object]

# Only capitals take a further word: `LICENSE-MIT` is a notice, and `license_plates.txt` is data.
DOCUMENTATION = re.compile(
    r"(^|/)((README|LICEN[CS]E)[-_][^/.]*(\.\d+)*|NOTICE|COPYING|CHANGELOG"
    r"|(?i:readme|licen[cs]e|(md5|sha\d+|check)sums?))(?i:\.(txt|md|rst))?$"
)
METADATA = re.compile(r"\.(json|ya?ml|toml|ini|cfg|xml|pbtxt|idx|index|tfindex|crc|md5|sha\d+|py|sh|ipynb)$", re.I)
_COMPRESSION = re.compile(r"\.(gz|zstd?|bz2|xz)$", re.IGNORECASE)
_SNAPSHOT = re.compile(r".*?/snapshots/[0-9a-f]{6,}(?=/)", re.DOTALL)
POINTER_BYTES = 24, 256
_POINTERS_SAMPLED = 32


class MissingShard(LoaderError, FileNotFoundError):
    """Other files of a dataset show that it lacks one."""


class SeveralSplits(ValueError):
    """A folder holds splits. `splits` has the paths or patterns of each, and `everything` reads them as one."""

    splits: dict[str, list[str]]
    everything: list[str]


def find_data(
    paths: Paths,
    options: Options,
    *,
    keep: Callable[[str], object],
    what: str,
    lookalike: Lookalike | None = None,
    may_be_empty: Callable[[str], object] = lambda _: False,
    classes: Collection[str] | None = None,
) -> FileSet:
    """`find_files` for a reader. Each folder and pattern in `paths` must hold one whole split.

    Args:
        lookalike: Recognises data among the files that `keep` passed over.
        may_be_empty: Given a name, whether a file of no bytes is valid.
        classes: Given for media, where each file is one record: the folders that the user says are classes.
    """
    files, searches = list_files(paths, options, keep=keep, what=what)
    media = classes is not None
    for search in searches:
        found = files if len(search.rows) == len(files) else files.subset(search.rows)
        _refuse_revisions(found)
        _refuse_splits(found, files, searches, classes)
        if lookalike:
            _refuse_lookalikes(files, search, lookalike)
        if not media:
            refuse_missing_shards(found, search.would_match)
            _refuse_copies(found)
    if not media:
        _refuse_empty(files, may_be_empty)
    if searches or not media:
        refuse_pointers(files)
    return files


def find_first(paths: Paths, options: Options, choices: Sequence[Callable[[str], object]], **checks: Any) -> FileSet:
    """`find_data` with the first choice of `keep` that finds a file."""
    paths = list(paths) if isinstance(paths, Iterator) else paths
    for keep in choices[:-1]:
        with contextlib.suppress(NothingFound):
            return find_data(paths, options, keep=keep, **checks)
    return find_data(paths, options, keep=choices[-1], **checks)


def starting_with(magic: bytes) -> Lookalike:
    """Recognises a format by a regular expression for its first bytes."""
    matches = re.compile(magic, re.DOTALL).match
    return lambda _, other: not METADATA.search(other.names[0]) and matches(other.read(0, 0, 32))


def suffix_of(name: str) -> str:
    """The extension under any compression."""
    found = re.search(r"(\.\w+?)?(\.(gz|zstd?|bz2|xz))?$", name.lower())
    return (found and found[1]) or ""


def as_a_list(files: FileSet, which: str = "the files") -> str:
    """The end of a sentence on how to choose files. Names are relative to a root, which a list must keep."""
    keeps_root = not shared_folder(list(files.names))
    return f"pass a list of {which}" + f" (to resume a saved state, with {files.location!r} first in it)" * (
        not keeps_root
    )


def refuse_pointers(files: FileSet) -> None:
    """Git LFS leaves a small text file in place of each file that it has not fetched."""
    small = np.flatnonzero((files.sizes >= POINTER_BYTES[0]) & (files.sizes <= POINTER_BYTES[1]))
    sample = small[:: len(small) // _POINTERS_SAMPLED + 1]
    heads = files.store.read_spans([(file, 0, len(LFS_POINTER)) for file in files.files(sample)]) if len(sample) else []
    for number, head in zip(sample.tolist(), heads, strict=True):
        if head == LFS_POINTER:
            raise LoaderError(f"{files.path(number)} is a Git LFS pointer, not the file itself. Run `git lfs pull`")


def _refuse_revisions(found: FileSet) -> None:
    if b"snapshots/" not in found.names.data.tobytes() and not found.root.endswith(b"/snapshots"):
        return
    folders = {match[0] for name in found.names if (match := _SNAPSHOT.match(f"{decode(found.root)}/{name}"))}
    if len({posixpath.dirname(folder) for folder in folders}) < len(folders):
        raise ValueError(
            f"{found.location} is a Hugging Face cache with several revisions, so records would repeat. Read one, "
            f"such as {found.store.shown(encode(min(folders)))!r}. To read them all, {as_a_list(found)}"
        )


def _refuse_splits(found: FileSet, files: FileSet, searches: Sequence[Search], classes: Collection[str] | None) -> None:
    if not (splits := splits_in(found, media=classes is not None)):
        return
    folders = {posixpath.join(found.store.shown(found.root), name) for name in classes or ()}
    if folders.issuperset(path for own in splits.values() for path in own):
        return
    choices = ", ".join(f"{split}: {own[0] if len(own) == 1 else own!r}" for split, own in splits.items())
    error = SeveralSplits(
        f"{files.location} holds several splits, so a model would train on its held-out data. Read one ({choices}). "
        f"To read them as one, {as_a_list(files)}"
        + ". If they are classes, list them in classes="
        * (classes is not None)
    )
    error.splits = splits
    error.everything = [*(search.shown for search in searches), *map(files.path, range(len(files)))]
    raise error


def _refuse_lookalikes(files: FileSet, search: Search, lookalike: Lookalike) -> None:
    # Writers keep their own summaries and unfinished work under names that start with an underscore.
    names = [name for name in search.passed_over if not DOCUMENTATION.search(name) and not re.search("(^|/)_", name)]
    if not names:
        return
    paths = [posixpath.join(files.root, encode(name)) for name in names]
    sizes, stamps = np.array([file[1:] for file in files.store.look(paths)], np.int64).T.copy()
    others = dataclasses.replace(files, names=Strings.of(names), sizes=sizes, stamps=stamps)
    readable = np.flatnonzero(sizes > 0).tolist()
    for number, is_data in zip(
        readable, run_all(lambda at: lookalike(files, others.subset([at])), readable), strict=True
    ):
        if is_data:
            endings = {"".join(re.findall(r"\.\w+(?:\.(?:gz|zstd?|bz2|xz))?$", name)) for name in files.names}
            pattern = posixpath.join(search.shown, f"**/*{min(endings)}")
            by_pattern = files.whole_folder and len(endings) == 1 and all(endings)
            raise ValueError(
                f"{others.path(number)} seems to hold data, but its name is unlike {files.names[0]!r}, so it would be "
                "left out. To read it, rename it or pass a list of all the files. To leave it out, "
                + (f"pass {pattern!r}" if by_pattern else as_a_list(files, "the others"))
            )


def refuse_missing_shards(found: FileSet, wanted: Callable[[str], object] = bool) -> None:
    """Checks names such as `-00001-of-00003`. A pattern may leave some out, so only `wanted` ones count."""
    series = series_in(found.names)
    if missing := list(filter(wanted, missing_shards(series))):
        others = f" and {len(missing) - 1:,} more are" if len(missing) > 1 else " is"
        raise MissingShard(
            f"The shard {missing[0]}{others} missing from {found.location}. Copy the whole set. To read only those "
            f"that are there, {as_a_list(found, 'them')}"
        )
    if rivals := rival_shards(series):
        raise ValueError(
            f"{found.location} holds {rivals[0]} and {rivals[1]}, which come from two exports, so records may repeat. "
            f"Remove the older set. To read both, {as_a_list(found)}"
        )


def _refuse_copies(found: FileSet) -> None:
    seen: dict[str, str] = {}
    for name in found.names:
        if (other := seen.setdefault(_COMPRESSION.sub("", name), name)) != name:
            raise ValueError(
                f"{found.location} holds both {other} and {name}, so their records would be read twice. Remove one, "
                f"or choose with a pattern. To read both, {as_a_list(found)}"
            )


def _refuse_empty(files: FileSet, may_be_empty: Callable[[str], object]) -> None:
    for number in np.flatnonzero(files.sizes == 0).tolist():
        if _COMPRESSION.search(name := files.names[number]) or not may_be_empty(name):
            raise LoaderError(
                f"{files.path(number)} has no bytes, so a copy or its writer failed. Copy it again. If it is meant to "
                "hold nothing, delete it or pass a list of the other files"
            )
