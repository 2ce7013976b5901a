"""Class numbers for a column of text labels."""

import functools
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_loader._base.columns import Column, Indices
from jax_loader._base.errors import LoaderError
from jax_loader._storage.arrays import Strings
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, dataset_index

Texts = Callable[[], Strings]


class Labels:
    """`name` tells apart the columns of `files`, and the ways to read them. `key` names a row for errors."""

    def __init__(self, name: str, files: FileSet, texts: Texts, key: Callable[[int], str], given: Any) -> None:
        self._index = dataset_index(f"labels {name}", 1, files, functools.partial(_code, texts))
        first_rows = dict(zip(self._index["names"], self._index["first_rows"].tolist(), strict=True))
        self.classes = _classes(list(first_rows), lambda name: key(first_rows[name]), given)
        numbers = {name: number for number, name in enumerate(self.classes)}
        self._numbers = np.array([*(numbers[name] for name in first_rows), -1], np.int32)

    def take(self, indices: Indices) -> Column:
        numbers = self._numbers[self._index["codes"][indices]]
        return numbers if numbers.min() >= 0 else [None if number < 0 else number for number in numbers]


def _code(column: Texts, files: FileSet) -> Found:
    """Numbers the labels in the order in which they appear, and an empty one as -1."""
    texts, seen = column(), {"": -1}
    codes = np.fromiter((seen.setdefault(label_name(text), len(seen) - 1) for text in texts), np.int32, len(texts))
    distinct, first_rows = np.unique(codes, return_index=True)
    return {"names": Strings.of(list(seen)[1:]), "first_rows": first_rows[distinct >= 0], "codes": codes}


def label_name(value: object) -> str:
    """Equal for labels that look the same, and for 3 and 3.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return unicodedata.normalize("NFC", str(value)).strip()


def _classes(names: list[str], where: Callable[[str], str], given: tuple[str, ...] | None) -> tuple[str, ...]:
    if given is not None:
        known = set(given)
        if unknown := next((name for name in names if name not in known), None):
            raise LoaderError(
                f"{where(unknown)}: the label {unknown!r} is not in classes=. Correct it, or add it there"
            )
        return given
    spellings: dict[str, str] = {}
    for name in names:
        other = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if other != name:
            raise LoaderError(
                f"{where(name)}: the label {name!r} looks like another spelling of {other!r} ({where(other)}). "
                "Correct one, or list both in classes= if they are different classes"
            )
    if all(name.isdecimal() and len(name) < 20 for name in names):
        return tuple(sorted(names, key=lambda name: (int(name), name)))
    return tuple(sorted(names))
