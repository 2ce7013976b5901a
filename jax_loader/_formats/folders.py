"""Folders of images, audio clips or videos, with a subfolder for each class."""

import posixpath
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Column, Columns, Indices, Kind, Wanted
from jax_loader._base.errors import escaping_errors
from jax_loader._base.reporting import warn
from jax_loader._formats.shards import splits_among
from jax_loader._images.containers import VideoFile
from jax_loader._nodes.leaves.reader import FileReader
from jax_loader._source import Source, source_of
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.arrays import decode
from jax_loader._storage.files import FileSet
from jax_loader._storage.listing import Options, Paths, find_files


class Media(NamedTuple):
    kind: str
    field: str
    suffixes: str


# Some of these have no decoder. They are listed so that they fail by name rather than go missing.
IMAGES = Media("read_images", "image", "jpg jpeg png webp jpe jfif bmp gif tif tiff avif ppm pgm pbm pnm jp2 heic heif")
AUDIO = Media("read_audio", "audio", "wav flac ogg opus oga wave aif aiff au sph mp3 m4a aac")
VIDEOS = Media("read_videos", "video", "mp4 mov webm mkv avi m4v 3gp flv ivf mts m2ts ts mpg mpeg wmv ogv")


class FolderReader(FileReader):
    def __init__(self, media: Media, root: Paths, classes: Iterable[str] | None, options: Options) -> None:
        listed = checked_classes(classes)
        suffixes = tuple(f".{suffix}" for suffix in media.suffixes.split())
        what = f"{media.field} files ({', '.join(suffixes[:4])} and the like)"
        super().__init__(find_files(root, options, keep=lambda name: name.lower().endswith(suffixes), what=what))
        self.classes, self._labels = label_by_folder(self.files, listed)
        self.kind, self._field = media.kind, media.field

    def __len__(self) -> int:
        return len(self.files)

    def identity(self) -> Identity:
        identity = super().identity()
        return identity if self._labels is None else identity._replace(names=digest(identity.names, self._labels))

    def fields(self) -> Mapping[str, Kind]:
        return {self._field: "bytes"} if self._labels is None else {self._field: "bytes", "label": "number"}

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        columns: Columns = {}
        if wanted is None or self._field in wanted:
            columns[self._field] = self._values(indices)
        if self._labels is not None and (wanted is None or "label" in wanted):
            columns["label"] = self._labels[indices]
        return columns

    def key(self, index: int) -> str:
        return self.files.names[index]

    def _record_names(self, indices: Indices) -> list[str]:
        return [self.key(index) for index in indices.tolist()]

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        return self.files.sizes[indices] if field == self._field else None

    def _values(self, indices: Indices) -> Column:
        return self.files.read_files(indices)


class VideoFolderReader(FolderReader):
    def _values(self, indices: Indices) -> Column:
        return [VideoFile(self.files, index) for index in indices.tolist()]


@escaping_errors()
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


@escaping_errors()
def read_audio(root: Paths, *, classes: Iterable[str] | None = None, storage_options: Options = None) -> Source:
    """Reads a folder of audio clips, with a subfolder for each class.

    Each record has `audio`, the file's encoded bytes, and `label`. The arguments are those of `read_images`.
    """
    return source_of(FolderReader(AUDIO, root, classes, storage_options))


@escaping_errors()
def read_videos(root: Paths, *, classes: Iterable[str] | None = None, storage_options: Options = None) -> Source:
    """Reads a folder of videos, with a subfolder for each class.

    Each record has `video` and `label`. A video may be long, so `video` only stands for the file, and
    `jl.vision.video` reads the part that a clip needs. In your own code, `bytes(video)` reads all of it, and
    `video.open()` gives a seekable file object. The arguments are those of `read_images`.
    """
    return source_of(VideoFolderReader(VIDEOS, root, classes, storage_options))


def checked_classes(classes: Iterable[str] | None) -> tuple[str, ...] | None:
    if classes is None:
        return None
    if isinstance(classes, str | bytes | set | frozenset) or not isinstance(classes, Iterable):
        raise TypeError(f"classes must be a list of names in label order, not {type(classes).__name__}")
    names = tuple(_composed(str(name)) for name in classes)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"classes lists {_some(repeated)} more than once")
    return names


def label_by_folder(
    files: FileSet, classes: tuple[str, ...] | None
) -> tuple[tuple[str, ...] | None, NDArray[np.int32] | None]:
    """The class names and each file's label, or neither for a flat folder."""
    if classes == ():
        return None, None
    numbers: dict[str, int] = {}
    codes = np.fromiter((numbers.setdefault(_top(name), len(numbers)) for name in files.names), np.int32, len(files))
    folders = [_composed(folder) for folder in numbers]
    if folders == [""]:
        if classes is None:
            return None, None
        folders = [_composed(decode(posixpath.basename(files.root)))]
        if folders[0] not in classes:
            raise ValueError(f"{files.location} has no class folders, so classes= cannot label it. Leave it out")
    if classes is None:
        _refuse_splits(files, [folder for folder in folders if folder])
    if "" in folders:
        loose = files.names.take(np.flatnonzero(codes == numbers[""]))
        raise ValueError(
            f"{files.location} holds files with no class ({_some(loose)}) beside class folders. Move them into one, "
            f"skip them with the pattern {posixpath.join(files.store.shown(files.root), '*', '*')!r}, "
            "or pass classes=[] to read everything without labels"
        )
    if classes is None:
        classes = tuple(sorted(set(folders)))
        _warn_of_wrapper(files, classes)
    labels = {name: label for label, name in enumerate(classes)}
    if unknown := [folder for folder in folders if folder not in labels]:
        _refuse_splits(files, folders)
        raise ValueError(
            f"{files.location} has folders that classes= does not list: {_some(unknown)}. "
            "Add them, or pass a list of only the folders to read"
        )
    return classes, np.array([labels[folder] for folder in folders], np.int32)[codes]


def _refuse_splits(files: FileSet, folders: Sequence[str]) -> None:
    if splits := splits_among(folders):
        first = next((folder for folder in splits if "train" in folder.lower()), splits[0])
        raise ValueError(
            f"{files.location} holds splits ({_some([f'{name}/' for name in splits])}) rather than classes. Read one, "
            f"such as {posixpath.join(files.store.shown(files.root), first)!r}. "
            "If these really are classes, list them in classes="
        )


def _warn_of_wrapper(files: FileSet, classes: Sequence[str]) -> None:
    if len(classes) == 1 and len(inner := {_top(name.partition("/")[2]) for name in files.names}) > 1 and all(inner):
        warn(
            f"{files.location} has one class, {classes[0]!r}, which holds only folders ({_some(sorted(inner))}). "
            f"If those are the classes, read {posixpath.join(files.store.shown(files.root), classes[0])!r}; "
            f"if not, pass classes={list(classes)}"
        )


def _top(name: str) -> str:
    return name[: max(name.find("/"), 0)]


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
