"""A field's value from a `tf.Example`, which stores only flat lists of int64, float32 and bytes."""

import io
import itertools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_loader._base.checks import LazyModule
from jax_loader._base.errors import BadRecord
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._formats.records.example_proto import ExampleView
from jax_loader._formats.tfds.features import Field
from jax_loader._storage.arrays import bounds_of, decode
from jax_loader._storage.store import Data

Image = LazyModule("PIL.Image")


def value_of(example: ExampleView, name: str, field: Field) -> Any:
    """Numbers are a fresh array. A lone byte string is a view of the record, and several are lists of copies."""
    try:
        # features.json does not record that a Text is optional.
        optional = field.optional or (field.kind == "text" and not field.sequences)
        if optional and not any(key == name or key.startswith(f"{name}/") for key in example.features):
            return None
        if len(field.sequences) > 1:
            return _ragged(example, name, field)
        return _elements(example, name, "", field, field.sequences)
    except (ValueError, TypeError, OverflowError, OSError, zlib.error) as error:
        raise BadRecord(f"Its feature {name!r} does not match features.json: {error}") from None


def marked_as_yxyx(boxes: Any) -> Any:
    """Notes the coordinates' order in the dtype, for `vision.detection`. The checksum tells if a step changes them."""
    if not isinstance(boxes, np.ndarray):
        return list(map(marked_as_yxyx, boxes))
    return boxes.view(np.dtype(np.float32, metadata={"box_format": "yxyx", "as_read": zlib.crc32(boxes.tobytes())}))


def _ragged(example: ExampleView, name: str, field: Field) -> list[Any]:
    """Sequences of sequences are stored as their innermost elements, and the lengths at each level."""
    values = _elements(example, name, "/ragged_flat_values", field, (-1,))
    lengths_of = f"{name}/shape" if _stores_shapes(field) else name
    for level in reversed(range(len(field.sequences) - 1)):
        lengths = example.numbers(f"{lengths_of}/ragged_row_lengths_{level}")
        if lengths.sum() != len(values) or lengths.min(initial=0) < 0:
            raise ValueError(f"its rows' lengths do not add up to its {len(values):,} values")
        values = [values[start:stop] for start, stop in itertools.pairwise(bounds_of(lengths).tolist())]
    return values


def _elements(example: ExampleView, name: str, suffix: str, field: Field, outer: tuple[int, ...]) -> Any:
    """`outer` is the length of the sequence, or nothing for a lone element."""
    shape = outer + field.shape
    if field.kind != "number":
        strings: list[Any] = example.strings(name + suffix)
        if field.kind == "text":
            return _nested([decode(bytes(it)) for it in strings], shape)
        return _nested(list(map(bytes, strings)) if shape else strings, shape)
    if field.encoding == "none":
        return example.numbers(name + suffix).astype(field.dtype).reshape(shape)[()]
    if _stores_shapes(field):
        stored = example.strings(f"{name}/value{suffix}")
        shapes = example.numbers(f"{name}/shape{suffix}").reshape(-1, len(field.shape)).tolist()
    else:
        shapes = [field.shape] * len(stored := example.strings(name + suffix))
    tensors = _nested([_tensor(data, field, own) for data, own in zip(stored, shapes, strict=True)], outer)
    if not outer:
        return tensors[()]
    if not tensors:
        return np.empty((0, *(max(side, 0) for side in field.shape)), field.dtype)
    return np.stack(tensors) if len({tensor.shape for tensor in tensors}) == 1 else tensors


def _stores_shapes(field: Field) -> bool:
    return field.encoding in ("bytes", "zlib") and field.shape.count(-1) > 1


def _tensor(data: Data, field: Field, shape: Sequence[int]) -> np.ndarray:
    if field.encoding == "png":  # Each float32 of a depth image is stored as one RGBA pixel.
        with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
            if (pixels := image.width * image.height) > limits.image_pixels:
                raise ValueError(beyond_limit("image_pixels", "its number of pixels", pixels))
            return np.array(image).view(field.dtype)
    if field.encoding == "zlib":
        data = (stream := zlib.decompressobj()).decompress(data, limits.record_bytes)
        if not stream.eof:
            raise ValueError("its zlib data is truncated, or unpacks to more than jl.limits.record_bytes")
    return np.frombuffer(data, field.dtype).reshape(shape).copy()


def _nested(values: list[Any], shape: tuple[int, ...]) -> Any:
    """`reshape` for lists."""
    if shape != (-1,) and len(values) != math.prod(shape):
        shape = np.empty(len(values), bool).reshape(shape).shape
    for size in reversed(shape[1:]):
        values = [values[at : at + size] for at in range(0, len(values), size or 1)]
    return values if shape else values[0]
