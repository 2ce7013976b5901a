"""Google Cloud Storage, through gcsfs."""

from __future__ import annotations

from typing import Any

from jax_loader._base.extras import require
from jax_loader._storage.services.generic import Service, stamp_of
from jax_loader._storage.store import File


class Gcs(Service):
    retries_itself = True

    def connect(self, url: str, options: dict[str, Any]) -> Any:
        require("gcsfs", extra="gcs", purpose="Reading from Google Cloud Storage")
        return super().connect(url, options)

    async def get_range(self, fs: Any, path: str, start: int, stop: int, file: File) -> tuple[bytes, bool]:
        """`cat_file` drops the reply's headers. They name the object's generation, which spares a request for it."""
        headers, data = await fs._call("GET", fs.url(path), headers={"Range": f"bytes={start}-{stop - 1}"})
        return data, stamp_of({"generation": headers.get("x-goog-generation")}) == file.stamp

    def is_permanent(self, error: Exception) -> bool:
        """gcsfs reports 403 as a bare `OSError`, and 400 as a `ValueError`."""
        return str(error).startswith("Forbidden") or isinstance(error, ValueError) or super().is_permanent(error)
