"""The `.idx` file of a Megatron-LM indexed dataset."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.errors import LoaderError

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class Documents(NamedTuple):
    dtype: np.dtype[Any]
    bounds: NDArray[np.int64]  # The token at which each document starts, then the number of tokens.


def parse_index(data: bytes | memoryview, data_bytes: int, where: str) -> Documents:
    """The documents of a `.bin` file of `data_bytes`. A document may be stored as several sequences."""

    def damaged(cause: str) -> LoaderError:
        return LoaderError(f"{where} {cause}. Copy the .bin and .idx pair again, or rerun the preprocessing")

    if len(data) < _HEADER.size or bytes(data[: len(_MAGIC)]) != _MAGIC:
        raise damaged("is not a Megatron index: it does not start with an MMIDIDX header")
    _, version, code, sequences, marks = _HEADER.unpack_from(data)
    if version != 1:
        raise damaged(f"has version {version}, and only version 1 is known")
    if code not in _DTYPES:
        raise damaged(f"declares the dtype code {code}, which is not an integer type")
    needed = _HEADER.size + 12 * sequences + 8 * marks
    if len(data) < needed:
        raise damaged(f"is truncated: it has {len(data):,} bytes and its header needs {needed:,}")

    dtype = np.dtype(_DTYPES[code])
    sizes = np.frombuffer(data, "<i4", sequences, _HEADER.size)
    pointers = np.frombuffer(data, "<i8", sequences, _HEADER.size + 4 * sequences)
    firsts = np.frombuffer(data, "<i8", marks, _HEADER.size + 12 * sequences)
    starts = np.zeros(sequences + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=starts[1:])
    if (sizes < 0).any() or (pointers != starts[:-1] * dtype.itemsize).any():
        raise damaged("is damaged: its sequences do not follow one another")
    if starts[-1] * dtype.itemsize != data_bytes:
        raise damaged(f"describes {starts[-1] * dtype.itemsize:,} bytes of tokens, but its .bin has {data_bytes:,}")
    if marks <= 1:  # The writer never marked the end of a document.
        return Documents(dtype, starts)
    if firsts[0] != 0 or firsts[-1] > sequences or (firsts[1:] < firsts[:-1]).any():
        raise damaged("is damaged: its documents are out of order")
    return Documents(dtype, starts[firsts if firsts[-1] == sequences else np.append(firsts, sequences)])
