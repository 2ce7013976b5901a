"""Where the C sources and their library are. The build runs this file too, so it imports nothing of the package."""

import hashlib
from pathlib import Path

_FOLDER = Path(__file__).resolve().parent
SOURCES = sorted(_FOLDER.glob("*.c"))


def library_path() -> Path:
    """Named after the sources' digest, so that an editable install never loads a stale build."""
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(_FOLDER.glob("*.[ch]"))))
    return _FOLDER / f"library-{digest.hexdigest()[:12]}.so"
