"""Requests to any fsspec file system, whether or not it is asynchronous."""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from jax_loader._state.identity import digest
from jax_loader._storage.store import FOLDER, File

Entry: TypeAlias = tuple[str, int | None, int]  # A path, its size if the listing tells it, and its stamp.

IN_FLIGHT = 128  # Requests at once.
_VERSION_KEYS = "generation ETag etag blob_id LastModified Last-Modified last_modified mtime updated created".split()  # noqa: SIM905
_PERMANENT = (PermissionError, NotImplementedError, TypeError, IsADirectoryError)


class ShortRead(ConnectionError):
    """Fewer bytes came back than were asked for."""


class Service:
    """One kind of storage. It holds no connection, so it pickles."""

    retries_itself = False  # Its library repeats a failed request, so repeating that call would multiply the wait.

    def connect(self, url: str, options: dict[str, Any]) -> Any:
        import fsspec

        return fsspec.core.url_to_fs(url, **options)[0]

    async def look(self, fs: Any, path: str) -> tuple[int, int]:
        """Size and stamp."""
        self.forget(fs, path)
        info = await self.call(fs, "info", path)
        if info["type"] == "directory":
            return FOLDER, 0
        if info.get("size") is None:
            raise NotImplementedError("the server does not tell the file's size, which random access needs")
        return int(info["size"]), stamp_of(info)

    async def ls(self, fs: Any, folder: str) -> list[Entry]:
        """What lies directly in a folder."""
        self.forget(fs)
        return self.entries(fs, await self.call(fs, "ls", folder, detail=True))

    async def find(self, fs: Any, folder: str) -> list[Entry]:
        """The files at any depth."""
        return self.entries(fs, (await self.call(fs, "find", folder, detail=True)).values())

    async def read(self, fs: Any, path: str, start: int, stop: int, file: File) -> tuple[bytes, bool]:
        """The bytes, and whether they are known to come from the listed version of the file."""
        try:
            data, current = await self.get_range(fs, path, start, stop, file)
            if len(data) == file.size > stop - start:  # A server that ignores ranges.
                data = data[start:stop]
            if len(data) != stop - start:
                raise ShortRead(f"{len(data):,} bytes came back of the {stop - start:,} at offset {start:,}")
        except Exception as error:
            final = isinstance(error, FileNotFoundError) or self.is_permanent(error)
            final |= self.retries_itself and not isinstance(error, ShortRead) and getattr(error, "code", 0) != 416
            if final or await self.look(fs, path) == (file.size, file.stamp):
                raise
            return b"", False  # The file has changed, which the caller will see and report.
        return data, current

    async def get_range(self, fs: Any, path: str, start: int, stop: int, file: File) -> tuple[bytes, bool]:
        return await self.call(fs, "cat_file", path, start=start, end=stop), False

    async def call(self, fs: Any, method: str, path: str, **keywords: Any) -> Any:
        if fs.async_impl:
            return await getattr(fs, f"_{method}")(path, **keywords)
        return getattr(fs, method)(path, **keywords)

    def forget(self, fs: Any, path: str | None = None) -> None:
        """Drops what the file system remembers of listings, which may be out of date."""
        fs.invalidate_cache(path)

    def entries(self, fs: Any, infos: Iterable[Mapping[str, Any]]) -> list[Entry]:
        self.forget(fs)  # It would keep a dict for every file.
        return [(it["name"], FOLDER if it["type"] == "directory" else it.get("size"), stamp_of(it)) for it in infos]

    def is_permanent(self, error: Exception) -> bool:
        """Whether asking again is of no use, as when the credentials are turned down."""
        status = getattr(error.__cause__ or error, "status", None) or getattr(error, "code", None)
        status = status or getattr(getattr(error, "response", None), "status_code", None)
        return isinstance(error, _PERMANENT) or status in (401, 403) or "Credentials" in type(error).__name__

    def is_missing(self, error: Exception) -> bool:
        """fsspec's HTTP client reports any failure as a missing file."""
        cause = error.__cause__
        failed = type(cause).__module__.startswith("aiohttp") and getattr(cause, "status", None) not in (404, 410)
        return isinstance(error, FileNotFoundError) and not failed


def stamp_of(info: Mapping[str, Any]) -> int:
    """A digest of the first thing in a listing or a reply that tells the file's version."""
    for key in _VERSION_KEYS:
        value = info.get(key)
        if isinstance(value, datetime.datetime):
            # S3 lists milliseconds, and its headers hold seconds.
            value = int(value.timestamp()) if key == "LastModified" else value.timestamp()
        if value and (text := str(value).strip('"')):
            return digest(text)
    return 0
