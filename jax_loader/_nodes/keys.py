"""A field's values, or the records' names, as 64-bit keys. Splits and groups rest on them, so they never change."""

import functools
import hashlib
import posixpath
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import MISSING, is_present
from jax_loader._base.errors import FieldError, Origin
from jax_loader._nodes.passes import Pass, Runs, Version
from jax_loader._nodes.select import check_fields
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows, flat_origins
from jax_loader._plan.scope import Scope
from jax_loader._plan.user_code import origin_of, record_error

_IN_A_FILE = re.compile(r"(.*)(, (?:row|line|tokens) \d[^/]*)", re.DOTALL)
_IN_A_TAR = re.compile(r".*?\.(?:tar[.\w]*|tgz):(.*)", re.DOTALL)


def keys_of(node: Node, field: str, action: str, version: Version) -> Runs:
    """Equal for records that have the same value in `field`."""
    if (found := check_fields(node, [field], action)) not in (None, [field]):
        raise FieldError(f"{action} needs one field, and {field!r} stands for {found}")
    return Pass(node, f"{action} on {field!r}", functools.partial(_field_keys, field), version).result()


def name_keys(node: Node) -> Runs:
    """From each record's file or member. Where it has neither, from its number."""

    def keys(scope: Scope, rows: Rows) -> NDArray[np.uint64]:
        return np.array([_key(_name(flat_origins([origins])[0])) for origins in rows.origins()], np.uint64)

    return Pass(node, "split by name", keys, None).result()


def _name(origin: Origin) -> str | int:
    """The same wherever the data lies, and however its members are dealt into tar shards."""
    if origin.key is None:
        return origin.index
    if row := _IN_A_FILE.fullmatch(origin.key):
        return posixpath.basename(row[1]) + row[2]
    return member[1] if (member := _IN_A_TAR.fullmatch(origin.key)) else origin.key


def _field_keys(field: str, scope: Scope, rows: Rows) -> NDArray[np.uint64]:
    column = rows.read((field,)).get(field, [MISSING] * len(rows))
    if not isinstance(column, list) and (column := np.asarray(column)).dtype.kind in "biu" and column.size == len(rows):
        return column.reshape(-1).astype(np.uint64)
    keys = np.empty(len(rows), np.uint64)
    for row, value in enumerate(column):
        if not is_present(value) or (plain := _plain(value)) != plain:
            found = "is missing" if value is MISSING else "is null" if value is None else "is NaN"
            raise record_error(origin_of(rows, row), f"the field {field!r} {found}. Fill it in, or .filter it out")
        keys[row] = _key(plain)
    return keys


def _plain(value: Any) -> Any:
    """Formats differ in how they hold one value: as 3, 3.0 or [3], and as text or bytes."""
    value = value.tolist() if hasattr(value, "dtype") else value
    if isinstance(value, list | tuple):
        return _plain(value[0]) if len(value) == 1 else [_plain(item) for item in value]
    if isinstance(value, bytes | memoryview):
        return str(value, "utf-8", "surrogateescape")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _key(value: Any) -> int:
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return value % 2**64
    return int.from_bytes(hashlib.blake2s(ascii(value).encode(), digest_size=8).digest())
