"""DALI's outputs as arrays, without a copy."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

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
    # A GPU pipeline's CPU outputs are pinned memory, which JAX would take for device 0's. NumPy takes it as it is.
    return np.from_dlpack(tensor)


def _from_gpu(name: str, tensor: Any) -> Any:
    if str(tensor.dtype).upper().endswith(("INT64", "FLOAT64")) and not jax.enable_x64.value:
        return to_array(name, np.array(tensor.as_cpu()))  # JAX would wrap these without a word.
    return jax.dlpack.from_dlpack(tensor)  # JAX hands DALI its stream, and DALI orders the buffer on it.
