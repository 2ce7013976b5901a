"""A field's values as 64-bit keys. Splits and groups rest on them, so they never change."""

import functools
import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import MISSING, is_present
from jax_loader._base.errors import FieldError
from jax_loader._nodes.passes import Pass, Runs, Version
from jax_loader._nodes.select import check_fields
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Scope
from jax_loader._plan.user_code import origin_of, record_error


def keys_of(node: Node, field: str, action: str, version: Version) -> Runs:
    """Equal for records that have the same value in `field`."""
    if (found := check_fields(node, [field], action)) not in (None, [field]):
        raise FieldError(f"{action} needs one field, and {field!r} stands for {found}")
    return Pass(node, f"{action} on {field!r}", functools.partial(_field_keys, field), version).result()


def _field_keys(field: str, scope: Scope, rows: Rows) -> NDArray[np.uint64]:
    column = rows.read((field,)).get(field, [MISSING] * len(rows))
    if not isinstance(column, list) and (column := np.asarray(column)).dtype.kind in "biu" and column.size == len(rows):
        return column.reshape(-1).astype(np.uint64)
    keys = np.empty(len(rows), np.uint64)
    for row, value in enumerate(column):
        if not is_present(value) or (plain := plain_value(value)) != plain:
            found = "is missing" if value is MISSING else "is null" if value is None else "is NaN"
            raise record_error(origin_of(rows, row), f"the field {field!r} {found}. Fill it in, or .filter it out")
        keys[row] = key_of(plain)
    return keys


def plain_value(value: Any) -> Any:
    """Formats differ in how they hold one value: as 3, 3.0 or [3], and as text or bytes."""
    value = value.tolist() if hasattr(value, "dtype") else value
    if isinstance(value, list | tuple):
        return plain_value(value[0]) if len(value) == 1 else [plain_value(item) for item in value]
    if isinstance(value, bytes | memoryview):
        return str(value, "utf-8", "surrogateescape")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def key_of(value: Any) -> int:
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return value % 2**64
    return int.from_bytes(hashlib.blake2s(ascii(value).encode(), digest_size=8).digest())
