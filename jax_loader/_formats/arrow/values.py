"""One flat field of an Arrow array, seen through NumPy, so that picking a few rows costs no call into Arrow.

What is picked is always a copy: a view would keep a whole row group alive after the cache has let it go.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Column, Indices, interleave
from jax_loader._base.errors import BadRecord
from jax_loader._formats.arrow.schema import NANOSECONDS, Path, compute, is_list, is_media, numpy_dtype, pa
from jax_loader._storage.arrays import bounds_of, groups, locate
from jax_loader._storage.json_values import parse_json


class Values(NamedTuple):
    take: Callable[[Indices], Column]
    dense: Any = None  # The array that `take` picks from, if the field is plain numbers.
    lengths: Indices | None = None  # Of each value, if all are lists.
    empty: Any = None  # What a list of none of these values is, if it is an array.


def values_of(array: Any, path: Path, dtype: str | None, fetch: Callable[[str], bytes]) -> Values:
    """The field at `path`. Numbers arrive as `dtype`, and `fetch` reads a media file that the table only names.

    Raises `ValueError` for damaged buffers. Arrow's own full check would read every byte of a mapped batch.
    """
    type_ = array.type
    inner = functools.partial(values_of, path=path, dtype=dtype, fetch=fetch)
    if isinstance(type_, pa.FixedShapeTensorType):
        return _tensors(inner(array.storage), type_)
    if isinstance(type_, pa.BaseExtensionType):
        return inner(array.storage)
    if pa.types.is_run_end_encoded(type_):
        array.validate(full=True)
        return inner(compute.run_end_decode(array))
    if pa.types.is_dictionary(type_):
        array.validate(full=True)
        codes, entries = array.indices.fill_null(0).to_numpy().astype(np.int64), inner(array.dictionary)
        values = Values(lambda rows: entries.take(codes[rows]), empty=entries.empty)
    elif is_list(type_):
        values = _lists(array, inner)
    elif is_media(type_):
        values = Values(functools.partial(_media, inner(array.field("bytes")), inner(array.field("path")), fetch))
    elif pa.types.is_struct(type_) and path:
        values = inner(array.field(path[0]), path=path[1:])
    elif pa.types.is_struct(type_):
        array.validate(full=True)
        return Values(lambda rows: _without_nulls(_objects(array, rows)))
    elif dtype == NANOSECONDS and type_ == pa.time64("ns"):
        values = _dense(_numbers(array.view(pa.int64())).view(dtype), dtype)
    elif dtype == "object":  # Some file has decimals that float64 would round.
        array.validate(full=True)
        values = Values(functools.partial(_exact_numbers, array))
    elif numpy_dtype(type_) or pa.types.is_timestamp(type_) or pa.types.is_duration(type_):
        values = _dense(_numbers(array), dtype if numpy_dtype(type_) else None)
    else:
        # As bytes, text is checked without being read, and bad UTF-8 spoils only its own row.
        binary = {"string": pa.binary(), "large_string": pa.large_binary()}.get(str(type_))
        (array.view(binary) if binary else array).validate(full=True)
        if type_ not in (pa.binary(), pa.large_binary()) or not len(array):
            return Values(functools.partial(_objects, array))
        values = _byte_strings(array)
    return _nullable(values, array.is_valid().to_numpy(zero_copy_only=False)) if array.null_count else values


def chunked(chunks: list[Values], bounds: Indices) -> Values:
    def take(rows: Indices) -> Column:
        parts = [(at, {"": chunks[chunk].take(rows[at] - bounds[chunk])}) for chunk, at in groups(locate(bounds, rows))]
        return interleave(parts, len(rows))[""]

    lengths = [chunk.lengths for chunk in chunks if chunk.lengths is not None]
    return Values(take, lengths=np.concatenate(lengths) if len(lengths) == len(chunks) else None)


def with_json(values: Values, paths: tuple[Path, ...]) -> Values:
    """Decodes the JSON text at these paths within each value."""

    def take(rows: Indices) -> Column:
        try:
            return functools.reduce(_decoded, paths, values.take(rows))
        except ValueError as error:
            raise BadRecord(f"its Json feature is not valid JSON: {error}") from None

    return Values(take, lengths=values.lengths) if paths else values


def _decoded(value: Any, path: Path) -> Any:
    if isinstance(value, list):
        return [_decoded(item, path) for item in value]
    if path and isinstance(value, dict) and path[0] in value:
        return value | {path[0]: _decoded(value[path[0]], path[1:])}
    return parse_json(value) if isinstance(value, str) and not path else value


def _without_nulls(value: Any) -> Any:
    """A struct has every key that any row has, so a null member stands for a key that this row lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(member) for key, member in value.items() if member is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _exact_numbers(array: Any, rows: Indices) -> Column:
    numbers = _objects(array, rows)
    return list(map(int, numbers)) if getattr(array.type, "scale", 1) <= 0 else numbers


def _numbers(array: Any) -> np.ndarray:
    """Any value may stand for a null."""
    type_ = array.type
    if pa.types.is_decimal(type_):
        return _numbers(array.cast("float64"))
    if array.null_count and numpy_dtype(type_) and not pa.types.is_floating(type_):
        array = array.fill_null(pa.scalar(0).cast(type_))  # Or Arrow would turn them all into floats.
    return array.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]


def _dense(array: np.ndarray, dtype: Any) -> Values:
    dtype = dtype or array.dtype
    lengths = np.broadcast_to(np.int64(array.shape[1]), len(array)) if array.ndim > 1 else None
    empty = array[:0].astype(dtype)
    return Values(lambda rows: array.take(rows, axis=0).astype(dtype, copy=False), array, lengths, empty)


def _objects(array: Any, rows: Indices) -> Column:
    try:
        return [array[row].as_py() for row in rows.tolist()]
    except UnicodeDecodeError as error:
        raise BadRecord(f"its text is not UTF-8: {error}") from None
    except (ValueError, OverflowError, KeyError) as error:
        raise BadRecord(f"its {array.type} has no Python value: {error}") from None


def _byte_strings(array: Any) -> Values:
    """Arrow's own scalars would copy each value twice."""
    _, ends, data = array.buffers()
    width = 4 if array.type == pa.binary() else 8
    offsets = np.frombuffer(ends, f"i{width}", len(array) + 1, width * array.offset)
    whole = memoryview(data or b"")

    def take(rows: Indices) -> Column:
        spans = zip(offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True)
        return [bytes(whole[start:stop]) for start, stop in spans]

    return Values(take)


def _nullable(values: Values, present: NDArray[np.bool_]) -> Values:
    def take(rows: Indices) -> Column:
        if (own := present[rows]).all():
            return values.take(rows)
        found = iter(values.take(rows[own]))
        return [next(found) if here else None for here in own.tolist()]

    return Values(take, empty=values.empty)


def _media(stored: Values, paths: Values, fetch: Callable[[str], bytes], rows: Indices) -> Column:
    if None not in (files := stored.take(rows)):
        return files
    pairs = zip(files, rows[:, None], strict=True)
    return [fetch(path) if data is None and (path := paths.take(row)[0]) else data for data, row in pairs]


def _lists(array: Any, inner: Callable[[Any], Values]) -> Values:
    types, count = pa.types, len(array)
    if types.is_fixed_size_list(array.type):
        size = array.type.list_size
        offsets, items = np.arange(count + 1) * size, inner(array.values.slice(array.offset * size, count * size))
        if items.dense is not None:
            return _dense(items.dense.reshape(count, size, *items.dense.shape[1:]), items.empty.dtype)
    elif types.is_list_view(array.type) or types.is_large_list_view(array.type):
        array.validate(full=True)
        offsets, items = bounds_of(array.value_lengths().fill_null(0).to_numpy()), inner(array.flatten())
    else:
        offsets, items = array.offsets.to_numpy() if count else np.zeros(1, np.int64), inner(array.values)
    lengths = np.diff(offsets).astype(np.int64)
    if offsets[0] < 0 or (lengths < 0).any():
        raise ValueError("the offsets of its values are out of order")

    def one_list(start: int, stop: int) -> Any:
        if items.dense is not None:
            return items.dense[start:stop].astype(items.empty.dtype)
        found = items.empty if start == stop and items.empty is not None else items.take(np.arange(start, stop))
        regular = len(found) and all(type(it) is np.ndarray and it.shape == found[0].shape for it in found)
        return np.stack(found) if regular else found

    # An image with no boxes gets the shape (0, 4), like its neighbours.
    common = int(lengths[0]) if count and (lengths == lengths[0]).all() else 0
    empty = None if items.empty is None else np.empty((0, common, *items.empty.shape[1:]), items.empty.dtype)
    starts, stops = offsets[:-1], offsets[1:]
    return Values(lambda rows: list(map(one_list, starts[rows].tolist(), stops[rows].tolist())), None, lengths, empty)


def _tensors(flat: Values, tensor: Any) -> Values:
    """Gives flat lists the shape that their tensor type declares."""
    order = list(tensor.permutation or range(len(tensor.shape)))
    if flat.dense is not None:
        stored = flat.dense.reshape(len(flat.dense), *tensor.shape)
        return _dense(stored.transpose(0, *(axis + 1 for axis in order)), flat.empty.dtype)
    return Values(
        lambda rows: [it if it is None else it.reshape(tensor.shape).transpose(order) for it in flat.take(rows)]
    )
