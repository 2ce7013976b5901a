"""The exceptions that users catch, and the one that readers raise."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """Where a row came from.

    Attributes:
        source: The source's name in its `mix`, `zip` or `concat`; for a lone source, its path or constructor.
        index: The record's number in that source, before any shuffle, slice or filter.
        key: Its file, shard member or line, where the format has one.
    """

    source: str
    index: int
    key: str | None = None

    def __str__(self) -> str:
        record = f"record {self.index} of {self.source}"
        return record if self.key is None else f"{self.key} ({record})"


class LoaderError(Exception):
    """The base of this package's errors. Raised itself for damaged or changed files and lasting I/O failures."""


class StateMismatchError(LoaderError):
    """The state is damaged, or belongs to other data, another graph or a newer release."""


class RecordError(LoaderError):
    """One record cannot be read, mapped or decoded. `origin` says which, and `reason` why."""

    def __init__(self, origin: Origin, reason: str) -> None:
        super().__init__(origin, reason)
        self.origin = origin
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.origin}: {self.reason}"


class BadRecord(Exception):
    """Some row of a call is bad, and always will be. The caller finds out which and raises a `RecordError`."""

    row: int | None = None  # The row of the call that is suspected, which shortens the search.


class SetupError(BadRecord):
    """Some row of a call is sound, but this machine cannot process it. The caller names the row, and never masks it."""


class FieldError(LoaderError, ValueError, TypeError):
    """A field cannot become an array. The program has to change, so `on_error` never hides this."""
