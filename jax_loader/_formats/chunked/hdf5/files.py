"""HDF5 files, local or remote, and the other files that they name."""

import dataclasses
import itertools
import os
import posixpath
from typing import Any

import numpy as np

from jax_loader._base.errors import LoaderError
from jax_loader._nodes.leaves.hdf5_library import h5py
from jax_loader._storage.arrays import Strings, decode, encode
from jax_loader._storage.blocks import BlockCache
from jax_loader._storage.confinement import DatasetFolder
from jax_loader._storage.files import FileSet, RangeFile
from jax_loader._storage.store import File

_PAGE = 64 << 10


class Folder:
    """The folder of the files that the user chose. It keeps a list of the further files that those name."""

    def __init__(self, listed: FileSet, trust_paths: bool) -> None:
        self.listed, self.trust_paths, self.pages = listed, trust_paths, BlockCache(listed.location)
        self._confinement = DatasetFolder(listed.store.shown(listed.root), None, trust_paths)
        self._linked: dict[bytes, StoredFile] = {}

    def linked_files(self) -> FileSet:
        return self._as_set([it.files.file(0) for it in self._linked.values()])

    def named(self, name: bytes, by: "StoredFile", what: str) -> "StoredFile":
        """The file that `by` means by this name. `what` says in errors what needs it.

        HDF5 looks beside the naming file and in the working directory. Of an absolute name it also tries the last part.
        """
        listed, beside = self.listed, posixpath.dirname(by.files.file(by.number).path)
        paths = [posixpath.join(beside, name)]
        if name.startswith(b"/"):
            paths = [*paths * listed.local, posixpath.join(beside, posixpath.basename(name))]
        elif listed.local:
            paths += [os.path.abspath(name), os.path.join(os.path.dirname(os.path.realpath(encode(by.path))), name)]
        for path in paths if listed.local else map(_normalised, paths):
            if path in self._linked:
                return self._linked[path]
            # A remote name is checked before it is asked for. A local one that is not there is merely passed over.
            if not listed.local or os.path.exists(path):
                self._check(path, by)
                if (found := listed.store.look([path])[0]).size >= 0:
                    return self._linked.setdefault(path, StoredFile(self._as_set([found]), 0, self))
        raise LoaderError(
            f"{what} in {by.path} needs the file {decode(name)!r}, which is missing. Put it beside that file, or "
            "leave the dataset out with keys="
        )

    def _check(self, path: bytes, by: "StoredFile") -> None:
        self._confinement.check([decode(path if self.listed.local else self._relative(path))], by.path)

    def _relative(self, path: bytes) -> bytes:
        return posixpath.relpath(b"/" + path, b"/" + self.listed.root)

    def _as_set(self, found: list[File]) -> FileSet:
        top = posixpath.join(self.listed.root, b"")
        root = self.listed.root if self.listed.local or all(it.path.startswith(top) for it in found) else b""
        names = Strings.of(it.path.removeprefix(top) if root else it.path for it in found)
        sizes, stamps = np.array([it[1:] for it in found], np.int64).reshape(-1, 2).T
        return dataclasses.replace(self.listed, root=root, names=names, sizes=sizes, stamps=stamps)


class StoredFile:
    """One of `files`. It is opened for each read, so it pickles, survives a fork, and keeps no lock on the file."""

    def __init__(self, files: FileSet, number: int, folder: Folder) -> None:
        self.files, self.number, self.folder, self.path = files, number, folder, files.path(number)

    def open(self) -> Any:
        if not self.files.local:
            return h5py.File(RangeFile(self._fetch, self.files.size(self.number)), "r")
        self.files.check(self.number)
        return h5py.File(self.path, "r")

    def read_ranges(self, starts: np.ndarray, stops: np.ndarray) -> list[Any]:
        """Pieces that join up to these rising ranges.

        A local file is not mapped, since a map holds a lease on it. h5py keeps the GIL while it opens a file for
        writing, so no thread could give the lease up, and it would wait for 45 seconds.
        """
        breaks = np.flatnonzero(starts[1:] != stops[:-1])
        starts, stops = starts[np.append(0, breaks + 1)], stops[np.append(breaks, -1)]
        if stops.max() > self.files.size(self.number):
            raise LoaderError(f"{self.path} has no bytes up to {stops.max():,}. It is truncated or damaged")
        if not self.files.local or (stops - starts).max() > _PAGE:
            return self.files.copy_ranges(np.full(len(starts), self.number), starts, stops)
        try:
            with open(encode(self.path), "rb", buffering=0) as file:  # Once, where `copy_ranges` would for each range.
                return list(map(os.pread, itertools.repeat(file.fileno()), (stops - starts).tolist(), starts.tolist()))
        finally:
            self.files.check(self.number)

    def _fetch(self, start: int, stop: int) -> bytes:
        """Small reads are mostly of metadata, which each opening reads again."""
        files, number, first = self.files, self.number, start - start % _PAGE
        if stop > first + _PAGE:
            return files.read(number, start, stop)
        page = self.folder.pages.get((self.path, first), lambda: files.read(number, first, first + _PAGE), len)
        return page[start - first : stop - first]


def _normalised(path: bytes) -> bytes:
    """An object store does not resolve `..`."""
    scheme, mark, rest = path.rpartition(b"://") if path.startswith((b"http://", b"https://")) else (b"", b"", path)
    return scheme + mark + posixpath.normpath(rest)
