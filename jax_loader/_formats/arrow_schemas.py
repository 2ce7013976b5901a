"""One set of fields for shards whose schemas differ in order, width or the columns that they have."""

from __future__ import annotations

import numpy as np

from jax_loader._base.columns import Wanted
from jax_loader._base.errors import LoaderError
from jax_loader._formats.arrow_fields import Field, Holds, class_names, fields_of, merged, pyarrow
from jax_loader._storage.files import FileSet
from jax_loader._storage.strings import Strings


class Schemas:
    """Columns that cannot be joined are an error only when they are read."""

    def __init__(self, files: FileSet, serialised: Strings) -> None:
        self.holds: dict[str, Holds] = {}
        self._conflicts: dict[str, str] = {}
        self._of_file: list[dict[str, Field]] = []
        labels: dict[str, tuple[str, ...]] = {}
        first_in: dict[str, str] = {}
        distinct: dict[bytes, dict[str, Field]] = {}
        for number in range(len(files)):
            (data,) = serialised.take_bytes(np.array([number]))
            if data not in distinct:
                path, schema = files.path(number), pyarrow().ipc.read_schema(pyarrow().py_buffer(data))
                try:
                    distinct[data] = fields_of(schema, path)
                except UnicodeDecodeError:
                    raise LoaderError(f"{path} is damaged: a name in its schema is not UTF-8. Copy it again") from None
                for name, field in distinct[data].items():
                    self._add(name, field.holds, first_in.setdefault(name, path), path)
                for name, names in class_names(schema).items():
                    if labels.setdefault(name, names) != names:
                        self._conflicts[name] = f"numbers its classes differently in {first_in[name]} and {path}"
            self._of_file.append(distinct[data])
        self.classes = labels.get("label") or next(iter(labels.values()), None)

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
