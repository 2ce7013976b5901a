"""The user's cache folder, and safe writes into it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock
import platformdirs


def cache_folder(part: str) -> Path:
    return Path(os.environ.get("JAX_LOADER_CACHE") or platformdirs.user_cache_dir("jax_loader")).expanduser() / part


@contextlib.contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Waits for any other thread or process that is making `path`, so that the work is done once."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # With no lock the work is repeated, and still safe.
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock")))
            for left_by_a_kill in path.parent.glob(f"{path.stem}.*.partial"):
                left_by_a_kill.unlink()
        yield


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that appears at `path` whole or not at all."""
    partial = path.with_suffix(f".{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
