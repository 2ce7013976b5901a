"""Files that a table names: a manifest's paths, or COCO's photos."""

import posixpath
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jax_loader._formats.finding.data_files import POINTER_BYTES, refuse_pointers
from jax_loader._storage.files import FileSet
from jax_loader._storage.listing import Options, is_url, named_files


def folder_of(files: FileSet) -> Any:
    """The folder that the names of `files` are relative to, as `named_files` takes it."""
    return files.root if files.local else files.store.shown(files.root)


def beside(files: FileSet, number: int, name: str) -> str:
    """`name` as written inside one of `files`, made relative to their common folder."""
    return name if is_url(name) else posixpath.join(posixpath.dirname(files.names[number]), name)


def portable(name: str) -> str:
    return name.strip().replace("\\", "/")


def find_listed(root: Any, names: list[str], options: Options) -> FileSet:
    """As `named_files`, but an accent matches whether or not macOS has stored it as a separate character."""
    found = named_files(root, names, options)
    for form in ("NFC", "NFD"):
        lost = {row for row in np.flatnonzero(found.sizes < 0).tolist() if not names[row].isascii()}
        if lost:
            names = [unicodedata.normalize(form, name) if row in lost else name for row, name in enumerate(names)]
            again = named_files(root, names, options)
            found = again if (again.sizes < 0).sum() < (found.sizes < 0).sum() else found
    return found


def require_some(files: FileSet, place: Callable[[int], str], argument: str) -> None:
    """One missing file is a bad record. When all are missing, the folder is wrong."""
    if len(files) and (files.sizes < 0).all():
        raise FileNotFoundError(
            f"{place(0)}: {files.path(0)} does not exist, nor does any other file listed. "
            f"Pass the folder that the names are relative to as {argument}"
        )
    if files.sizes.max(initial=0) <= POINTER_BYTES[1]:  # So nothing was fetched. One pointer is a bad record.
        refuse_pointers(files)


def storable(texts: Iterable[str]) -> Iterable[bytes]:
    """JSON can spell half of a surrogate pair, which has no UTF-8."""
    return (text.encode("utf-8", "replace") for text in texts)
