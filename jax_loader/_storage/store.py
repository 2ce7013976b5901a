"""What a disk and an object store have in common: files, and how they are named."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import braceexpand

from jax_loader._base.errors import LoaderError

Data: TypeAlias = bytes | memoryview
FOLDER = -2  # The size of a folder.
ABSENT = -1  # The size of what is not there.


class File(NamedTuple):
    """A file as it was when listed. Paths are bytes, so that no locale can change them."""

    path: bytes
    size: int
    stamp: int  # Changes when the file does.


class Store(Protocol):
    local: bool

    def shown(self, path: bytes) -> str:
        """The path for people to read, with no credentials."""

    def look(self, paths: Sequence[bytes]) -> list[File]:
        """What is at each path now."""

    def walk(self, folder: bytes, enter: Callable[[bytes], bool], keep: Callable[[bytes], bool]) -> Iterator[File]:
        """The files below, without system files. Paths are relative, here and for the two filters."""

    def read_spans(self, spans: Sequence[tuple[File, int, int]]) -> Sequence[Data]:
        """Copies of `(file, start, stop)`."""

    def write(self, path: bytes, data: bytes) -> None:
        """Makes or replaces a file, and its folder."""


class FileChanged(LoaderError):
    """A file is no longer what was listed."""


def changed(shown: str, was: File, size: int) -> FileChanged:
    if size < 0:
        what = "has vanished"
    elif size != was.size:
        what = f"has changed from {was.size:,} to {size:,} bytes"
    else:
        what = "has changed"
    return FileChanged(f"{shown} {what} since the source was made. Put it back, or make the source again")


_SYSTEM_NAMES = frozenset(
    [b"__macosx", b"__pycache__", b"thumbs.db", b"desktop.ini", b"@eadir", b"$recycle.bin", b"lost+found", b"_success"]
)


def is_system_file(name: bytes) -> bool:
    """Whether a file or folder of this name was left by an operating system or a tool."""
    return name.startswith(b".") or name.lower() in _SYSTEM_NAMES


def expand_braces(pattern: str) -> Iterator[str]:
    """`a{08..10}{x,y}` as a shell reads it. A brace without a partner is an ordinary character."""
    try:
        return iter(braceexpand.braceexpand(pattern, escape=False))
    except ValueError:
        return iter([pattern])
