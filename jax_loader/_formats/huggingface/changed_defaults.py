"""Tells whoever restores an earlier release's state which arguments give that release's stream."""

from typing import Any

import numpy as np

UNAPPLIED = "Pass apply_card=False to read_huggingface"
UNCHECKED = "Pass check_files=False to read_huggingface"
TIDY = "Pass tidy_csv=True to read_huggingface"
AS_STORED = "Pass python_values=False to read_huggingface"


def all_of(*advice: str | None) -> str | None:
    return ". ".join(filter(None, advice)) or None


class ComparesWithRelease:
    """For a reader that must read to tell whether its stream has changed. Advice that is assigned to it is added."""

    _assigned: str | None = None

    def _own_advice(self) -> str | None:
        raise NotImplementedError

    @property
    def _changed_default(self) -> str | None:
        return all_of(self._own_advice(), self._assigned)

    @_changed_default.setter
    def _changed_default(self, advice: str | None) -> None:
        self._assigned = advice


def add_advice(reader: Any, advice: str | None) -> None:
    if advice:
        reader._changed_default = (
            advice if isinstance(reader, ComparesWithRelease) else all_of(reader._changed_default, advice)
        )


def are_alike(first: Any, second: Any) -> bool:
    """Whether two columns or values give the same batches. Those hold 32-bit integers in any case."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_alike(first[key], second[key]) for key in first)
    if isinstance(first, list) or isinstance(second, list):
        both = isinstance(first, list | np.ndarray) and isinstance(second, list | np.ndarray)
        return both and len(first) == len(second) and all(map(are_alike, first, second))
    if not isinstance(first, np.ndarray | np.generic) or not isinstance(second, np.ndarray | np.generic):
        return type(first) is type(second) and first == second
    same_type = first.dtype.name.replace("int64", "int32") == second.dtype.name.replace("int64", "int32")
    return same_type and np.array_equal(first, second, equal_nan=first.dtype.kind == "f")
