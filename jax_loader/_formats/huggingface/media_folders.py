"""Folders of images, sounds or videos, labelled by their subfolders or described by a `metadata` table."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import MISSING, Columns, Indices, Kind, Wanted
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._formats.linked_files import portable
from jax_loader._images.containers import VideoFile
from jax_loader._nodes.leaves.reader import FileReader, Reader
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.arrays import locate
from jax_loader._storage.files import FileSet

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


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


class DescribedFiles(Reader):
    """The rows of `table`, in which `file_name` becomes `field` and `mask_file_name` becomes `mask`, as files' bytes.

    Args:
        table: Reads the metadata files.
        folders: The folder of each of them within `files`.
        files: All that a row may name, so that a repository cannot reach outside itself.
        field: `"image"`, `"audio"` or `"video"`.
    """

    kind = "read_huggingface"

    def __init__(self, table: FileReader, folders: Sequence[str], files: FileSet, field: str) -> None:
        self._table, self._folders, self._files, self._field = table, folders, files, field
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

    def _read_named(self, indices: Indices, cells: Sequence[Any]) -> list[Any]:
        lists = [cell if isinstance(cell, list) else [cell] if cell and cell is not MISSING else [] for cell in cells]
        folders = [self._folders[table] for table in locate(self._table.bounds, indices).tolist()]
        numbers = [self._number(folder, name) for folder, names in zip(folders, lists, strict=True) for name in names]
        data = iter(_contents(self._files, np.array(numbers, np.int64), self._field))
        found = [[next(data) for _ in names] for names in lists]
        return [
            own if isinstance(cell, list) else own[0] if own else None for cell, own in zip(cells, found, strict=True)
        ]

    def _number(self, folder: str, name: Any) -> int:
        if (number := self._numbers.get(posixpath.normpath(posixpath.join(folder, portable(str(name)))))) is None:
            raise BadRecord(f"it names {name!r}, which is not in {posixpath.join(self.location, folder)}")
        return number


def _contents(files: FileSet, numbers: Indices, field: str) -> list[Any]:
    return [VideoFile(files, number) for number in numbers.tolist()] if field == "video" else files.read_files(numbers)


def _media_field(column: str, field: str) -> str | None:
    folder, base = posixpath.split(column)
    for suffix, default in ("file_name", field), ("file_names", f"{field}s"):
        if base == suffix or base.endswith(f"_{suffix}"):
            return posixpath.join(folder, base.removesuffix(suffix)[:-1] or default)
    return None
