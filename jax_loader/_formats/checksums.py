"""CRC-32C, which processors compute several times as fast as zlib's CRC-32."""

from __future__ import annotations

import functools
from collections.abc import Callable

from jax_loader._base.extras import require
from jax_loader._storage.store import Data


@functools.cache
def crc32c() -> Callable[[Data], int]:
    return require("google_crc32c", extra="tfrecord", purpose="Verifying records").value
