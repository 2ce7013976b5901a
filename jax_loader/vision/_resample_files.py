"""Where the resampler's source and library are. The build runs this file too, so it imports nothing of the package."""

import hashlib
from pathlib import Path

SOURCE = Path(__file__).resolve().with_name("_resample.c")


def library_path() -> Path:
    """Named after the source's digest, so that an editable install never loads a stale build."""
    return SOURCE.with_name(f"{SOURCE.stem}-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]}.so")
