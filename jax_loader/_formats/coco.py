"""Object detection data in COCO's format."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np

from jax_loader._base.columns import Column, Columns, Indices, Kind, Wanted
from jax_loader._base.errors import LoaderError
from jax_loader._base.limits import beyond, limits
from jax_loader._formats.coco_annotations import parse_annotations
from jax_loader._formats.manifest_links import find_listed, portable, require_some, storable
from jax_loader._formats.text_lines import find_preferring
from jax_loader._read.reader import Reader
from jax_loader._source import Source, source_of
from jax_loader._state.identity import Identity, digest
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, dataset_index
from jax_loader._storage.json_values import parse_json
from jax_loader._storage.listing import Options, Path
from jax_loader._storage.strings import Strings, bounds_of
from jax_loader._storage.unpack import Unpacked


def read_coco(annotations: Path, images: Path, *, crowd: bool = False, storage_options: Options = None) -> Source:
    """A record for each image of a COCO annotation file, including those with no objects.

    The fields are `image` (encoded bytes), `boxes` (float32, a row of left, top, right and bottom for each object, as
    fractions of the image), `labels` (int32, indexing `.classes`) and `image_id`. Boxes are cut at the image's edge,
    and those that then have no area are left out.

    Args:
        annotations: The JSON file, such as `instances_train2017.json`.
        images: The folder that its `file_name`s are relative to.
        crowd: Whether to keep crowd regions, and add a `crowd` field that marks them.
        storage_options: Passed to the fsspec file system.
    """
    return source_of(CocoReader(annotations, images, crowd, storage_options))


class CocoReader(Reader):
    kind = "read_coco"

    def __init__(self, annotations: Path, images: Path, crowd: bool = False, storage_options: Options = None) -> None:
        self._file = file = find_preferring(annotations, storage_options, [(".json",)], "COCO annotation files")
        if len(file) > 1:
            names = ", ".join(file.names.take(np.arange(min(len(file), 6))))
            raise ValueError(f"annotations must be one file, but {file.location} has {len(file)}: {names}")
        self.location = file.location
        self._ragged = ("boxes", "labels", "crowd") if crowd else ("boxes", "labels")
        self._index = dataset_index(f"coco {bool(crowd)}", 2, file, functools.partial(_build, bool(crowd)))
        self._images = find_listed(images, list(self._index["file_names"]), storage_options)
        require_some(self._images, lambda _: file.path(0), "images")

    def __len__(self) -> int:
        return len(self._images)

    def identity(self) -> Identity:
        records, names, sizes = self._file.identity(len(self))
        return Identity(records, names, digest(sizes, self._images.sizes))

    def fields(self) -> Mapping[str, Kind]:
        ragged: dict[str, Kind] = dict.fromkeys(self._ragged, "number")
        return {"image": "bytes", **ragged, "image_id": "text" if isinstance(self._index["ids"], Strings) else "number"}

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self._index["classes"])

    def key(self, index: int) -> str:
        return self._images.names[index]

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        bounds = self._index["bounds"]
        return bounds[indices + 1] - bounds[indices] if field in self._ragged else None

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        return {name: self._column(name, indices) for name in (self.fields() if wanted is None else wanted)}

    def _column(self, name: str, indices: Indices) -> Column:
        if name == "image":
            return self._images.read_files(indices)
        if name == "image_id":
            return self._index["ids"].take(indices)
        values, bounds = self._index[name], self._index["bounds"]
        spans = zip(bounds[indices].tolist(), bounds[indices + 1].tolist(), strict=True)
        return [values[start:stop].copy() for start, stop in spans]


def _build(crowd: bool, file: FileSet) -> Found:
    data, path = Unpacked(file), file.path(0)
    if data.size(0) > limits.record_bytes:
        raise LoaderError(beyond("record_bytes", f"The size of {path}", data.size(0)))
    try:
        document = parse_json(data.read(0))
    except ValueError as error:
        raise LoaderError(f"{path} is not valid JSON: {error}. Correct it there, or export it again") from None
    found = parse_annotations(document, path)
    kept = np.ones_like(found.crowd) if crowd else ~found.crowd
    ids = found.image_ids
    return {
        "classes": Strings.of(storable(found.classes)),
        "file_names": Strings.of(storable(map(portable, found.file_names))),
        "ids": Strings.of(storable(map(str, ids))) if ids and isinstance(ids[0], str) else np.array(ids, np.int64),
        "bounds": bounds_of(kept)[found.bounds],
        "boxes": found.boxes[kept],
        "labels": found.labels[kept],
        "crowd": found.crowd[kept],
    }
