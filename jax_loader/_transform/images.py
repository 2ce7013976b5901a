"""What happens to encoded images on their way to DALI's decoder."""

from __future__ import annotations

from typing import Any


def screened(encoded: list[Any]) -> list[Any]:
    """The column to decode. Raises `BadRecord` if an image must not reach the decoder."""
    return encoded


def repaired(encoded: Any) -> bytes | None:
    """Another encoding of an image that DALI failed on, or `None` if there is nothing to try."""
    return None
