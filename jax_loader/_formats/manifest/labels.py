"""Class numbers for a column of text labels."""

import functools
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from jax_loader._base.columns import Column, Indices
from jax_loader._base.errors import LoaderError
from jax_loader._formats.classes import (
    Classes,
    advice_for,
    counted_up,
    integer_of,
    like_training,
    position_of,
    spelling_of,
)
from jax_loader._storage.arrays import Strings
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, dataset_index

Texts = Callable[[], Strings]
Key = Callable[[int], str]  # Names a row for errors.
NamesIn = Callable[[FileSet], Sequence[str]]

_MOST_CLASSES = 1 << 16  # Larger, scattered integers are ids, which get no list of names.


class Labels:
    """The labels of one column. `name` tells apart the columns of `files`, and the ways to read them."""

    classes: Classes | None
    numbers: np.ndarray  # For each of `names`, and a last one for rows that have no label.
    changed_default: str | None = None

    def __init__(self, name: str, files: FileSet, texts: Texts) -> None:
        self._index = dataset_index(f"labels {name}", 1, files, functools.partial(_code, texts))
        self.names = list(self._index["names"])

    def number_as(self, classes: Classes, key: Key) -> None:
        numbers = {name: number for number, name in enumerate(classes)}
        found = [position_of(name, numbers) for name in self.names]
        if None in found:
            unknown = self.names[found.index(None)]
            raise LoaderError(
                f"{self._where(unknown, key)}: the label {unknown!r} is not in classes=. Correct it, or add it there"
            )
        self.classes, self.numbers = classes, np.array([*found, 0], np.int32)

    def number_by_default(self, siblings: Mapping[str, FileSet], names_in: NamesIn, key: Key, location: str) -> None:
        """Integers keep their values, and names are numbered as in the training split."""
        self._refuse_misspellings(key)
        classes = like_training(self.names, siblings, names_in, _ordered, location)
        if _are_integers(classes) and classes != counted_up(classes, len(classes)):
            self._keep_values(key)
        else:
            self.number_as(classes, key)
        dense = _sorted(self.names)
        if self.numbers[:-1].tolist() != list(map({name: at for at, name in enumerate(dense)}.get, self.names)):
            self.changed_default = advice_for(dense, "its own distinct labels as text, sorted (numbers by value)")

    def take(self, indices: Indices) -> Column:
        codes = self._index["codes"][indices]
        numbers = self.numbers[codes]
        return (
            numbers if codes.min() >= 0 else [None if it < 0 else own for it, own in zip(codes, numbers, strict=True)]
        )

    def _keep_values(self, key: Key) -> None:
        """Integers that cannot index a list of classes."""
        values = [integer_of(name) or 0 for name in self.names]
        if wide := [name for name, value in zip(self.names, values, strict=True) if not -(2**31) <= value < 2**31]:
            raise LoaderError(
                f"{self._where(wide[0], key)}: the label {wide[0]} does not fit int32. To number such labels from 0, "
                "list them in classes="
            )
        self.classes, self.numbers = None, np.array([*values, 0], np.int32)

    def _refuse_misspellings(self, key: Key) -> None:
        spellings: dict[str, str] = {}
        for name in self.names:
            if (other := spellings.setdefault(spelling_of(name), name)) != name:
                raise LoaderError(
                    f"{self._where(name, key)}: the label {name!r} looks like another spelling of {other!r} "
                    f"({self._where(other, key)}). Correct one, or list both in classes= if they are different classes"
                )

    def _where(self, name: str, key: Key) -> str:
        return key(int(self._index["first_rows"][self.names.index(name)]))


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


def _ordered(names: Collection[str]) -> Classes:
    return counted_up(names, max(_MOST_CLASSES, 2 * len(names))) or _sorted(names)


def _sorted(names: Collection[str]) -> Classes:
    if all(name.isdecimal() and len(name) < 20 for name in names):
        return tuple(sorted(names, key=lambda name: (int(name), name)))
    return tuple(sorted(names))


def _are_integers(names: Collection[str]) -> bool:
    return bool(names) and None not in map(integer_of, names)
