"""Class labels from the names of folders."""

from __future__ import annotations

import posixpath
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.warning import warn
from jax_loader._formats.splits import splits_among
from jax_loader._storage.files import FileSet
from jax_loader._storage.strings import decode


def checked_classes(classes: Iterable[str] | None) -> tuple[str, ...] | None:
    if classes is None:
        return None
    if isinstance(classes, str | bytes | set | frozenset) or not isinstance(classes, Iterable):
        raise TypeError(f"classes must be a list of names in label order, not {type(classes).__name__}")
    names = tuple(_composed(str(name)) for name in classes)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"classes lists {_some(repeated)} more than once")
    return names


def label_by_folder(
    files: FileSet, classes: tuple[str, ...] | None
) -> tuple[tuple[str, ...] | None, NDArray[np.int32] | None]:
    """The class names and each file's label, or neither for a flat folder."""
    if classes == ():
        return None, None
    numbers: dict[str, int] = {}
    codes = np.fromiter((numbers.setdefault(_top(name), len(numbers)) for name in files.names), np.int32, len(files))
    folders = [_composed(folder) for folder in numbers]
    if folders == [""]:
        if classes is None:
            return None, None
        folders = [_composed(decode(posixpath.basename(files.root)))]
        if folders[0] not in classes:
            raise ValueError(f"{files.location} has no class folders, so classes= cannot label it. Leave it out")
    if classes is None:
        _refuse_splits(files, [folder for folder in folders if folder])
    if "" in folders:
        loose = files.names.take(np.flatnonzero(codes == numbers[""]))
        raise ValueError(
            f"{files.location} holds files with no class ({_some(loose)}) beside class folders. Move them into one, "
            f"skip them with the pattern {posixpath.join(files.store.shown(files.root), '*', '*')!r}, "
            "or pass classes=[] to read everything without labels"
        )
    if classes is None:
        classes = tuple(sorted(set(folders)))
        _warn_of_wrapper(files, classes)
    labels = {name: label for label, name in enumerate(classes)}
    if unknown := [folder for folder in folders if folder not in labels]:
        _refuse_splits(files, folders)
        raise ValueError(
            f"{files.location} has folders that classes= does not list: {_some(unknown)}. "
            "Add them, or pass a list of only the folders to read"
        )
    return classes, np.array([labels[folder] for folder in folders], np.int32)[codes]


def _refuse_splits(files: FileSet, folders: Sequence[str]) -> None:
    if splits := splits_among(folders):
        first = next((folder for folder in splits if "train" in folder.lower()), splits[0])
        raise ValueError(
            f"{files.location} holds splits ({_some([f'{name}/' for name in splits])}) rather than classes. Read one, "
            f"such as {posixpath.join(files.store.shown(files.root), first)!r}. "
            "If these really are classes, list them in classes="
        )


def _warn_of_wrapper(files: FileSet, classes: Sequence[str]) -> None:
    if len(classes) == 1 and len(inner := {_top(name.partition("/")[2]) for name in files.names}) > 1 and all(inner):
        warn(
            f"{files.location} has one class, {classes[0]!r}, which holds only folders ({_some(sorted(inner))}). "
            f"If those are the classes, read {posixpath.join(files.store.shown(files.root), classes[0])!r}; "
            f"if not, pass classes={list(classes)}"
        )


def _top(name: str) -> str:
    return name[: max(name.find("/"), 0)]


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
