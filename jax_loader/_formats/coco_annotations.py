"""Parses and checks a COCO annotation file."""

import contextlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.errors import LoaderError
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._formats.manifest.labels import label_name
from jax_loader._storage.files import FileSet
from jax_loader._storage.json_values import parse_json
from jax_loader._storage.unpack import Unpacked

_CATEGORIES = re.compile(r'"categories"\s*:\s*(?=\[)')
_END_BYTES = 1 << 20


class Annotations(NamedTuple):
    classes: list[str]
    file_names: list[str]
    image_ids: list[int] | list[str]
    sizes: NDArray[np.float64]  # Each image's width and height.
    bounds: NDArray[np.int64]  # Image `i` owns the boxes from `bounds[i]` to `bounds[i + 1]`.
    boxes: NDArray[np.float32]
    labels: NDArray[np.int32]
    crowd: NDArray[np.bool_]


class _Flaw(Exception):
    """Something wrong with one entry."""


def read_annotations(file: FileSet) -> Annotations:
    data, path = Unpacked(file), file.path(0)
    if data.size(0) > limits.record_bytes:
        raise LoaderError(beyond_limit("record_bytes", f"The size of {path}", data.size(0)))
    try:
        document = parse_json(data.read(0))
    except ValueError as error:
        raise LoaderError(f"{path} is not valid JSON: {error}. Correct it there, or export it again") from None
    return parse_annotations(document, path)


def read_categories(file: FileSet) -> list[str]:
    """The class names alone. Writers put them first or last, which spares parsing hundreds of megabytes."""
    data = Unpacked(file)
    for start in 0, max(data.size(0) - _END_BYTES, 0):
        text = data.read(0, start, start + _END_BYTES).decode("utf-8", "replace")
        if found := _CATEGORIES.search(text):
            with contextlib.suppress(ValueError, RecursionError, LoaderError):
                categories, _ = json.JSONDecoder().raw_decode(text, found.end())
                if classes := parse_annotations({"images": [], "categories": categories}, "").classes:
                    return classes
    return read_annotations(file).classes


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
        sizes=sizes,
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
