"""Columns as DALI's inputs, and its outputs as arrays.

No output goes by DLPack: once a capsule of device or pinned memory is dropped, DALI synchronises the whole device.
"""

import types
from typing import Any

import jax
import numpy as np

from jax_loader._base.byte_ranges import ByteRanges
from jax_loader._base.columns import Column, Indices
from jax_loader._base.conversion import check_present, narrowed_floats, numbers, ragged, to_array
from jax_loader._base.errors import FieldError
from jax_loader._images.arrays import as_ppm, is_pixels
from jax_loader._native.library import spans_of
from jax_loader._plan.user_code import common_dtype
from jax_loader._transform.dali import dali

BUFFERS = {bytes, memoryview, bytearray}  # The types of an encoded file.


class Files(list[Any]):
    """Encoded files. The list must not change once it has been asked where they lie."""

    # `cached_property` would make all lanes share one lock, before Python 3.12.
    _spans: Indices | None = None

    def spans(self) -> Indices:
        if self._spans is None:
            self._spans = spans_of(self)
        return self._spans


def for_dali(name: str, column: Column) -> Any:
    """One dense array, or a list of buffers with one dtype and rank. Nothing is fed until every input has passed."""
    if isinstance(column, Files | ByteRanges):
        return column
    if not isinstance(column, list):
        array = np.asarray(column)
        return _cast(name, numbers(name, array), _fed_as(array.dtype))
    if set(map(type, column)) <= BUFFERS:
        return Files(column)
    check_present(name, column)
    arrays = [numbers(name, value) for value in column]
    dtype, widest = _fed_as(common_dtype(arrays)), max(arrays, key=np.ndim)
    # An empty list stands for no boxes as well as for no labels.
    arrays = [array.reshape(0, *widest.shape[1:]) if array.shape == (0,) else array for array in arrays]
    if odd := [array.shape for array in arrays if array.ndim != widest.ndim]:
        raise FieldError(
            f"The field {name!r} has the shapes {widest.shape} and {odd[0]}. DALI needs one rank, which is the same "
            "number of axes in every row. Reshape them with .map"
        )
    if not widest.ndim:
        return _cast(name, np.array(arrays), dtype)
    return [_cast(name, array, dtype) for array in arrays]


def _cast(name: str, array: Any, dtype: np.dtype[Any]) -> Any:
    narrows = dtype.kind == "f" and dtype.itemsize < array.itemsize
    return narrowed_floats(name, array, dtype) if narrows else np.ascontiguousarray(array, dtype)


def _fed_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    unknown_to_dali = dtype.kind == "V" or (dtype.kind == "f" and dtype.itemsize > 4)
    return np.dtype(np.float32) if unknown_to_dali else dtype.newbyteorder("=")


def as_files(column: Any) -> Files | None:
    """A new list. Files may also come as arrays, as they do from DALI's own readers."""
    if set(map(type, files := Files(column))) <= BUFFERS:
        return files
    files = Files(np.ascontiguousarray(file).data if _is_flat_bytes(file) else file for file in files)
    return files if set(map(type, files)) <= BUFFERS else None


def with_arrays_encoded(name: str, column: Column) -> Column:
    """A column for an image decoder, in which rows that are already pixels have become files."""
    if not isinstance(column, list | np.ndarray) or set(map(type, column)) <= BUFFERS:
        return column
    return [as_ppm(name, value) if is_pixels(value) else value for value in column]


def _is_flat_bytes(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1


def cut(data: Any, rows: slice) -> Any:
    """Some rows of what `for_dali` gave."""
    if rows == slice(0, len(data)):
        return data
    return Files(data[rows]) if isinstance(data, Files) else data[rows]


def form_of(data: Any) -> tuple[Any, int]:
    """The dtype and rank. A pipeline that sees either change is unusable."""
    if isinstance(data, Files | ByteRanges):
        return np.dtype(np.uint8), 1
    return (data[0].dtype, data[0].ndim) if isinstance(data, list) else (data.dtype, data.ndim - 1)


def as_tensors(data: Any) -> Any:
    """Spares DALI's Python from inspecting every sample."""
    tensors = dali.tensors
    return list(map(tensors.TensorCPU, data)) if isinstance(data, list | ByteRanges) else tensors.TensorListCPU(data)


def dense_output(name: str, output: Any) -> Any:
    """A NumPy array for a CPU output, and a JAX array on the same GPU for a GPU one."""
    if not output.is_dense_tensor():
        shapes = [tuple(shape) for shape in output.shape()]
        if (other := next((shape for shape in shapes if shape != shapes[0]), None)) is not None:
            raise ragged(name, shapes[0], other)
        # Branches of an `if` leave their samples in separate buffers.
        if not _on_gpu(output):
            return to_array(name, [_from_host(output[row]) for row in range(len(output))])
        return jax.numpy.stack([_from_gpu(name, output[row]) for row in range(len(output))])
    tensor = output.as_tensor()
    return _from_gpu(name, tensor) if _on_gpu(output) else to_array(name, _from_host(tensor))


def _on_gpu(output: Any) -> bool:
    return type(output).__name__ == "TensorListGPU"


def _from_host(tensor: Any) -> Any:
    return np.asarray(tensor)  # By the buffer protocol, with no copy.


def _from_gpu(name: str, tensor: Any) -> Any:
    if str(tensor.dtype).upper().endswith(("INT64", "FLOAT64")) and not jax.enable_x64.value:
        return to_array(name, np.array(tensor.as_cpu()))  # JAX would silently wrap these.
    # The run has finished, so the buffer is ready. DALI may reuse it once the copy is.
    view = types.SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__)
    return jax.numpy.array(view, copy=True).block_until_ready()
