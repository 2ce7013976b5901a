"""The hash behind the names and stamps of stored things. They keep its results, so it never changes."""

import hashlib
from typing import Any

import numpy as np


def fingerprint(*parts: Any) -> str:
    """128 bits over the bytes of contiguous arrays, and the text of anything else."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part.data if isinstance(part, np.ndarray) else str(part).encode("utf-8", "surrogateescape")
        hasher.update(hashlib.sha256(data).digest())
    return hasher.hexdigest()[:32]
