"""Resolves the file names that a dataset's own metadata gives, so that none of them leads out of its folder.

Whoever published a dataset chose those names and its symbolic links. Every reader that follows them takes
`trust_paths=True`, which turns these checks off.
"""

import itertools
import os
import posixpath
import re
import urllib.parse
from collections.abc import Callable, Iterable, Sequence

from jax_loader._base.errors import LoaderError
from jax_loader._base.threads import run_io
from jax_loader._storage.files import FileSet
from jax_loader._storage.listing import Options, Path, find_files, is_url, named_files
from jax_loader._storage.remote import redact
from jax_loader._storage.store import expand_braces

_HUB_SNAPSHOT = re.compile(r"(?P<repository>(?P<cache>.*)/[^/]+)/snapshots/[^/]+(/.*)?")
_MOST_EXPANSIONS = 10_000


class OutsideFolder(LoaderError):
    """A dataset names a file outside its folder. This is no bad record, so `on_error` never hides it."""


class DatasetFolder:
    """A dataset's folder, local or remote. In each method, `named_by` is the file that gave the names, for errors.

    Args:
        path: The folder that the user named.
        options: Passed to fsspec.
        trust_paths: Allows every name.
    """

    def __init__(self, path: Path, options: Options = None, trust_paths: bool = False) -> None:
        text = str(path) if is_url(str(path)) else os.fsdecode(path)
        self.local, self.options, self.trust_paths = not is_url(text), options, trust_paths
        self.path = os.path.abspath(os.path.expanduser(text.removeprefix("file://"))) if self.local else text
        self.location = redact(text)
        self._allowed = _allowed_folders(self.path) if self.local else ()

    def files(self, names: Sequence[str], named_by: str) -> FileSet:
        """As `named_files`, for names relative to this folder."""
        self.check(names, named_by)
        return named_files(self.path, names, self.options)

    def find(
        self, pattern: str, named_by: str, *, keep: Callable[[str], object] | None = None, what: str = "files"
    ) -> FileSet:
        """As `find_files`, for a file, folder, glob or brace pattern relative to this folder."""
        self.check_pattern(pattern, named_by)
        whole = self.path if pattern in ("", ".") else pattern if is_url(pattern) else self.joined(pattern)
        self.check_links(found := find_files(whole, self.options, keep=keep, what=what))
        return found

    def check(self, names: Iterable[str], named_by: str) -> None:
        """Raises `OutsideFolder` unless each name lies in this folder. It opens no file and sends no request."""
        if not self.trust_paths and (name := self._first_outside(list(dict.fromkeys(names)))) is not None:
            raise self._refusal(f"{named_by} names {redact(name)!r}, which leads")

    def check_pattern(self, pattern: str, named_by: str) -> None:
        """As `check`, for every name that the pattern's braces stand for."""
        choices = list(itertools.islice(expand_braces(pattern), _MOST_EXPANSIONS + 1))
        if len(choices) > _MOST_EXPANSIONS and not self.trust_paths:
            raise self._refusal(f"{named_by} has a pattern for over {_MOST_EXPANSIONS:,} names, which may lead")
        self.check([pattern, *choices], named_by)

    def check_links(self, files: FileSet) -> None:
        """Raises `OutsideFolder` if one of these files, which a listing found, is reached by a link that leaves."""
        if files.local and not self.trust_paths:
            root = os.fsdecode(files.root)
            if (path := self._first_outside([os.path.join(root, name) for name in files.names])) is not None:
                raise self._refusal(f"{path!r} is reached by a symbolic link that leads")

    def relative(self, path: str) -> str:
        """The name within this folder of one of its files, given as `FileSet.path` shows it."""
        top = self.path if self.local else self.location
        return posixpath.relpath(*(it if self.local else "/" + it.partition("::")[0] for it in (path, top)))

    def joined(self, name: str) -> str:
        inner, chain, outer = self.path.partition("::") if not self.local else (self.path, "", "")
        return posixpath.join(inner, name) + chain + outer

    def _first_outside(self, names: list[str]) -> str | None:
        if not self.local:
            top = posixpath.join(self.path, "")
            return next((name for name in names if _leaves_url(name.removeprefix(top))), None)
        names = [name for name in names if "\0" not in name]  # No file has such a name, so these are just missing.
        paths = [os.path.join(self.path, name) for name in names]
        real_folders: dict[str, bool] = {}  # Resolving costs a system call for each level, so files share it.
        for name, path, is_link in zip(names, paths, run_io(os.path.islink, paths), strict=True):
            folder, base = os.path.split(path)
            if is_link or base == ".." or path == self.path:
                inside = self._holds(path)
            elif folder in real_folders:
                inside = real_folders[folder]
            else:
                inside = real_folders[folder] = self._holds(folder)
            if not inside or is_url(name):
                return name
        return None

    def _holds(self, path: str) -> bool:
        return os.path.join(os.path.realpath(path), "").startswith(self._allowed)

    def _refusal(self, cause: str) -> OutsideFolder:
        return OutsideFolder(
            f"{cause} outside the dataset's folder, {self.location}. If you trust the dataset, pass trust_paths=True"
        )


def _allowed_folders(path: str) -> tuple[str, ...]:
    """A snapshot in the Hugging Face cache is all links, to blobs of its repository or of the whole cache."""
    folders = [real := os.path.realpath(path)]
    if snapshot := _HUB_SNAPSHOT.fullmatch(real):
        folders += [f"{snapshot['repository']}/blobs", f"{snapshot['cache']}/blobs"]
    return tuple(os.path.join(folder, "") for folder in folders)


def _leaves_url(name: str) -> bool:
    """Web servers also take `%2e%2e` and a backslash for a way up, and fsspec takes `::` for another file system."""
    spellings = (name, urllib.parse.unquote(name).replace("\\", "/"))
    return "://" in name or "::" in name or any(posixpath.normpath(it).split("/")[0] in ("", "..") for it in spellings)
