"""Object detection data in COCO's format."""

import contextlib
import functools
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from jax_loader._base.columns import Column, Columns, Indices, Kind, Wanted
from jax_loader._base.errors import BadRecord, escaping_errors
from jax_loader._base.threads import run_all
from jax_loader._formats.classes import Classes, advice_for, checked_classes, like_training, some
from jax_loader._formats.coco_annotations import read_annotations, read_categories
from jax_loader._formats.exif import Orientation, orientation_of, without_orientation
from jax_loader._formats.finding.data_files import refuse_pointers, suffix_of
from jax_loader._formats.finding.siblings import sibling_files
from jax_loader._formats.linked_files import find_listed, portable, require_some, storable
from jax_loader._formats.record_names import file_names
from jax_loader._images.header import declared_size, format_of
from jax_loader._nodes.leaves.reader import FileReader
from jax_loader._source import Source, source_of
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.arrays import Strings, bounds_of
from jax_loader._storage.confinement import DatasetFolder
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, dataset_index
from jax_loader._storage.listing import Options, Path, find_files
from jax_loader._storage.store import Data

Exif: TypeAlias = Literal["apply", "ignore"] | None

_JPEG_HEAD_BYTES = 16 << 10  # The orientation is among the first tags.


@escaping_errors()
def read_coco(
    annotations: Path,
    images: Path,
    *,
    crowd: bool = False,
    classes: Iterable[str] | None = None,
    exif: Exif = None,
    trust_paths: bool = False,
    storage_options: Options = None,
) -> Source:
    """Reads a COCO annotation file, with a record for each image, including those with no objects.

    The fields are `image` (encoded bytes), `boxes` (float32, a row of left, top, right and bottom for each object, as
    fractions of the image), `labels` (int32, indexing `.classes`) and `image_id`. Boxes are cut at the image's edge,
    and those that then have no area are left out.

    Args:
        annotations: The JSON file, such as `instances_train2017.json`.
        images: The folder that its `file_name`s are relative to.
        crowd: Whether to keep crowd regions, and add a `crowd` field that marks them.
        classes: Category names in label order. By default they are in the order of their ids, and a held-out split
            takes those of the training split beside it.
        exif: For photos that an EXIF tag turns: `"apply"` if the boxes were drawn on the turned photo, or `"ignore"`
            if on the stored pixels. By default the annotated width and height decide, or else the record is bad.
        trust_paths: Follows names and symbolic links that lead outside `images`.
        storage_options: Passed to the fsspec file system.
    """
    if exif not in (None, "apply", "ignore"):
        raise ValueError(f"exif must be 'apply' or 'ignore', not {exif!r}")
    return source_of(
        CocoReader(annotations, images, crowd, storage_options, checked_classes(classes), exif, trust_paths)
    )


class CocoReader(FileReader):
    kind = "read_coco"

    def __init__(
        self,
        annotations: Path,
        images: Path,
        crowd: bool = False,
        options: Options = None,
        classes: Classes | None = None,
        exif: Exif = None,
        trust_paths: bool = False,
    ) -> None:
        file = find_files(annotations, options, keep=_is_json, what="COCO annotation files")
        if len(file) > 1:
            first = ", ".join(file.names.take(np.arange(min(len(file), 6))))
            raise ValueError(f"annotations must be one file, but {file.location} has {len(file)}: {first}")
        refuse_pointers(file)
        super().__init__(file)
        self._ragged, self._exif = ("boxes", "labels", "crowd") if crowd else ("boxes", "labels"), exif
        self._index = dataset_index(f"coco {bool(crowd)}", 3, file, functools.partial(_build, bool(crowd)))
        self.bounds = bounds_of([len(self._index["ids"])])
        self._number_categories(classes)
        folder, names = DatasetFolder(images, options, trust_paths), list(self._index["file_names"])
        folder.check(names, file.path(0))
        self._images = find_listed(images, names, options)
        if not all(map(str.isascii, names)):  # Other spellings of these may have been found.
            folder.check_links(self._images)
        require_some(self._images, lambda _: file.path(0), "images")

    def _number_categories(self, given: Classes | None) -> None:
        own = tuple(unicodedata.normalize("NFC", name) for name in self._index["classes"])
        if (classes := given) is None:
            # Where two categories have one name, only their places tell them apart.
            siblings = sibling_files(self.files, _is_json) if len(set(own)) == len(own) else {}
            classes = like_training(own, siblings, read_categories, tuple, self.location)
        places = {name: number for number, name in enumerate(classes)}
        in_place = classes[: len(own)] == own
        numbers = np.array(range(len(own)) if in_place else [places.get(name, -1) for name in own], np.int32)
        if unknown := [own[at] for at in np.unique(self._index["labels"]).tolist() if numbers[at] < 0]:
            raise ValueError(f"{self.location} has categories that classes= does not list: {some(unknown)}. Add them")
        self.classes, self._numbers = classes, numbers
        renumbered = given is None and not in_place
        self._old_numbering = advice_for(own, "its own categories, in the order of their ids") if renumbered else None

    @functools.cached_property
    def _changed_default(self) -> str | None:  # type: ignore[override]
        if self._old_numbering or self._exif:
            return self._old_numbering
        boxed = np.flatnonzero(np.diff(self._index["bounds"]).astype(bool) & (self._images.sizes > 0))
        return "Pass exif='apply'" if any(run_all(self._is_turned, boxed.tolist())) else None

    def _is_turned(self, index: int) -> bool:
        """Whether its boxes do not fit the photo as decoders show it, or may not."""
        head = self._images.read(index, 0, _JPEG_HEAD_BYTES)
        if head.startswith(b"\xff\xd8") and not orientation_of(head):
            return False
        tag = orientation_of(data := self._images.read(index))
        with contextlib.suppress(BadRecord):
            return tag is not None and self._exif_by_shape(index, data, tag) != "apply"
        return False

    def _depends_on(self) -> tuple[Any, ...]:
        return (self.files, self._images, self._ragged, self._exif)

    def identity(self) -> Identity:
        records, names, sizes = super().identity()
        return Identity(records, names, digest(sizes, self._images.sizes))

    def fields(self) -> Mapping[str, Kind]:
        ragged: dict[str, Kind] = dict.fromkeys(self._ragged, "number")
        return {"image": "bytes", **ragged, "image_id": "text" if isinstance(self._index["ids"], Strings) else "number"}

    def key(self, index: int) -> str:
        return self._images.names[index]

    def _record_names(self, indices: Indices) -> list[str]:
        return file_names(self._images, indices)

    def _classes_by_field(self) -> dict[str, tuple[str, ...]]:
        return {"labels": self.classes or ()}

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        bounds = self._index["bounds"]
        return bounds[indices + 1] - bounds[indices] if field in self._ragged else None

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        return {name: self._column(name, indices) for name in (self.fields() if wanted is None else wanted)}

    def _column(self, name: str, indices: Indices) -> Column:
        if name == "image":
            photos = self._images.read_files(indices)
            return photos if self._exif == "apply" else list(map(self._fitted, indices.tolist(), photos))
        if name == "image_id":
            return self._index["ids"].take(indices)
        values, bounds = self._index[name], self._index["bounds"]
        spans = zip(bounds[indices].tolist(), bounds[indices + 1].tolist(), strict=True)
        own = self._numbers.take if name == "labels" else np.ndarray.copy
        return [own(values[start:stop]) for start, stop in spans]

    def _fitted(self, index: int, photo: Data) -> Data:
        """The file, without its orientation if the boxes were drawn on the stored pixels."""
        tag = orientation_of(photo)
        if tag is None or (self._exif is None and len(set(self._index["bounds"][index : index + 2])) == 1):
            return photo
        if (exif := self._exif or self._exif_by_shape(index, photo, tag)) is None:
            raise BadRecord(
                f"its EXIF orientation is {tag.value}, and its size does not show which way up its boxes were drawn. "
                "Pass exif='apply' to read_coco if the labelling tool turned photos, or exif='ignore' if it did not"
            )
        return without_orientation(photo, tag) if exif == "ignore" else photo

    def _exif_by_shape(self, index: int, photo: Data, tag: Orientation) -> Exif:
        """A quarter turn makes a wide photo tall, and the annotations say which of the two was labelled."""
        if not tag.swaps_axes:
            return None
        width, height = declared_size(without_orientation(photo, tag), format_of(photo))
        agreement = np.sign(width - height) * self._index["shapes"][index]
        return "ignore" if agreement > 0 else "apply" if agreement < 0 else None


def _is_json(name: str) -> bool:
    return suffix_of(name) == ".json"


def _build(crowd: bool, file: FileSet) -> Found:
    found = read_annotations(file)
    kept = np.ones_like(found.crowd) if crowd else ~found.crowd
    ids = found.image_ids
    return {
        "classes": Strings.of(storable(found.classes)),
        "file_names": Strings.of(storable(map(portable, found.file_names))),
        "ids": Strings.of(storable(map(str, ids))) if ids and isinstance(ids[0], str) else np.array(ids, np.int64),
        "shapes": np.sign(found.sizes[:, 0] - found.sizes[:, 1]).astype(np.int8),
        "bounds": bounds_of(kept)[found.bounds],
        "boxes": found.boxes[kept],
        "labels": found.labels[kept],
        "crowd": found.crowd[kept],
    }
