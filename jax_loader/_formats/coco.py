"""Object detection data in COCO's format."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Column, Columns, Indices, Kind, Wanted
from jax_loader._base.errors import LoaderError, escaping_errors
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._formats.finding.data_files import refuse_pointers, suffix_of
from jax_loader._formats.linked_files import find_listed, portable, require_some, storable
from jax_loader._formats.manifest.labels import label_name
from jax_loader._nodes.leaves.reader import FileReader
from jax_loader._source import Source, source_of
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.arrays import Strings, bounds_of
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, dataset_index
from jax_loader._storage.json_values import parse_json
from jax_loader._storage.listing import Options, Path, find_files
from jax_loader._storage.unpack import Unpacked


@escaping_errors()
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


class CocoReader(FileReader):
    kind = "read_coco"

    def __init__(self, annotations: Path, images: Path, crowd: bool = False, storage_options: Options = None) -> None:
        file = find_files(
            annotations, storage_options, keep=lambda it: suffix_of(it) == ".json", what="COCO annotations"
        )
        if len(file) > 1:
            names = ", ".join(file.names.take(np.arange(min(len(file), 6))))
            raise ValueError(f"annotations must be one file, but {file.location} has {len(file)}: {names}")
        refuse_pointers(file)
        super().__init__(file)
        self._ragged = ("boxes", "labels", "crowd") if crowd else ("boxes", "labels")
        self._index = dataset_index(f"coco {bool(crowd)}", 2, file, functools.partial(_build, bool(crowd)))
        self.bounds = bounds_of([len(self._index["ids"])])
        self.classes = tuple(self._index["classes"])
        self._images = find_listed(images, list(self._index["file_names"]), storage_options)
        require_some(self._images, lambda _: file.path(0), "images")

    def identity(self) -> Identity:
        records, names, sizes = super().identity()
        return Identity(records, names, digest(sizes, self._images.sizes))

    def fields(self) -> Mapping[str, Kind]:
        ragged: dict[str, Kind] = dict.fromkeys(self._ragged, "number")
        return {"image": "bytes", **ragged, "image_id": "text" if isinstance(self._index["ids"], Strings) else "number"}

    def key(self, index: int) -> str:
        return self._images.names[index]

    def _record_names(self, indices: Indices) -> list[str]:
        return [self.key(index) for index in indices.tolist()]

    def _classes_by_field(self) -> dict[str, tuple[str, ...]]:
        return {"labels": self.classes or ()}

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
        raise LoaderError(beyond_limit("record_bytes", f"The size of {path}", data.size(0)))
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


class Annotations(NamedTuple):
    classes: list[str]
    file_names: list[str]
    image_ids: list[int] | list[str]
    bounds: NDArray[np.int64]  # Image `i` owns the boxes from `bounds[i]` to `bounds[i + 1]`.
    boxes: NDArray[np.float32]
    labels: NDArray[np.int32]
    crowd: NDArray[np.bool_]


class _Flaw(Exception):
    """Something wrong with one entry."""


def parse_annotations(document: Any, where: str) -> Annotations:
    if not isinstance(document, dict) or not isinstance(document.get("images"), list):
        raise LoaderError(f"{where} has no 'images' list. Pass a COCO annotation file, such as instances_val2017.json")
    place = where

    def entries(section: str) -> Iterator[dict[str, Any]]:
        nonlocal place
        listed, place = document.get(section) or [], f"{where}: {section!r}"
        if not isinstance(listed, list):
            raise _Flaw("is not a list")
        for at, entry in enumerate(listed):
            place = f"{where}: {section}[{at}]"
            if not isinstance(entry, dict):
                raise _Flaw("is not an object")
            yield entry

    try:
        names = _by_id((entry["id"], label_name(entry["name"] or entry["id"])) for entry in entries("categories"))
        order = sorted(names, key=lambda id_: (isinstance(_loosely(id_), str), _loosely(id_), str(id_)))
        labels = _numbered(order)
        images = _by_id((entry["id"], _image(entry)) for entry in entries("images"))
        rows = _numbered(list(images))
        objects = np.fromiter((_object(entry, rows, labels) for entry in entries("annotations")), (np.float64, 7))
    except KeyError as error:
        hint = "read_coco needs boxes, as in instances_val2017.json" if error.args == ("bbox",) else "Add it"
        raise LoaderError(f"{place} has no {error}. {hint}") from None
    except _Flaw as flaw:
        raise LoaderError(f"{place} {flaw}. Correct the entry or remove it") from None

    objects = objects[np.argsort(objects[:, 0], kind="stable")]
    sizes = np.array([image[1:] for image in images.values()], np.float64).reshape(-1, 2)
    boxes = _relative(objects[:, 3:], sizes[objects[:, 0].astype(np.int64)])
    visible = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    objects = objects[visible]
    ids: Any = list(images)
    return Annotations(
        classes=[names[id_] for id_ in order],
        file_names=[image[0] for image in images.values()],
        image_ids=ids if all(isinstance(id_, int) for id_ in ids) else list(map(str, ids)),
        bounds=np.searchsorted(objects[:, 0], np.arange(len(images) + 1)).astype(np.int64),
        boxes=boxes[visible],
        labels=objects[:, 1].astype(np.int32),
        crowd=objects[:, 2] != 0,
    )


def _relative(boxes: NDArray[np.float64], sizes: NDArray[np.float64]) -> NDArray[np.float32]:
    """From x, y, width and height in pixels to corners within [0, 1]."""
    first, second = boxes[:, :2], boxes[:, :2] + boxes[:, 2:]  # A box dragged leftwards has a negative width.
    corners = np.hstack([np.minimum(first, second) / sizes, np.maximum(first, second) / sizes])
    return corners.clip(0, 1).astype(np.float32)


def _by_id(pairs: Iterator[tuple[Any, Any]]) -> dict[int | str, Any]:
    found: dict[int | str, Any] = {}
    for raw, value in pairs:
        if found.setdefault(_id(raw), value) != value:
            raise _Flaw(f"has the id {raw!r}, which an earlier entry has too")
    return found


def _numbered(ids: list[int | str]) -> dict[int | str, int]:
    """Each id's position. An annotation may also write "007" as 7, unless that is another id too."""
    counts = Counter(map(_loosely, ids))
    loose = {_loosely(id_): at for at, id_ in enumerate(ids) if counts[_loosely(id_)] == 1}
    return loose | {id_: at for at, id_ in enumerate(ids)}


def _position(numbered: dict[int | str, int], value: Any) -> int | None:
    found = numbered.get(id_ := _id(value))
    return numbered.get(_loosely(id_)) if found is None else found


def _loosely(id_: int | str) -> int | str:
    return int(id_) if isinstance(id_, str) and id_.isascii() and id_.isdigit() and len(id_) < 19 else id_


def _id(value: Any) -> int | str:
    """Tools write one id as 7, 7.0 and "7". Text that a number would not give back, such as "007", stays text."""
    if isinstance(value, str):
        return number if str(number := _loosely(value)) == value else value
    if isinstance(value, int | float) and abs(value) < 2**63 and value == int(value):
        return int(value)
    raise _Flaw(f"has the id {value!r:.40}, which is neither text nor a 64-bit integer")


def _number(value: Any, what: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < 1e18:
        raise _Flaw(f"has {value!r:.40} in its {what}, where a number belongs")
    return number


def _image(entry: dict[str, Any]) -> tuple[str, float, float]:
    # LVIS gives only a URL, which ends in the split's folder and the file.
    from_url = "file_name" not in entry and "coco_url" in entry
    name = "/".join(str(entry["coco_url"]).split("/")[-2:]) if from_url else entry["file_name"]
    if not isinstance(name, str) or not name:
        raise _Flaw(f"has the file_name {name!r:.40}")
    width, height = _number(entry["width"], "width"), _number(entry["height"], "height")
    if min(width, height) < 1:
        raise _Flaw(f"says that {name} is {width:g} x {height:g} pixels, so its boxes cannot be placed")
    return name, width, height


def _object(entry: dict[str, Any], rows: dict[int | str, int], labels: dict[int | str, int]) -> tuple[float, ...]:
    box = entry["bbox"]
    if not isinstance(box, list) or len(box) != 4:
        raise _Flaw(f"has the bbox {box!r:.60}, which is not [x, y, width, height]")
    row, label = _position(rows, entry["image_id"]), _position(labels, entry["category_id"])
    if row is None:
        raise _Flaw(f"has the image_id {entry['image_id']!r}, which is not in 'images'")
    if label is None:
        raise _Flaw(f"has the category_id {entry['category_id']!r}, which is not in 'categories'")
    return row, label, _number(entry.get("iscrowd") or 0, "iscrowd"), *(_number(value, "bbox") for value in box)
