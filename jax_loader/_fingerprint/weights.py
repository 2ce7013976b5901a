"""A digest of a model's weights alone, which no new version of Python or of a library changes."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jax_loader._fingerprint.hashing import fingerprint
from jax_loader._fingerprint.values import Walker


def weights_digest(functions: Iterable[Any]) -> str:
    """Of the arrays that these functions and their objects hold, in any order. Single numbers do not count."""
    walker = _ArrayCollector()
    walker.digest(list(functions))
    return fingerprint(sorted(walker.arrays))


class _ArrayCollector(Walker):
    def __init__(self) -> None:
        super().__init__()
        self.arrays: set[str] = set()

    def _whole(self, value: Any) -> str:
        if isinstance(value, np.ndarray | jax.Array) and value.size > 1 and value.dtype != object:
            self.arrays.add(digest := self._once(id(value), value, lambda: self._array(value)))
            return digest
        if type(value) is dict:  # Small ones have a shortcut, which would hide their arrays.
            return self._once(id(value), value, lambda: self._parts(value))
        return super()._whole(value)
