"""The protocol that a format implements, ours and users' alike."""

from __future__ import annotations

import abc
import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_loader._base.columns import Columns, Indices, Kind, Wanted
from jax_loader._fingerprint.data import Unknown
from jax_loader._fingerprint.libraries import is_library_class
from jax_loader._state.cursor import Identity
from jax_loader._storage.arrays import locate
from jax_loader._storage.files import FileSet
from jax_loader._storage.unpack import Unpacked

_BLOCK_BYTES, _FEWEST_BLOCKS = 8 << 20, 512


@dataclass(frozen=True)
class ReaderTraits:
    """What a built-in format declares about its records, from which its leaf derives their `Facts`."""

    overlaps: bool = False  # Neighbouring records share data.
    episodes: bool = False  # Each of its sequences is one unit, which a split keeps whole.
    content: Wanted = None  # The fields that tell records apart, if some are costly or only number the rows.
    chunk_rows: int | None = None  # So many records are stored together, so a shuffle goes by blocks of them.
    cheap_rereads: bool = False  # Reading a record again costs less than remembering it.
    caches_blocks: bool = False  # It reads whole blocks of its files, and keeps them for later records.
    left_out: int = 0  # Partial records that its settings drop, for statistics.


class Reader(abc.ABC):
    """Random access to the records of one dataset. Subclass it, and pass an instance to `jl.from_reader`.

    Only `__len__` and `read` are required. A reader may be called from several threads at once, and must pickle, so
    it opens its files as it needs them.

    Attributes:
        kind: The name of its node, in statistics and in every state's fingerprint.
        location: The path or URL, for messages. It must hold no credentials.
        classes: The names that the numbers in the label field stand for, if there are any.

    Example:
        >>> class Squares(jl.Reader):
        ...     def __len__(self):
        ...         return 100
        ...
        ...     def read(self, indices, wanted):
        ...         return {"x": indices**2}
        >>> int(jl.from_reader(Squares())[7]["x"])
        49
    """

    kind: str = "from_reader"
    location: str = ""
    classes: tuple[str, ...] | None = None
    _traits = ReaderTraits()
    _changed_default: str | None = None  # See `Node.changed_default`.

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        """Returns these records, in this order, as a dict with an array or a list of values for each field.

        Arrays must be fresh, or views of memory that never changes. If it raises, the records are read again in parts
        until the bad one is found. Raise `jl.LoaderError` for a fault that is not a record's own.

        Args:
            indices: An int64 array of record numbers. They are in range and may repeat, and there is at least one.
            wanted: The names of the fields in use, or `None` for all. Other fields may be returned too.
        """

    def identity(self) -> Hashable:
        """Text or a number that is equal for the same data at any path, such as a version or a file's size.

        A state is refused if this or the length has changed.
        """
        return ""

    def fields(self) -> Mapping[str, Kind] | None:
        """Returns each field's kind: `"number"`, `"bytes"`, `"text"` or `"object"`.

        By default the kinds are inferred from a record.
        """
        return None

    def key(self, index: int) -> str | None:
        """The record's name in errors and origins, such as its file or line. It should not read the record."""
        return None

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        """`len` of this field in each record, if that is known without reading them. `pack` and `pad` plan from it."""
        return None

    def expect_blocks(self, block: int) -> Reader:
        """Returns a reader of the same records that is tuned for reading neighbouring records together.

        `shuffle(block=...)` calls it.
        """
        return self

    def _blocks(self) -> Indices | None:
        """For `shuffle(block="auto")`: the first record of each run that is best read whole, and the end of the last.

        They decide the order, so they never change, and are the same for a copy on any storage.
        """
        return None

    def _for_own_blocks(self) -> Reader:
        """As `expect_blocks`, for those of `_blocks`."""
        return self

    def _reads_ahead(self) -> bool:
        """Whether `_read_ahead` does anything."""
        return False

    def _read_ahead(self, indices: Indices) -> None:  # noqa: B027
        """These records will be read before long. It must not wait or raise."""

    def _read_on(self, indices: Indices) -> None:  # noqa: B027
        """These records have been read. If they follow each other, so will the next ones."""

    def _with_frames(self, names: tuple[str, ...]) -> Reader:
        """A reader of the same records for `explode`, which may give `Frames` in place of lists under these names."""
        return self

    def _with_lazy_rows(self) -> Reader:
        """A reader of the same records for `patches`, which may give a `LazyRow` in place of a large array."""
        return self

    def _with_views(self) -> Reader:
        """A reader of the same records for a transform, which gives `ByteRanges` for columns where it can."""
        return self

    def _record_names(self, indices: Indices) -> Sequence[str] | None:
        """The records' own names, if they have any that stay when others are added, removed or sharded anew."""
        return None

    def _sequence_starts(self) -> Indices | None:
        """The first record of each episode or unbroken stretch of time, if the data says that there are several."""
        return None

    def _classes_by_field(self) -> Mapping[str, Sequence[str]]:
        """The class names of each field that holds class numbers."""
        return {} if self.classes is None else {"label": self.classes}

    def _first_records(self, count: int) -> Reader | None:
        """What it was before the records after the first `count` were added. Only its fingerprint is asked for."""
        return None

    def _files_and_bounds(self) -> tuple[FileSet, Indices] | None:
        """Its files and the bounds of their records, if those lie end to end."""
        return None

    def _keeps_downloads(self) -> bool:
        """Whether it keeps whole blocks of remote files for later records, which each worker would fetch again."""
        return False

    def _depends_on(self) -> tuple[Any, ...]:
        """All that decides the records: a `Data` for every file or array that it may read, and its settings.

        States sample the `Data` in this order, so the order never changes.
        """
        # A user's reader is followed as any of their code is. Ours keep their files out of sight.
        return (Unknown(f"the files of {self.kind}") if is_library_class(type(self)) else self,)


class FileReader(Reader):
    """The base of our formats, whose records lie end to end: file `i` has those from `bounds[i]` to `bounds[i + 1]`."""

    bounds: Indices
    _unpacked: Unpacked | None = None  # If its files may be compressed.

    def __init__(self, files: FileSet) -> None:
        self.files, self.location = files, files.location

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def identity(self) -> Identity:
        return self.files.identity(len(self))

    def _files_and_bounds(self) -> tuple[FileSet, Indices] | None:
        return (self.files, self.bounds) if len(getattr(self, "bounds", ())) == len(self.files) + 1 else None

    def _keeps_downloads(self) -> bool:
        return self._traits.caches_blocks and not self.files.local

    def _depends_on(self) -> tuple[Any, ...]:
        return (self.files,)

    def _first_records(self, count: int) -> Reader | None:
        if (bounds := getattr(self, "bounds", None)) is None:
            return None
        reader, files = copy.copy(self), int(bounds.searchsorted(count))
        reader.files, reader.bounds = self.files.subset(np.arange(files)), np.append(bounds[:files], count)
        if count < bounds[files]:
            if (size := self._end_in_file(count - 1)) is None:
                return None
            reader.files = reader.files.before_appending(size)
        return reader

    def _end_in_file(self, index: int) -> int | None:
        """The size of a file that ends with this record, in a format to which records can be appended."""
        return None

    def _blocks(self) -> Indices | None:
        return self.bounds if self._reads_ahead() else np.append(np.arange(0, len(self), self._block_rows()), len(self))

    def _block_rows(self) -> int:
        """A power of two, so that it mostly stays as files are added."""
        rows = min(len(self) * _BLOCK_BYTES // max(1, self.files.nbytes), len(self) // _FEWEST_BLOCKS)
        return 1 << max(1, rows).bit_length() - 1

    def _for_own_blocks(self) -> Reader:
        return self if self._reads_ahead() else self.expect_blocks(self._block_rows())

    def _reads_ahead(self) -> bool:
        return self._unpacked is not None and self._unpacked.is_compressed

    def _read_ahead(self, indices: Indices) -> None:
        if self._unpacked is not None:
            self._unpacked.read_ahead(locate(self.bounds, indices))

    def _read_on(self, indices: Indices) -> None:
        if len(indices) > 3 and self._reads_ahead() and (np.diff(indices) == 1).all():
            number, row = self.place(int(indices[-1]))
            if 2 * row >= (end := self.bounds[number + 1]) - self.bounds[number] and end < len(self):
                self._read_ahead(np.array([end]))

    def place(self, index: int) -> tuple[int, int]:
        """The record's file, and its number within that file."""
        number = int(locate(self.bounds, np.array(index)))
        return number, index - int(self.bounds[number])

    def key(self, index: int) -> str | None:
        number, row = self.place(index)
        return f"{self.files.path(number)}, row {row}"
