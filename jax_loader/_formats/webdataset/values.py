"""A member's bytes as a value, by its extension."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices, Kind
from jax_loader._base.errors import LoaderError
from jax_loader._formats.numpy_layout import HEADER_BYTES, parse_header
from jax_loader._storage.json_values import parse_json
from jax_loader._storage.store import Data
from jax_loader._storage.unpack import unpack_value

# Raises `ValueError` for a bad member.
Decoder = Callable[[Data], Any]
_PLAIN_INTEGERS = re.compile(rb"(?:-?+\d{1,18}+\r?+\n?+(?:,(?!\Z)|\Z))++")


def decoding(field: str) -> tuple[Kind, Decoder | None]:
    """The field's kind, and its decoder unless it stays as bytes."""
    *inner, last = field.split(".")
    if last not in ("gz", "zst", "zstd") or not inner:
        return _BY_EXTENSION.get(last, ("bytes", None))
    kind, decoder = _BY_EXTENSION.get(inner[-1], ("bytes", None))
    unpack = functools.partial(unpack_value, ending=last)
    return kind, unpack if decoder is None else lambda data: decoder(unpack(data))


def integer(data: Data) -> int:
    try:
        value = int(_text(data))
    except ValueError:
        raise ValueError(f"{bytes(data[:40])!r} is not a whole number") from None
    if not -(2**63) <= value < 2**63:
        raise ValueError("the number does not fit in 64 bits")
    return value


def plain_integers(members: Sequence[Data]) -> Indices | None:
    """All of them with no Python for each, if they are only digits, as nearly all labels are."""
    text = b",".join(members)
    numbers = np.fromstring(text, np.int64, sep=",") if _PLAIN_INTEGERS.fullmatch(text) else None
    return numbers if numbers is not None and len(numbers) == len(members) else None


def _text(data: Data) -> str:
    utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    return str(data, "utf-16" if utf16 else "utf-8").removeprefix("\ufeff")


def _array(data: Data) -> np.ndarray:
    try:
        stored = parse_header(bytes(data[:HEADER_BYTES]), len(data), "it")
    except LoaderError as error:
        raise ValueError(error) from None
    if stored.dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are never loaded. Save a numeric array")
    return stored.over(data, stored.offset).astype(stored.dtype.newbyteorder("="), order="C")


_BY_EXTENSION: dict[str, tuple[Kind, Decoder | None]] = {
    "cls": ("number", integer),
    "cls2": ("number", integer),
    "txt": ("text", _text),
    "text": ("text", _text),
    "json": ("object", parse_json),
    "npy": ("number", _array),
}
