"""Folders of images or audio clips, with a subfolder for each class."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jax_loader._base.columns import Columns, Indices, Kind, Wanted
from jax_loader._formats.folder_labels import checked_classes, label_by_folder
from jax_loader._read.reader import Reader
from jax_loader._source import Source, source_of
from jax_loader._state.identity import Identity, digest
from jax_loader._storage.listing import Options, Paths, find_files


class Media(NamedTuple):
    kind: str
    field: str
    suffixes: str


# Some of these have no decoder. They are listed so that they fail by name rather than go missing.
IMAGES = Media("read_images", "image", "jpg jpeg png webp jpe jfif bmp gif tif tiff avif ppm pgm pbm pnm jp2 heic heif")
AUDIO = Media("read_audio", "audio", "wav flac ogg opus oga wave aif aiff au sph mp3 m4a aac")


class FolderReader(Reader):
    def __init__(
        self, media: Media, root: Paths, classes: Iterable[str] | None = None, storage_options: Options = None
    ) -> None:
        listed = checked_classes(classes)
        suffixes = tuple(f".{suffix}" for suffix in media.suffixes.split())
        what = f"{media.field} files ({', '.join(suffixes[:4])} and the like)"
        self._files = find_files(root, storage_options, keep=lambda name: name.lower().endswith(suffixes), what=what)
        self._classes, self._labels = label_by_folder(self._files, listed)
        self._field = media.field
        self.kind = media.kind
        self.location = self._files.location

    def __len__(self) -> int:
        return len(self._files)

    def identity(self) -> Identity:
        identity = self._files.identity(len(self))
        return identity if self._labels is None else identity._replace(names=digest(identity.names, self._labels))

    def fields(self) -> Mapping[str, Kind]:
        return {self._field: "bytes"} if self._labels is None else {self._field: "bytes", "label": "number"}

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        columns: Columns = {}
        if wanted is None or self._field in wanted:
            columns[self._field] = self._files.read_files(indices)
        if self._labels is not None and (wanted is None or "label" in wanted):
            columns["label"] = self._labels[indices]
        return columns

    def key(self, index: int) -> str:
        return self._files.names[index]

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        return self._files.sizes[indices] if field == self._field else None

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self._classes


def read_images(root: Paths, *, classes: Iterable[str] | None = None, storage_options: Options = None) -> Source:
    """Reads a folder of images, with a subfolder for each class.

    Each record has `image`, the file's encoded bytes, and `label`, an int32 that indexes the source's `.classes`.
    A folder with no subfolders gives no `label`. Images may lie at any depth below their class. Hidden files, system
    clutter and files that are not images are skipped. The order is by name, and the same on every machine.

    Args:
        root: A folder, a glob, a brace pattern or a list of paths, local or an fsspec URL. The classes are the folders
            directly below the one that they all share.
        classes: Folder names in label order; by default, those that hold images, sorted. Pass the training source's
            `.classes` when a validation folder may lack some. An empty list reads everything without labels.
        storage_options: Passed to fsspec, for credentials and endpoints.

    Raises:
        FileNotFoundError: If `root` is missing or holds no images.
        ValueError: If it holds splits such as `train/` and `val/`, images beside class folders, or a folder that
            `classes` does not list.
    """
    return source_of(FolderReader(IMAGES, root, classes, storage_options))


def read_audio(root: Paths, *, classes: Iterable[str] | None = None, storage_options: Options = None) -> Source:
    """Reads a folder of audio clips, with a subfolder for each class.

    Each record has `audio`, the file's encoded bytes, and `label`. Folders are read as `read_images` reads them.

    Args:
        root: A folder, a glob, a brace pattern or a list of paths, local or an fsspec URL.
        classes: Folder names in label order; by default, those that hold clips, sorted. An empty list gives no labels.
        storage_options: Passed to fsspec, for credentials and endpoints.
    """
    return source_of(FolderReader(AUDIO, root, classes, storage_options))
