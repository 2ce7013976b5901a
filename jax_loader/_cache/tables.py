"""Where each value lies, worked out from the shards' headers and tables."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_loader._cache.shard import HEADER, opened, widened
from jax_loader._cache.values import ABSENT, Form
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found
from jax_loader._storage.strings import bounds_of


class Layout(NamedTuple):
    """One field, over all shards."""

    forms: tuple[Form, ...]
    shape: tuple[int, ...] | None  # If every value is an array of this one shape and dtype.
    size: int  # In bytes.

    @property
    def widths(self) -> NDArray[np.int64]:
        return np.array([np.dtype(form.dtype).itemsize for form in self.forms], np.int64)


def read_header(files: FileSet, number: int) -> dict[str, Any]:
    return _header(files.open(number, 1 << 14), files.path(number))


def header_at(path: Path) -> dict[str, Any]:
    return _header(path.open("rb"), str(path))


def _header(file: BinaryIO, shown: str) -> dict[str, Any]:
    with opened(file, shown) as archive:
        header: dict[str, Any] = json.loads(archive.read(HEADER))
        return header


def layouts_of(headers: list[dict[str, Any]]) -> dict[str, Layout]:
    filled = [header["fields"] for header in headers if header["records"]]
    layouts = {}
    for member in dict.fromkeys(member for fields in filled for member in fields):
        entries = [fields.get(member, {"forms": [ABSENT], "shape": None, "bytes": 0}) for fields in filled]
        forms = tuple(dict.fromkeys(Form(*form) for entry in entries for form in entry["forms"]))
        shape = entries[0]["shape"]
        fixed = len(forms) == 1 and forms[0].type == "array" and all(entry["shape"] == shape for entry in entries)
        size = sum(entry["bytes"] for entry in entries)
        layouts[member] = Layout(forms, tuple(shape) if fixed and shape is not None else None, size)
    return layouts


def scan_tables(layouts: dict[str, Layout], files: FileSet, number: int) -> Found:
    """For each field, its values if they are single numbers; or else each value's start, shape and form."""
    found = {}
    with opened(files.open(number, 1 << 16), files.path(number)) as archive:
        header = json.loads(archive.read(HEADER))
        for member, layout in layouts.items():
            tables = _tables(archive, header, member, layout)
            if layout.shape == ():
                values = _array(archive, f"{member}.values") if header["records"] else np.zeros(0, np.uint8)
                tables = {"values": values.view(np.uint8).reshape(header["records"], layout.widths[0])}
            found.update({f"{member}.{name}": table for name, table in tables.items()})
    return found


def _tables(archive: zipfile.ZipFile, header: dict[str, Any], member: str, layout: Layout) -> dict[str, NDArray[Any]]:
    rows, rank = header["records"], max(form.rank for form in layout.forms)
    if (entry := header["fields"].get(member)) is None:
        forms = np.full(rows, layout.forms.index(ABSENT) if rows else 0, np.uint16)
        return {"starts": np.zeros(rows, np.int64), "shapes": np.zeros((rows, rank), np.uint8), "forms": forms}
    renumbered = np.array([layout.forms.index(Form(*form)) for form in entry["forms"]], np.uint16)
    forms, shapes = renumbered[_array(archive, f"{member}.forms")], widened(_array(archive, f"{member}.shapes"), rank)
    bounds = bounds_of(shapes.prod(1, dtype=np.int64) * layout.widths[forms])
    if len(forms) != rows or bounds[-1] != entry["bytes"]:
        raise ValueError(f"the tables of {member} do not match its values")
    return {"starts": bounds[:-1] + entry["offset"], "shapes": shapes, "forms": forms}


def _array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    with archive.open(f"{name}.npy") as member:  # Reaching its end checks its CRC.
        return np.lib.format.read_array(member, allow_pickle=False)
