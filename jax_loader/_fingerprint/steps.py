"""The fingerprint of a graph's steps, which passes and caches store."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from jax_loader._fingerprint import libraries
from jax_loader._fingerprint.data import Data, Files, InMemory, Unknown
from jax_loader._fingerprint.hashing import fingerprint
from jax_loader._fingerprint.values import Walker


class Fingerprint:
    """Each part is worked out when it is first used, since listing files or hashing arrays may take long.

    Args:
        steps: By each step's id, all that decides its values.
    """

    def __init__(self, steps: Mapping[str, Iterable[Any]]) -> None:
        self._steps = {name: [*parts] for name, parts in steps.items()}
        self._parts = [part for parts in self._steps.values() for part in parts]
        self._walker = Walker()

    @functools.cached_property
    def code(self) -> dict[str, str]:
        """By step, a digest of its settings, functions and objects. It is equal in any process."""
        return {
            name: self._walker.digest([_with_its_storage(part) for part in parts if not isinstance(part, Data)])
            for name, parts in self._steps.items()
        }

    @functools.cached_property
    def data(self) -> dict[str, str]:
        """By step, a digest of its arrays, and of its files' names and sizes. It is equal for a copy."""
        found = {name: [part for part in parts if isinstance(part, Data)] for name, parts in self._steps.items()}
        return {name: self._walker.digest(parts) for name, parts in found.items() if parts}

    @functools.cached_property
    def stamps(self) -> str:
        """A digest of where the files are, and of when they changed."""
        return fingerprint(*(files.stamps_digest() for files in self.files))

    @functools.cached_property
    def content(self) -> str:
        """A digest of every byte of the files."""
        return fingerprint(*(files.content_digest() for files in self.files))

    @property
    def files(self) -> list[Files]:
        return self._walked.files

    @property
    def unknown(self) -> str | None:
        """Something that may change a value and leave every digest the same."""
        return next(iter(self._walked.unknown), None)

    @property
    def places(self) -> list[str]:
        """Where the readers' own files are. It lists nothing."""
        return [part.place for part in self._parts if isinstance(part, Files)]

    @property
    def is_in_memory(self) -> bool:
        return all(isinstance(it, InMemory) and not it.is_mapped for it in self._parts if isinstance(it, Data))

    @property
    def is_in_files(self) -> bool:
        return not any(isinstance(part, InMemory) for part in self._parts) and bool(self.files)

    @property
    def has_code(self) -> bool:
        """Whether any function or object of the user's decides a value."""
        self.code  # noqa: B018
        return self._walker.has_code or any(map(callable, self._parts))

    @property
    def is_complete(self) -> bool:
        """Whether the values are known to depend on nothing else, and working them out to change nothing."""
        if self.has_code and (self._walker.unknown or not self._walker.is_pure):
            return False  # Before any file is listed.
        return not self.unknown

    @property
    def _walked(self) -> Walker:
        self.code, self.data  # noqa: B018
        return self._walker


def _with_its_storage(part: Any) -> Any:
    """A library's dataset object reads files that it does not show."""
    code = getattr(getattr(type(part), "__getitem__", None), "__code__", None)
    if code and libraries.is_installed(code.co_filename) and not (callable(part) or isinstance(part, Mapping)):
        return Unknown(f"a {type(part).__name__}")
    return part
