"""One set of fields for shards whose schemas differ in order, width or the columns that they have."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from jax_loader._base.columns import Indices, Wanted
from jax_loader._base.errors import LoaderError
from jax_loader._formats.arrow_fields import Field, Holds, class_names, fields_of, merged, pyarrow
from jax_loader._storage.files import FileSet
from jax_loader._storage.strings import Strings


class Schemas:
    """Columns that cannot be joined are an error only when they are read."""

    def __init__(
        self, files: FileSet, serialised: Strings, rows: Indices, has_values: Callable[[list[tuple[int, Field]]], bool]
    ) -> None:
        """`rows` are each file's. `has_values` tells whether any of these files has a value in its field."""
        self.holds: dict[str, Holds] = {}
        self._conflicts: dict[str, str] = {}
        self._of_file: list[dict[str, Field]] = [{}] * len(files)
        labels: dict[str, tuple[tuple[str, ...], str]] = {}
        distinct: dict[bytes, dict[str, Field]] = {}
        types: dict[str, dict[Holds, list[tuple[int, Field]]]] = {}
        for number in np.flatnonzero(rows).tolist() or [0]:
            (data,) = serialised.take_bytes(np.array([number]))
            if data not in distinct:
                path, schema = files.path(number), pyarrow().ipc.read_schema(pyarrow().py_buffer(data))
                try:
                    distinct[data] = fields_of(schema, path)
                except UnicodeDecodeError:
                    raise LoaderError(f"{path} is damaged: a name in its schema is not UTF-8. Copy it again") from None
                for name, names in class_names(schema).items():
                    if labels.setdefault(name, (names, path))[0] != names:
                        self._conflicts[name] = f"numbers its classes differently in {labels[name][1]} and {path}"
            self._of_file[number] = distinct[data]
            for name, field in distinct[data].items():
                types.setdefault(name, {}).setdefault(field.holds, []).append((number, field))
        for name, places in types.items():
            # Writers give a column of nulls any type, often float64. Only reading tells, so only a conflict is read.
            if sum(holds.kind is not None for holds in places) > 1:
                places = {holds: own for holds, own in places.items() if has_values(own)} or places
            paths = [files.path(own[0][0]) for own in places.values()]
            for holds, path in zip(places, paths, strict=True):
                self._add(name, holds, paths[0], path)
        self.classes = (labels.get("label") or next(iter(labels.values()), (None,)))[0]

    def of_file(self, number: int) -> dict[str, Field]:
        return self._of_file[number]

    def usable(self, wanted: Wanted) -> tuple[str, ...]:
        names = tuple(self.holds) if wanted is None else wanted
        for name in names:
            if name in self._conflicts:
                raise LoaderError(
                    f"The column {name!r} {self._conflicts[name]}. Read them separately, or .select the other columns"
                )
        return names

    def _add(self, name: str, holds: Holds, first_path: str, path: str) -> None:
        so_far = self.holds.setdefault(name, holds)
        if both := merged(so_far, holds):
            self.holds[name] = both
        else:
            self._conflicts[name] = f"holds {so_far} in {first_path}, but {holds} in {path}"
