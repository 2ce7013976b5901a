"""Where a published index is: among its data, or in a folder that the user names and several datasets may share."""

import contextlib
import weakref
from collections.abc import Iterator

import numpy as np

from jax_loader._base.errors import LoaderError
from jax_loader._fingerprint.hashing import fingerprint
from jax_loader._storage.arrays import Strings, decode
from jax_loader._storage.files import FileSet, Folder
from jax_loader._storage.store import ABSENT, File, Store

FOLDER = ".jax_loader"  # Hidden, so that no listing takes its files for data.
_absent: weakref.WeakKeyDictionary[Store, set[bytes]] = weakref.WeakKeyDictionary()  # A source has its own store.


def candidates(files: FileSet, name: str) -> Iterator[tuple[FileSet, bool]]:
    """The index files of this name, each with whether it was written for this folder of data or came with it."""
    if own := _looked_up(destination(files, name)):
        yield own, True
    if folder := files.index_folder:
        for other in _listed(folder):
            if other.path.startswith(f"{name}-".encode()) and not (own and decode(other.path) == own.names[0]):
                yield _file(folder, other), False
        if beside := _looked_up(_beside(files, name)):
            yield beside, True


def is_empty(folder: Folder) -> bool:
    return not _listed(folder)


def destination(files: FileSet, name: str) -> FileSet:
    if files.index_folder is None:
        return _beside(files, name)
    return _file(files.index_folder, File(f"{name}-{fingerprint(files.place)}.index".encode(), ABSENT, 0))


def write(file: FileSet, data: bytes) -> FileSet:
    file.store.write(file.file(0).path, data)
    _absent.pop(file.store, None)
    return _file(Folder(file.store, file.root), File(file.names[0].encode(), len(data), 0))


def _beside(files: FileSet, name: str) -> FileSet:
    return _file(Folder(files.store, files.root), File(f"{FOLDER}/{name}.index".encode(), ABSENT, 0))


def _file(folder: Folder, file: File) -> FileSet:
    sizes, stamps = np.array([[file.size], [file.stamp]], np.int64)
    return FileSet(*folder, Strings.of([file.path]), sizes, stamps, folder.store.shown(folder.path))


def _looked_up(file: FileSet) -> FileSet | None:
    absent, path = _absent.setdefault(file.store, set()), file.file(0).path
    if path not in absent:
        with contextlib.suppress(LoaderError, OSError):  # A store may refuse, rather than deny having, a file.
            if (found := file.store.look([path])[0]).size >= 0:
                return _file(Folder(file.store, file.root), found._replace(path=file.names[0].encode()))
    absent.add(path)
    return None


def _listed(folder: Folder) -> list[File]:
    with contextlib.suppress(LoaderError, OSError):
        return sorted(folder.store.walk(folder.path, lambda _: False, lambda name: name.endswith(b".index")))
    return []
