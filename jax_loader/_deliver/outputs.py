"""DALI's outputs as arrays.

None goes by DLPack: once a capsule of device or pinned memory is dropped, DALI synchronises the whole device.
"""

from __future__ import annotations

import types
from typing import Any

import jax
import numpy as np

from jax_loader._layout import off_mesh
from jax_loader._read.conversion import ragged, to_array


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


def cast(array: Any, dtype: Any) -> Any:
    """Stays on the array's own device, whatever mesh the caller has set."""
    with jax.set_mesh(None):
        return array.astype(dtype)


def _on_gpu(output: Any) -> bool:
    return type(output).__name__ == "TensorListGPU"


def _from_host(tensor: Any) -> Any:
    return np.asarray(tensor)  # By the buffer protocol, with no copy.


def _from_gpu(name: str, tensor: Any) -> Any:
    if str(tensor.dtype).upper().endswith(("INT64", "FLOAT64")) and not jax.enable_x64.value:
        return to_array(name, np.array(tensor.as_cpu()))  # JAX would wrap these without a word.
    # The run has finished, so the buffer is ready. DALI may reuse it once the copy is.
    view = types.SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__)
    with off_mesh():
        return jax.numpy.array(view, copy=True).block_until_ready()
