"""How far a model's results may move without anything having changed but the machine."""

import jax
import numpy as np

from jax_loader._base.columns import is_numeric

# Shares of a row's norm. A TPU multiplies float32 matrices in bfloat16, and a deep model adds up those errors.
BETWEEN_ACCELERATORS, ON_ONE_ACCELERATOR = 0.05, 1e-4


def accelerator() -> str:
    """What decides the rounding here."""
    return f"{jax.local_devices()[0].device_kind}, JAX {jax.__version__}"


def agree(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    """Whether each row is nearly the same in both. Of integers, such as codes, that share of a row may differ."""
    if (first.dtype, first.shape) != (second.dtype, second.shape) or not is_numeric(first.dtype):
        return False
    first, second = (it.reshape(len(it), it.size // len(it)) for it in (first, second))
    if not jax.numpy.issubdtype(first.dtype, jax.numpy.inexact):
        return bool(((first != second).sum(1) <= tolerance * first.shape[1]).all())
    tolerance = max(tolerance, float(jax.numpy.finfo(first.dtype).eps))
    first, second = (it.astype(np.complex128 if it.dtype.kind == "c" else np.float64) for it in (first, second))
    finite = np.isfinite(first) & np.isfinite(second)
    if not np.array_equal(first[~finite], second[~finite], equal_nan=True):
        return False
    first, second = np.where(finite, first, 0), np.where(finite, second, 0)
    norms = np.linalg.norm(first, axis=1)
    # A single score may lie near zero, where rounding is as large as it is for the others.
    return bool((np.linalg.norm(first - second, axis=1) <= tolerance * np.maximum(norms, np.median(norms))).all())
