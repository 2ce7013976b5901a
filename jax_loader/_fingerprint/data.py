"""What readers and nodes say that their values depend on, and the part of it that a state stores.

`Reader._depends_on` and `Node.user_code` list any values: settings, functions, objects and `Data`. Passes and caches
compare all of them. A state must outlive a corrected `map`, so it compares only `Classes`, a `Vocabulary`
and the samples of `Data`.
"""

from __future__ import annotations

import abc
import mmap
import os
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_loader._state.cursor import Marks, digest

_RUN_ROWS, _RUN_VALUES, _RUN_RECORDS = 1024, 1 << 15, 32


class Data(abc.ABC):
    """Some of a reader's content."""

    @abc.abstractmethod
    def sample(self) -> int | None:
        """A digest of a little of the content, or `None` if that is out of reach. States store it, so it never changes.

        It must be equal for a copy anywhere, and cost the same however large the data is.
        """

    @abc.abstractmethod
    def parts(self) -> Iterable[Any]:
        """All that decides the content: `Files`, arrays, settings or `Unknown`. Only passes and caches ask."""


class Files(Data):
    """Data whose stamps tell when it changes, so that it need not be read."""

    def parts(self) -> Iterable[Any]:
        return ()

    @property
    def place(self) -> str:
        """Their folder. Data that changes in one place replaces what was stored for it."""
        return ""

    def may_have_changed(self, since_ns: int) -> bool:
        return True

    @property
    @abc.abstractmethod
    def nbytes(self) -> int: ...

    @abc.abstractmethod
    def names_and_sizes(self) -> str:
        """A digest that is equal for a copy."""

    @abc.abstractmethod
    def stamps_digest(self) -> str:
        """A digest of where the files are, and of their times or ETags."""

    @abc.abstractmethod
    def content_digest(self) -> str:
        """A digest of every byte."""


class Unknown(NamedTuple):
    """Stands for something that may change without a trace."""

    what: str


class Vocabulary(NamedTuple):
    """A tokenizer, as a digest that no version of its library changes. A state is refused for another."""

    digest: int


class Classes(NamedTuple):
    """The names that class numbers stand for. A state is refused for others."""

    by_field: Mapping[str, Sequence[str]]


class Unsampled(Data):
    """Files that passes and caches depend on, though other bytes may hold the same records. States ignore them."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def sample(self) -> int:
        return 0

    def parts(self) -> Iterable[Any]:
        return self._parts


class InMemory(Data):
    """An array of NumPy or JAX, or a list of records."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows

    def parts(self) -> Iterable[Any]:
        return (self._rows,)

    @property
    def is_mapped(self) -> bool:
        rows = self._rows
        while isinstance(rows, np.ndarray):
            rows = rows.base
        return isinstance(rows, mmap.mmap)

    def sample(self) -> int | None:
        rows = self._rows
        if isinstance(rows, list | tuple):
            return digest(*(sample_of(rows[run]) for run in sampled_runs(len(rows), _RUN_RECORDS)))
        if isinstance(rows, jax.Array):
            if not (rows.is_fully_addressable or rows.is_fully_replicated):
                return None
            if rows.nbytes <= 1 << 24 or not rows.is_fully_addressable:  # Slicing on the device costs a compilation.
                rows = np.asarray(rows)
        elif not isinstance(rows, np.ndarray):
            return None
        return digest(*(sample_of(rows[run]) for run in sampled_rows(rows.shape)))


def sampled_runs(count: int, run: int) -> list[slice]:
    """The first, middle and last `run` of `count` things, or all of them if they are few."""
    if count <= 3 * run:
        return [slice(0, count)]
    return [slice(start, start + run) for start in (0, (count - run) // 2, count - run)]


def sampled_rows(shape: Sequence[int]) -> list[slice]:
    """The rows in the sample of an array. They lie in three runs, so that few chunks of a stored array hold them."""
    return sampled_runs(shape[0], min(_RUN_ROWS, max(1, _RUN_VALUES // max(1, int(np.prod(shape[1:]))))))


def sample_of(value: Any) -> int:
    """A digest of some rows or records. It ignores what differs between machines: widths, and the folders of paths."""
    checksum = 0
    for piece in _pieces(value, depth=8):
        checksum = zlib.crc32(piece, checksum + 1 & 0xFFFFFFFF)
    return checksum


def _pieces(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        is_path = text.startswith("/") or "://" in text[:16]
        yield (os.path.basename(text) if is_path else text)[:_RUN_VALUES].encode("utf-8", "surrogatepass")
    elif isinstance(value, bytes | bytearray):
        yield bytes(value[:_RUN_VALUES])
    elif isinstance(value, int | float | np.generic | np.ndarray | jax.Array):
        yield from _array_pieces(value, depth)
    elif depth and isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _pieces(value[key], depth - 1)
    elif depth and isinstance(value, list | tuple):
        if (items := value[: 3 * _RUN_ROWS]) and set(map(type, items)) <= {int, float}:
            yield from _array_pieces(items, depth)
        else:
            for item in items:
                yield from _pieces(item, depth - 1)


def _array_pieces(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    flat = array.reshape(-1)[:: max(1, array.size // (3 * _RUN_VALUES))]
    if array.dtype.names:
        for name in array.dtype.names:
            yield from _array_pieces(flat[name], depth)
    elif array.dtype.kind in "biumM":
        yield flat.astype("<i4").tobytes()
    elif array.dtype.kind in "OUST":
        for item in flat[: 3 * _RUN_ROWS].tolist():
            yield from [b"%x" % item] if type(item) is int else _pieces(item, max(0, depth - 1))
    elif array.dtype.type is np.void:
        yield flat.tobytes()
    else:
        with np.errstate(all="ignore"):
            numbers = flat.astype("<c8" if array.dtype.kind == "c" else "<f4")
        yield np.nan_to_num(numbers, nan=0.1).tobytes()  # Processors disagree on the bits of a NaN.


def marks_of(depends_on: Iterable[Any], before: Marks = Marks()) -> Marks:  # noqa: B008
    """What a state stores of one step, added to that of the steps `before` it."""
    tokenizers, names, sample = before
    for part in depends_on:
        if isinstance(part, Vocabulary):
            tokenizers = digest(tokenizers, part.digest)
        elif isinstance(part, Classes):
            for _, classes in sorted(part.by_field.items()):
                names = digest(names, unicodedata.normalize("NFC", "\0".join(map(str, classes))))
        elif isinstance(part, Data) and sample is not None:
            own = part.sample()
            sample = None if own is None else digest(sample, own) if own else sample
    return Marks(tokenizers, names, sample)
