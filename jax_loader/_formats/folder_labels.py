"""Labels files by the folder that they lie in."""

import functools
import posixpath
import unicodedata
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.threads import run_all
from jax_loader._formats.classes import Classes, advice_for, counted_up, like_training, some
from jax_loader._formats.finding.data_files import SeveralSplits
from jax_loader._formats.finding.siblings import entries_of, sibling_folders
from jax_loader._formats.finding.split_names import mention_in
from jax_loader._storage.arrays import decode, encode
from jax_loader._storage.files import FileSet
from jax_loader._storage.store import Store

_LARGEST_NUMBER = 1000  # Folders named by larger, scattered numbers are years or ids.


class FolderLabels(NamedTuple):
    classes: Classes
    labels: NDArray[np.int32]  # Of each file.
    changed_default: str | None = None


def label_by_folder(files: FileSet, classes: Classes | None, keep: Callable[[str], object]) -> FolderLabels | None:
    """`None` for a flat folder. `keep` chooses the files that count, in this split and in its siblings."""
    if classes == ():
        return None
    numbers: dict[str, int] = {}
    codes = np.fromiter((numbers.setdefault(_top(name), len(numbers)) for name in files.names), np.int32, len(files))
    folders = [_composed(folder) for folder in numbers]
    if folders == [""]:
        if classes is None:
            return None
        folders = [_composed(decode(posixpath.basename(files.root)))]
        if folders[0] not in classes:
            raise ValueError(f"{files.location} has no class folders, so classes= cannot label it. Leave it out")
    if "" in folders:
        loose = files.names.take(np.flatnonzero(codes == numbers[""]))
        raise ValueError(
            f"{files.location} holds files with no class ({some(loose)}) beside class folders. Move them into one, "
            f"skip them with the pattern {posixpath.join(files.store.shown(files.root), '*', '*')!r}, "
            "or pass classes=[] to read everything without labels"
        )
    changed_default = None
    if classes is None:
        own = tuple(sorted(set(folders)))
        _refuse_wrapper(files, own)
        if (classes := _default_classes(files, own, keep))[: len(own)] != own:
            changed_default = advice_for(own, "the sorted names of its own folders")
    labels = {name: label for label, name in enumerate(classes)}
    if unknown := [folder for folder in folders if folder not in labels]:
        raise ValueError(
            f"{files.location} has folders that classes= does not list: {some(unknown)}. "
            "Add them, or pass a list of only the folders to read"
        )
    return FolderLabels(classes, np.array([labels[folder] for folder in folders], np.int32)[codes], changed_default)


def _default_classes(files: FileSet, own: Classes, keep: Callable[[str], object]) -> Classes:
    names_in, siblings = functools.partial(_class_folders, files.store, keep), sibling_folders(files)
    # A user who chooses some of the classes chooses them in the training split too.
    if siblings and not files.whole_folder and names_in([decode(files.root)]) != own:
        siblings = {}
    return like_training(own, siblings, names_in, _ordered, files.location)


def _ordered(names: Collection[str]) -> Classes:
    numbers = counted_up(names, max(_LARGEST_NUMBER, 2 * len(names)))
    return numbers if numbers and set(numbers).issuperset(names) else tuple(sorted(names))


def _class_folders(store: Store, keep: Callable[[str], object], roots: list[str]) -> Classes:
    found = set()
    for root in roots:
        names = entries_of(store, root, folders=True)
        filled = run_all(functools.partial(_holds_a_file, store, keep), [posixpath.join(root, it) for it in names])
        found.add(tuple(sorted({_composed(name) for name, holds in zip(names, filled, strict=True) if holds})))
    if len(found := found - {()}) > 1:
        raise ValueError(
            f"Cannot tell which classes a model is trained on: {some([store.shown(encode(it)) for it in roots])} "
            "have different ones. Pass the training source's .classes as classes="
        )
    return found.pop() if found else ()


class _Found(Exception):
    """Ends a walk at its first file, since a training split may have millions."""


def _holds_a_file(store: Store, keep: Callable[[str], object], folder: str) -> bool:
    def stop_at(name: bytes) -> bool:
        if keep(decode(name)):
            raise _Found
        return False

    try:
        return any(store.walk(encode(folder), bool, stop_at))
    except _Found:
        return True


def _refuse_wrapper(files: FileSet, classes: Sequence[str]) -> None:
    if len(classes) > 1:
        return
    inner, mention = {_top(name.partition("/")[2]) for name in files.names}, mention_in(classes[0])
    is_split = mention is not None and not mention.rest
    if is_split or (len(inner) > 1 and all(inner)):
        path = posixpath.join(files.store.shown(files.root), classes[0])
        message = (
            f"{files.location} has only the folder {classes[0]!r}, which seems to be a whole dataset or split rather "
            f"than a class. Read {path!r}. If it is a class, pass classes={list(classes)}"
        )
        if not is_split:
            raise ValueError(message)
        error = SeveralSplits(message)
        error.splits, error.everything = {classes[0]: [path]}, [path]
        raise error


def _top(name: str) -> str:
    return name[: max(name.find("/"), 0)]


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
