"""Finds one flat field in an Arrow array, checks its buffers and wraps them as `Values`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.warning import warn_once
from jax_loader._formats.arrow_fields import is_list, is_media, numpy_dtype, pyarrow
from jax_loader._formats.arrow_values import Blobs, Coded, Lists, Media, Nullable, Numbers, Objects, Values


@dataclass(frozen=True)
class Converter:
    """Numbers arrive as `dtype`, and `fetch` reads a media file that the table only names.

    Raises `ValueError` for damaged buffers. Arrow's own full check would read every byte of a mapped batch.
    """

    dtype: str | None
    fetch: Callable[[str], bytes]

    def convert(self, array: Any, path: tuple[str, ...]) -> Values:
        pa = pyarrow()
        if isinstance(array.type, pa.FixedShapeTensorType):
            return _shaped(self.convert(array.storage, path), array.type)
        if isinstance(array.type, pa.BaseExtensionType):
            return self.convert(array.storage, path)
        if pa.types.is_run_end_encoded(array.type):
            array.validate(full=True)
            return self.convert(pyarrow("pyarrow.compute").run_end_decode(array), path)
        if pa.types.is_null(array.type):
            return Objects(array)
        has_bitmap = array.null_count and not pa.types.is_union(array.type)
        present = _bits(array, 0) if has_bitmap else None
        values = self._unmasked(array, path, present)
        return values if present is None else Nullable(present, values)

    def _unmasked(self, array: Any, path: tuple[str, ...], present: NDArray[np.bool_] | None) -> Values:
        types, type_ = pyarrow().types, array.type
        if types.is_dictionary(type_):
            codes = _buffer(array.indices, str(type_.index_type), len(array))
            used = codes if present is None else codes[present]
            if used.size and not 0 <= used.min() <= used.max() < len(array.dictionary):
                raise ValueError("a dictionary code is out of range")
            return Coded(codes, self.convert(array.dictionary, path))
        if is_list(type_):
            return self._lists(array, path)
        if is_media(type_):
            return Media(self.convert(array.field("bytes"), ()), self.convert(array.field("path"), ()), self.fetch)
        if types.is_struct(type_):
            return self.convert(array.field(path[0]), path[1:])
        if dtype := numpy_dtype(type_):
            if types.is_decimal(type_):
                array = array.cast("float64")
                if not type_.scale and (abs(array.fill_null(0).to_numpy()) >= 2**53).any():
                    warn_once(
                        ("decimal", str(type_)),
                        f"A column of {type_} holds integers past 2**53, and arrives as float64, which rounds them. "
                        "If they are identifiers, write the column as text or int64",
                    )
            return Numbers(
                _bits(array, 1) if dtype == "bool" else _buffer(array, dtype, len(array)), self.dtype or dtype
            )
        return _other(array)

    def _lists(self, array: Any, path: tuple[str, ...]) -> Values:
        types, count = pyarrow().types, len(array)
        if types.is_fixed_size_list(array.type):
            size = array.type.list_size
            items = self.convert(array.values.slice(array.offset * size, count * size), path)
            if isinstance(items, Numbers):
                return Numbers(items.array.reshape(count, size, *items.array.shape[1:]), items.dtype)
            return Lists(np.arange(count + 1) * size, items)
        if types.is_list_view(array.type) or types.is_large_list_view(array.type):
            array.validate(full=True)
            sizes = array.value_lengths().fill_null(0).to_numpy()
            return Lists(np.concatenate([[0], np.cumsum(sizes)]), self.convert(array.flatten(), path))
        return Lists(_offsets(array, len(array.values)), self.convert(array.values, path))


def _other(array: Any) -> Values:
    types, type_ = pyarrow().types, array.type
    if str(type_) in ("string", "large_string", "binary", "large_binary"):
        data = memoryview(array.buffers()[2] or b"")
        return Blobs(_offsets(array, len(data)), data, text="string" in str(type_))
    # Python's own types cannot hold nanoseconds.
    if types.is_timestamp(type_) or types.is_duration(type_):
        dtype = np.dtype(f"{'M' if types.is_timestamp(type_) else 'm'}8[{type_.unit}]")
        return Numbers(_buffer(array, dtype, len(array)), dtype)
    array.validate(full=True)
    return Objects(array)


def _shaped(values: Values, tensor: Any) -> Values:
    """Gives flat lists the shape that their tensor type declares."""
    order = list(tensor.permutation or range(len(tensor.shape)))
    if isinstance(values, Numbers):
        stored = values.array.reshape(len(values.array), *tensor.shape)
        return Numbers(stored.transpose(0, *(axis + 1 for axis in order)), values.dtype)
    return _Tensors(values, tensor.shape, order)


@dataclass(eq=False)
class _Tensors(Values):
    flat: Values
    shape: list[int]
    order: list[int]

    def take(self, rows: Any) -> Any:
        return [row if row is None else row.reshape(self.shape).transpose(self.order) for row in self.flat.take(rows)]


def _buffer(array: Any, dtype: Any, count: int) -> NDArray[Any]:
    if not len(array):
        return np.zeros(count, dtype)
    return np.frombuffer(array.buffers()[1], dtype, count, array.offset * np.dtype(dtype).itemsize)


def _bits(array: Any, buffer: int) -> NDArray[np.bool_]:
    if not len(array):
        return np.zeros(0, np.bool_)
    packed = np.frombuffer(array.buffers()[buffer] or b"", np.uint8)
    bits = np.unpackbits(packed, count=array.offset + len(array), bitorder="little")
    return bits[array.offset :].view(np.bool_)


def _offsets(array: Any, size: int) -> NDArray[np.integer]:
    offsets = _buffer(array, np.int64 if str(array.type).startswith("large_") else np.int32, len(array) + 1)
    if offsets[0] < 0 or offsets[-1] > size or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("the offsets of its values are out of order")
    return offsets
