"""Imports DALI when a transform first needs it."""

import importlib.util
from typing import Any

from jax_loader._base.checks import LazyModule


def _import(name: str) -> Any:
    try:
        importlib.import_module("nvidia.dali.fn")  # An uninstall can leave an empty `nvidia.dali` behind.
    except ImportError as error:
        raise ImportError(
            "A transform runs on NVIDIA DALI, which is not installed. On Linux, run: "
            f"{install_command()}. Elsewhere DALI has no wheel: use .map and jax_transform"
        ) from error
    return importlib.import_module(name)


dali, fn = LazyModule("nvidia.dali", _import), LazyModule("nvidia.dali.fn", _import)
ndd = LazyModule("nvidia.dali.experimental.dynamic", _import)


def cuda_of_jax() -> int | None:
    """The major version of CUDA that JAX's GPU plugin is built for, if one is installed."""
    return next((major for major in (13, 12) if importlib.util.find_spec(f"jax_cuda{major}_plugin")), None)


def install_command() -> str:
    """Installs the build of DALI that matches JAX."""
    return f'pip install "nvidia-dali-cuda{cuda_of_jax() or 12}0>=2.4,<2.5"'


def dali_reason(error: BaseException) -> str:
    """DALI's message on one line, without its C++ stack and the news that the pipeline is now invalid."""
    text = str(error).partition("C++ context")[0].partition("Stacktrace (")[0].partition("Current pipeline object")[0]
    before, traced, rest = text.partition("which was used in the pipeline definition with the following traceback:")
    text = before.rstrip(", \n") + ": " + rest.rpartition("encountered:")[2] if traced else text
    return " ".join(text.replace("Critical error in pipeline:", "").split())
