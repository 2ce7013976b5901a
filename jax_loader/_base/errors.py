"""The exceptions that users catch, those that readers raise, and finding the row that one is about."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

LFS_POINTER = b"version https://git-lfs"
# Control characters other than tab and newline, marks that reorder text, and bytes that did not decode.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    """The text with whatever a terminal would obey spelled out. File names can hold anything."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


@contextlib.contextmanager
def escaping_errors() -> Iterator[None]:
    """Decorates a public reader, so that its built-in exceptions are as safe to print as a `LoaderError`."""
    try:
        yield
    except Exception as error:
        link: BaseException | None = error
        for _ in range(16):  # A traceback prints the whole chain, which may be a loop.
            if link is None:
                break
            link.args = tuple(escaped(part) if isinstance(part, str) else part for part in link.args)
            link = link.__cause__ or link.__context__
        raise


@dataclass(frozen=True)
class Origin:
    """Where a row came from.

    Attributes:
        source: The source's name in its `mix`, `zip` or `concat`; for a lone source, its path or constructor.
        index: The record's number in that source, before any shuffle, slice or filter.
        key: Its file, shard member or line, where the format has one.
        span: In a packed row: which of the record's tokens it holds, as `(start, stop)`.
        row_span: In a packed row: the positions of those tokens in the row, as `(start, stop)`.
    """

    source: str
    index: int
    key: str | None = None
    span: tuple[int, int] | None = dataclasses.field(default=None, init=False, repr=False, compare=False)
    row_span: tuple[int, int] | None = dataclasses.field(default=None, init=False, repr=False, compare=False)

    def __str__(self) -> str:
        record = f"record {self.index} of {self.source}"
        return escaped(record if self.key is None else f"{self.key} ({record})")


class LoaderError(Exception):
    """The base class of this package's errors. It is also raised for damaged or changed files, and for I/O errors."""

    def __str__(self) -> str:
        return escaped(super().__str__())


class StateMismatchError(LoaderError):
    """The state is damaged, or belongs to other data, another graph or a newer release."""


class RecordError(LoaderError):
    """One record cannot be read, mapped or decoded. `origin` says which, and `reason` why."""

    def __init__(self, origin: Origin, reason: str) -> None:
        super().__init__(origin, reason)
        self.origin = origin
        self.reason = reason

    def __str__(self) -> str:
        return escaped(f"{self.origin}: {self.reason}")


class BadRecord(Exception):
    """Some row of a call is bad, and always will be. The caller finds out which and raises a `RecordError`."""

    row: int | None = None  # The row of the call that is suspected, which shortens the search.

    def __str__(self) -> str:
        return escaped(super().__str__())


class SetupError(BadRecord):
    """Some row of a call is sound, but this machine cannot process it. The caller names the row, and never masks it."""


class FieldError(LoaderError, ValueError, TypeError):
    """A field cannot become an array. The program has to change, so `on_error` never hides this."""


def damaged(what: str, cause: str) -> BadRecord:
    return BadRecord(f"the {what} is damaged ({cause}). Copy or download it again")


def not_a(data: Any, expected: str) -> BadRecord:
    """The error for a file that is not what its name promised, which says what it is instead."""
    head = bytes(data[:256])
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return BadRecord("the file is empty. Copy or download it again")
    if text.startswith(b"<"):
        return BadRecord(f"it is an HTML or XML page, not {expected}. A download may have failed: fetch it again")
    if text.startswith(LFS_POINTER):
        return BadRecord(f"it is a Git LFS pointer, not {expected}. Run: git lfs pull")
    return BadRecord(f"it is not {expected}: it starts with {head[:16]!r}. Replace or remove it")


def isolate_bad_rows(
    attempt: Callable[[slice], T], count: int, errors: tuple[type[Exception], ...] = (BadRecord, RecordError)
) -> Iterator[tuple[slice, T | Exception]]:
    """Yields `attempt(rows)` for each run of good rows, and the error of each bad row, in order.

    A run that raises one of `errors` is halved, or split around the row that the error suspects. A row never depends
    on its neighbours, so that changes no result.
    """
    pending = [slice(0, count)]
    while pending:
        rows = pending.pop()
        size = rows.stop - rows.start
        try:
            result = attempt(rows)
        except errors as error:
            if size == 1:
                yield rows, error
                continue
            row = error.row if isinstance(error, BadRecord) else None
            cuts = {0, size, *((size // 2,) if row is None or row >= size else (row, row + 1))}
            edges = sorted((rows.start + cut for cut in cuts), reverse=True)
            pending += [slice(start, stop) for stop, start in itertools.pairwise(edges)]
        else:
            yield rows, result


@contextlib.contextmanager
def among(rows: Sequence[int]) -> Iterator[None]:
    """For a block that works on only these rows, and so numbers its suspect among them."""
    try:
        yield
    except BadRecord as error:
        error.row = None if error.row is None or error.row >= len(rows) else rows[error.row]
        raise


@contextlib.contextmanager
def suspecting(row: int) -> Iterator[None]:
    """Tells `isolate_bad_rows` that a `BadRecord` raised in the block is about this row."""
    try:
        yield
    except BadRecord as error:
        error.row = row
        raise
