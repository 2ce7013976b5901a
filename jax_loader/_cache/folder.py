"""Taking a folder for a cache: never someone else's, and never one that holds other records."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

import filelock

from jax_loader._base.errors import LoaderError
from jax_loader._cache.freshness import difference, touched, warn_of_touch
from jax_loader._cache.manifest import MANIFEST, Manifest, parse_manifest
from jax_loader._cache.reader import SHARD
from jax_loader._storage.cache_folder import atomic_write, sole_writer
from jax_loader._storage.patterns import is_clutter

_OURS = re.compile(rf"{Path(MANIFEST).stem}\.(lock|\w+\.partial)|lost\+found")


def claim(folder: Path, wanted: Manifest, rebuild: bool) -> Manifest:
    """The folder's manifest, which is `wanted` unless an earlier call has written one for the same records."""
    if found := _usable(folder, wanted, rebuild):
        return found
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with sole_writer(folder / MANIFEST):
            if found := _usable(folder, wanted, rebuild):
                return found
            for name in filter(SHARD.fullmatch, os.listdir(folder)):
                (folder / name).unlink()
            with atomic_write(folder / MANIFEST) as file:
                file.write(wanted.encode())
                file.flush()
                os.fsync(file.fileno())
    return wanted


def _usable(folder: Path, wanted: Manifest, rebuild: bool) -> Manifest | None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. Give the cache a new or empty folder")
    names = sorted(os.listdir(folder)) if folder.exists() else []  # First, since shards follow their manifest.
    if not (folder / MANIFEST).exists():
        if foreign := [name for name in names if not (_OURS.fullmatch(name) or is_clutter(os.fsencode(name)))]:
            raise FileExistsError(
                f"{folder} is not a cache, and holds other files, such as {foreign[0]!r}. "
                "Give the cache a new or empty folder"
            )
        return None
    found = parse_manifest((folder / MANIFEST).read_bytes(), str(folder / MANIFEST))
    reason = difference(found, wanted)
    if (reason or touched(found, wanted)) and (rebuild or _is_abandoned(folder)):
        return None
    if reason:
        raise LoaderError(
            f"The cache in {folder} is stale: {reason}. Use another folder, or pass rebuild=True to replace it"
        )
    if touched(found, wanted):
        warn_of_touch(str(folder))
    return found


def _is_abandoned(folder: Path) -> bool:
    """A run failed before it finished a shard, so there is nothing to lose."""
    return not any(map(is_busy, folder.glob("shard-*.lock"))) and not any(folder.glob("shard-*.npz"))


def is_busy(path: Path) -> bool:
    """Whether another thread or process is writing this file."""
    try:
        with filelock.FileLock(path.with_suffix(".lock"), timeout=0):
            return False
    except filelock.Timeout:
        return True
    except (OSError, NotImplementedError):  # No locks here, so the work may be done twice.
        return False


def tidy(folder: Path) -> None:
    """Removes the locks of files that are finished. Whoever waits on one finds its file there."""
    for lock in [*folder.glob("shard-*.lock"), (folder / MANIFEST).with_suffix(".lock")]:
        if lock.with_suffix(".npz" if SHARD.fullmatch(f"{lock.stem}.npz") else ".json").exists():
            with contextlib.suppress(OSError):
                lock.unlink()


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except FileExistsError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space and run it again; finished shards are kept" if full else "Choose another folder"
        raise LoaderError(f"Cannot write the cache in {folder}: {error.strerror or error}. {fix}") from error
