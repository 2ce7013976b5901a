"""Imports of optional dependencies."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Imports `module`, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module}, which comes with the '{extra}' extra. "
            f'In the jax_loader folder, run: pip install ".[{extra}]"'
        ) from error
