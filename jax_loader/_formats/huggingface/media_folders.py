"""Folders of images, sounds or videos, labelled by their subfolders or described by a `metadata` table."""

import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import MISSING, Columns, Indices, Kind, Wanted
from jax_loader._base.errors import BadRecord, LoaderError, isolate_bad_rows
from jax_loader._formats.arrow.media import NamedMedia
from jax_loader._formats.huggingface.changed_defaults import ComparesWithRelease
from jax_loader._formats.linked_files import portable
from jax_loader._images.containers import VideoFile
from jax_loader._nodes.leaves.reader import FileReader, Reader
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.arrays import locate
from jax_loader._storage.confinement import DatasetFolder
from jax_loader._storage.files import FileSet

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_ROWS_AT_ONCE = 4096


class LabelledFiles(FileReader):
    """A record for each file. With `classes`, its `label` is that of the folder which holds it."""

    kind = "read_huggingface"

    def __init__(self, files: FileSet, field: str, classes: Sequence[str] | None) -> None:
        super().__init__(files)
        self._field, self._labels = field, np.zeros(0, np.int64)
        if classes is not None:
            self.classes, numbers = tuple(classes), {name: number for number, name in enumerate(classes)}
            folders = parent_folders(files)
            if unknown := set(folders) - numbers.keys():
                raise LoaderError(f"{self.location} has a folder {min(unknown)!r} that its card's class names lack")
            self._labels = np.array([numbers[folder] for folder in folders], np.int64)

    def __len__(self) -> int:
        return len(self.files)

    def identity(self) -> Identity:
        identity = super().identity()
        return identity._replace(names=digest(identity.names, self._labels))

    def _depends_on(self) -> tuple[Any, ...]:
        return self.files, self._field, self._labels

    def fields(self) -> Mapping[str, Kind]:
        return {self._field: "bytes"} if self.classes is None else {self._field: "bytes", "label": "number"}

    def key(self, index: int) -> str:
        return self.files.names[index]

    def _record_names(self, indices: Indices) -> list[str]:
        return [self.key(index) for index in indices.tolist()]

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        columns = (
            {self._field: _contents(self.files, indices, self._field)}
            if wanted is None or self._field in wanted
            else {}
        )
        return columns if self.classes is None else columns | {"label": self._labels[indices]}


def parent_folders(files: FileSet) -> list[str]:
    top = posixpath.basename(files.store.shown(files.root))
    return [posixpath.basename(posixpath.dirname(name)) or top for name in files.names]


class DescribedFiles(ComparesWithRelease, Reader):
    """The rows of `table`, in which `file_name` becomes `field` and `mask_file_name` becomes `mask`, as files' bytes.

    Args:
        table: Reads the metadata files.
        folders: The folder of each of them within `files`.
        files: All that a row may name, unless the user trusts the paths of `dataset`.
        field: `"image"`, `"audio"` or `"video"`.
    """

    kind = "read_huggingface"

    def __init__(
        self, table: FileReader, folders: Sequence[str], files: FileSet, field: str, dataset: DatasetFolder
    ) -> None:
        dataset.check_links(files)
        self._table, self._folders, self._files, self._field = table, folders, files, field
        self._dataset, self._top = dataset, dataset.relative(files.store.shown(files.root))
        self.location, self.classes = files.location, table.classes
        self._numbers = {name: number for number, name in enumerate(files.names)}
        self._columns = {_media_field(column, field) or column: column for column in table.fields() or ()}
        if all(name == column for name, column in self._columns.items()):
            raise LoaderError(
                f"{table.files.path(0)} has no column 'file_name' to say which file each row is about. "
                f"Its columns are {list(self._columns)[:30]}"
            )

    def __len__(self) -> int:
        return len(self._table)

    def identity(self) -> Identity:
        return self._files.identity(len(self))

    def _own_advice(self) -> str | None:
        return self._table._changed_default

    def _depends_on(self) -> tuple[Any, ...]:
        return *self._table._depends_on(), self._files, self._field, NamedMedia(self._unlisted)

    def _classes_by_field(self) -> Mapping[str, Sequence[str]]:
        return self._table._classes_by_field()

    def _record_names(self, indices: Indices) -> Sequence[str] | None:
        """The first file of each row, so that the captions of one photo stay on one side of a split."""
        found = [""] * len(indices)
        for rows, names in isolate_bad_rows(lambda rows: self._all_names(indices[rows]), len(indices), (BadRecord,)):
            if not isinstance(names, Exception):
                found[rows] = [own[0] if own else "" for own in names]
        return found

    def _unlisted(self) -> Iterator[FileSet]:
        """The trusted files that lie outside the listing."""
        if self._dataset.trust_paths:
            names: set[str] = set()
            for_good_rows(lambda rows: names.update(*self._all_names(rows)), len(self))
            yield self._outside(sorted(names - self._numbers.keys()))

    def _outside(self, names: list[str]) -> FileSet:
        return self._dataset.files([posixpath.join(self._top, name) for name in names], self.location)

    def _all_names(self, indices: Indices) -> list[list[str]]:
        columns = tuple(column for name, column in self._columns.items() if name != column)
        stored = self._table.read(indices, columns)
        by_column = [self._names(indices, stored[column]) for column in columns]
        return [[name for names in row for name in names] for row in zip(*by_column, strict=True)]

    def fields(self) -> Mapping[str, Kind]:
        kinds = self._table.fields() or {}
        return {name: kinds[name] if name == column else "bytes" for name, column in self._columns.items()}

    def key(self, index: int) -> str | None:
        return self._table.key(index)

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        return self._table.lengths(indices, self._columns[field])

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        chosen = {name: column for name, column in self._columns.items() if wanted is None or name in wanted}
        stored = self._table.read(indices, tuple(chosen.values()))
        return {
            name: stored[name] if name == column else self._read_named(indices, stored[column])
            for name, column in chosen.items()
        }

    def _names(self, indices: Indices, cells: Sequence[Any]) -> list[list[str]]:
        """Those in each cell, relative to the listing."""
        lists = [cell if isinstance(cell, list) else [cell] if cell and cell is not MISSING else [] for cell in cells]
        folders = [self._folders[table] for table in locate(self._table.bounds, indices).tolist()]
        return [
            [posixpath.normpath(posixpath.join(folder, portable(str(name)))) for name in names]
            for folder, names in zip(folders, lists, strict=True)
        ]

    def _read_named(self, indices: Indices, cells: Sequence[Any]) -> list[Any]:
        lists = self._names(indices, cells)
        listed = [self._numbers[name] for names in lists for name in names if name in self._numbers]
        data = iter(_contents(self._files, np.array(listed, np.int64), self._field))
        found = [[next(data) if name in self._numbers else self._trusted(name) for name in names] for names in lists]
        return [
            own if isinstance(cell, list) else own[0] if own else None for cell, own in zip(cells, found, strict=True)
        ]

    def _trusted(self, name: str) -> Any:
        if not self._dataset.trust_paths:
            outside = name.split("/")[0] in ("", "..")
            raise BadRecord(
                f"it names {name!r}, which is not in {self.location}"
                + ". If you trust the dataset, pass trust_paths=True" * outside
            )
        return _contents(self._outside([name]), np.zeros(1, np.int64), self._field)[0]


def for_good_rows(visit: Callable[[Indices], object], count: int) -> None:
    """Visits all rows, a part at a time. Bad ones are passed over, and reported when they are read."""
    for start in range(0, count, _ROWS_AT_ONCE):
        part = np.arange(start, min(start + _ROWS_AT_ONCE, count))
        list(isolate_bad_rows(lambda rows: visit(part[rows]), len(part), (BadRecord,)))  # noqa: B023


def _contents(files: FileSet, numbers: Indices, field: str) -> list[Any]:
    return [VideoFile(files, number) for number in numbers.tolist()] if field == "video" else files.read_files(numbers)


def _media_field(column: str, field: str) -> str | None:
    folder, base = posixpath.split(column)
    for suffix, default in ("file_name", field), ("file_names", f"{field}s"):
        if base == suffix or base.endswith(f"_{suffix}"):
            return posixpath.join(folder, base.removesuffix(suffix)[:-1] or default)
    return None
