"""Imports DALI when a transform first needs it."""

from __future__ import annotations

import functools
from typing import Any


@functools.cache
def import_dali() -> Any:
    try:
        import nvidia.dali.fn  # A submodule, since an uninstall can leave an empty `nvidia.dali` behind.
    except ImportError as error:
        raise ImportError(
            "A transform runs on NVIDIA DALI, which is not installed. On Linux, run: "
            'pip install "nvidia-dali-cuda120>=2.4,<2.5". Elsewhere DALI has no wheel: use .map and jax_transform'
        ) from error
    return nvidia.dali


def dali_reason(error: BaseException) -> str:
    """DALI's message on one line, without its C++ stack and the news that the pipeline is now invalid."""
    text = str(error).partition("C++ context")[0].partition("Stacktrace (")[0].partition("Current pipeline object")[0]
    before, traced, rest = text.partition("which was used in the pipeline definition with the following traceback:")
    text = before.rstrip(", \n") + ": " + rest.rpartition("encountered:")[2] if traced else text
    return " ".join(text.replace("Critical error in pipeline:", "").split())
