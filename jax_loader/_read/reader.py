"""The protocol that a format implements."""

from __future__ import annotations

import abc
from collections.abc import Mapping

from jax_loader._base.columns import Columns, Indices, Kind, Wanted
from jax_loader._state.identity import Identity


class Reader(abc.ABC):
    """Random access to the records of one dataset.

    A reader pickles without its open files and caches, and may be called from several threads at once.
    """

    #: The public function that makes it, such as "read_images". It is part of every state's fingerprint.
    kind: str
    #: The path or pattern, for people to read. It never holds credentials.
    location: str = ""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def identity(self) -> Identity:
        """Digests that are equal for the same data at any path, on any machine, in every release."""

    @abc.abstractmethod
    def fields(self) -> Mapping[str, Kind] | None:
        """Every field and its kind, or `None` if only reading a record can tell."""

    @abc.abstractmethod
    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        """The `wanted` fields of these records, in this order. Indices are in range and never empty.

        Arrays must be fresh, or views of memory that never changes. Raise `BadRecord` with the cause if one of the
        records is bad: the caller finds out which. Raise `LoaderError` if the fault is not the record's own.
        """

    def key(self, index: int) -> str | None:
        """The record's file, shard member or line, without reading it."""
        return None

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        """`len` of this field in each record, if that is known without reading them."""
        return None

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The names that the numbers in the label field stand for."""
        return None

    @property
    def is_users(self) -> bool:
        """Whether code from outside this package finds the records."""
        return not type(self).__module__.startswith("jax_loader.")

    def expect_blocks(self, block: int) -> Reader:
        """A reader of the same records, for `shuffle(block=...)`: neighbours of a record will be read soon after it."""
        return self
