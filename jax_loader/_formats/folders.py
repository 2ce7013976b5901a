"""Folders of images, audio clips or videos, with a subfolder for each class."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Column, Columns, Indices, Kind, Wanted
from jax_loader._base.errors import escaping_errors
from jax_loader._formats.classes import checked_classes
from jax_loader._formats.finding.data_files import find_data, starting_with
from jax_loader._formats.folder_labels import label_by_folder
from jax_loader._formats.record_names import file_names
from jax_loader._images.containers import VideoFile
from jax_loader._nodes.leaves.reader import FileReader, Reader
from jax_loader._source import Source, source_of
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.listing import Options, Paths


class Media(NamedTuple):
    kind: str
    field: str
    suffixes: str
    magic: bytes  # Recognises such a file under another extension.


# Some of these have no decoder. They are listed so that they fail by name rather than go missing.
IMAGES = Media(
    "read_images",
    "image",
    "jpg jpeg png webp jpe jfif bmp gif tif tiff avif ppm pgm pbm pnm jp2 heic heif",
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftyp(avif|heic)|\xff\x0a|\0\0\0\x0c(JXL |jP  )",
)
AUDIO = Media(
    "read_audio",
    "audio",
    "wav flac ogg opus oga wave aif aiff au sph mp3 m4a aac",
    rb"(RIFF|RF64)....WAVE|fLaC|OggS|ID3[\2-\4]|FORM....AIF|caff\0|#!AMR|NIST_1A|....ftypM4[AB]|0&\xb2u",
)
VIDEOS = Media(
    "read_videos",
    "video",
    "mp4 mov webm mkv avi m4v 3gp flv ivf mts m2ts ts mpg mpeg wmv ogv",
    rb"....ftyp(?!avif|hei|mif1|M4[AB])|\x1aE\xdf\xa3|RIFF....AVI |\0\0\x01\xba",
)


class FolderReader(FileReader):
    def __init__(self, media: Media, root: Paths, classes: Iterable[str] | None, options: Options) -> None:
        listed = checked_classes(classes)
        suffixes = tuple(f".{suffix}" for suffix in media.suffixes.split())
        what = f"{media.field} files ({', '.join(suffixes[:4])} and the like)"

        def keep(name: str) -> bool:
            return name.lower().endswith(suffixes)

        lookalike = starting_with(media.magic)
        super().__init__(find_data(root, options, keep=keep, what=what, lookalike=lookalike, classes=listed or ()))
        labelled = label_by_folder(self.files, listed, keep)
        self._labels = None if labelled is None else labelled.labels
        if labelled is not None:
            self.classes, self._changed_default = labelled.classes, labelled.changed_default
        self.kind, self._field = media.kind, media.field

    def __len__(self) -> int:
        return len(self.files)

    def identity(self) -> Identity:
        identity = super().identity()
        return identity if self._labels is None else identity._replace(names=digest(identity.names, self._labels))

    def _depends_on(self) -> tuple[Any, ...]:
        return (self.files, self._labels)

    def _first_records(self, count: int) -> Reader:
        (reader := copy.copy(self)).files = self.files.subset(np.arange(count))
        reader._labels = None if self._labels is None else self._labels[:count]
        return reader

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
        return file_names(self.files, indices)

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
        classes: Folder names in label order; by default, those that hold images, sorted. A folder such as `val`
            takes the classes of the `train` beside it, and folders named `0`, `2` and `5` keep those numbers. An empty
            list reads everything without labels.
        storage_options: Passed to fsspec, for credentials and endpoints.

    Raises:
        FileNotFoundError: If `root` is missing or holds no images.
        ValueError: If it holds splits such as `train/` and `val/`, images beside class folders, or a folder that
            `classes` does not list.

    Example:
        >>> photos = jl.read_images("data/train")
        >>> len(photos), sorted(photos[0])
        (12, ['image', 'label'])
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
