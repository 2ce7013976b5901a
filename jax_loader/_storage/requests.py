"""What we ask of an fsspec file system, whether or not it is asynchronous."""

from __future__ import annotations

import datetime
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any, TypeAlias

from jax_loader._state.identity import digest
from jax_loader._storage.s3 import get_range
from jax_loader._storage.store import FOLDER, File

Entry: TypeAlias = tuple[str, int | None, int]  # A path, its size if the listing tells it, and its stamp.
_VERSION_KEYS = (
    "generation",
    "ETag",
    "etag",
    "blob_id",
    "LastModified",
    "last_modified",
    "mtime",
    "updated",
    "created",
)


async def look(fs: Any, path: str) -> tuple[int, int]:
    """Size and stamp."""
    fs.invalidate_cache(path)
    info = await _call(fs, "info", path)
    if info["type"] == "directory":
        return FOLDER, 0
    if info.get("size") is None:
        raise NotImplementedError("the server does not tell the file's size, which random access needs")
    return int(info["size"]), _stamp(info)


async def ls(fs: Any, folder: str) -> list[Entry]:
    """What lies directly in a folder."""
    fs.invalidate_cache()
    return _entries(fs, await _call(fs, "ls", folder, detail=True))


async def find(fs: Any, folder: str) -> list[Entry]:
    """The files at any depth."""
    return _entries(fs, (await _call(fs, "find", folder, detail=True)).values())


def _entries(fs: Any, infos: Iterable[Mapping[str, Any]]) -> list[Entry]:
    fs.invalidate_cache()  # It would keep a dict for every file.
    return [(info["name"], FOLDER if info["type"] == "directory" else info.get("size"), _stamp(info)) for info in infos]


async def read(fs: Any, path: str, start: int, stop: int, file: File) -> tuple[bytes, bool]:
    """The bytes, and whether they are known to come from the listed version of the file."""
    try:
        if "s3" in fs.protocol and hasattr(fs, "_call_s3"):
            data, reply = await get_range(fs, path, start, stop)
            current = _stamp(reply) == file.stamp and reply.get("ContentRange", "").endswith(f"/{file.size}")
        else:
            data, current = await _call(fs, "cat_file", path, start=start, end=stop), False
            if len(data) == file.size > stop - start:  # A server that ignores ranges.
                data = data[start:stop]
        if len(data) != stop - start:
            raise ConnectionError(f"{len(data):,} bytes came back of the {stop - start:,} at offset {start:,}")
    except (FileNotFoundError, PermissionError):
        raise
    except Exception:
        if await look(fs, path) == (file.size, file.stamp):
            raise
        return b"", False  # The file has changed, which the caller will see and report.
    return data, current


def is_refusal(error: Exception) -> bool:
    """Whether the server or the client has turned down the credentials."""
    status = getattr(error.__cause__ or error, "status", None) or getattr(error, "code", None)
    return status in (401, 403) or "Credentials" in type(error).__name__


def hides_failure(error: FileNotFoundError) -> bool:
    """fsspec's HTTP client reports any failure as a missing file."""
    cause = error.__cause__
    return type(cause).__module__.startswith("aiohttp") and getattr(cause, "status", None) not in (404, 410)


def finish(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Runs a request on a blocking file system, where it never has to wait for a loop."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("A blocking file system awaited")


async def _call(fs: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
    if fs.async_impl:
        return await getattr(fs, f"_{method}")(*arguments, **keywords)
    return getattr(fs, method)(*arguments, **keywords)


def _stamp(info: Mapping[str, Any]) -> int:
    for key in _VERSION_KEYS:
        value = info.get(key)
        if isinstance(value, datetime.datetime):
            # S3 lists milliseconds, and its headers hold seconds.
            value = int(value.timestamp()) if key == "LastModified" else value.timestamp()
        if value and (text := str(value).strip('"')):
            return digest(text)
    return 0
