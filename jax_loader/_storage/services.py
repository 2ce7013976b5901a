"""Requests to an fsspec file system, and how S3, Google Cloud Storage and the Hugging Face Hub differ."""

import abc
import contextlib
import datetime
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from jax_loader._base.checks import LazyModule, require
from jax_loader._state.cursor import digest
from jax_loader._storage.store import FOLDER, File

fsspec, huggingface_hub = LazyModule("fsspec"), LazyModule("huggingface_hub")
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


class VersionedReplies(Service, abc.ABC):
    """Its replies name the file's version, which spares a request for it, but `cat_file` drops their headers.

    So it reads by the library's private coroutine, and by `cat_file` once that is seen to be gone or changed.
    """

    _has_coroutine = True

    @abc.abstractmethod
    async def get_with_version(self, fs: Any, path: str, start: int, stop: int, file: File) -> tuple[bytes, bool]: ...

    async def get_range(self, fs: Any, path: str, start: int, stop: int, file: File) -> tuple[bytes, bool]:
        if self._has_coroutine:
            with contextlib.suppress(AttributeError, KeyError, TypeError):
                return await self.get_with_version(fs, path, start, stop, file)
        found = await super().get_range(fs, path, start, stop, file)
        self._has_coroutine = False
        return found


class S3(VersionedReplies):
    def connect(self, url: str, options: dict[str, Any]) -> Any:
        require("s3fs", extra="s3", purpose="Reading from S3")
        config = {
            "max_pool_connections": IN_FLIGHT,
            "retries": {"total_max_attempts": 1},  # Ours are enough; nested retries would multiply.
            "response_checksum_validation": "when_required",  # Some servers send a whole object's with a range.
            **fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
            **options.get("config_kwargs", {}),
        }
        fs = super().connect(url, options | {"config_kwargs": config})
        fs.retries = 1
        return fs

    async def get_with_version(self, fs: Any, path: str, start: int, stop: int, file: File) -> tuple[bytes, bool]:
        bucket, key, version = fs.split_path(path)
        extra = {**fs.req_kw, **({"VersionId": version} if version else {})}
        reply = await fs._call_s3("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **extra)
        with contextlib.closing(reply["Body"]) as body:
            data = await body.read()
        return data, stamp_of(reply) == file.stamp and reply.get("ContentRange", "").endswith(f"/{file.size}")


class Gcs(VersionedReplies):
    retries_itself = True

    def connect(self, url: str, options: dict[str, Any]) -> Any:
        require("gcsfs", extra="gcs", purpose="Reading from Google Cloud Storage")
        return super().connect(url, options)

    async def get_with_version(self, fs: Any, path: str, start: int, stop: int, file: File) -> tuple[bytes, bool]:
        match await fs._call("GET", fs.url(path), headers={"Range": f"bytes={start}-{stop - 1}"}):
            case headers, bytes(data):
                return data, stamp_of({"generation": headers.get("x-goog-generation")}) == file.stamp
        raise TypeError("gcsfs gives something other than headers and bytes")

    def is_permanent(self, error: Exception) -> bool:
        """gcsfs reports 403 as a bare `OSError`, and 400 as a `ValueError`."""
        return str(error).startswith("Forbidden") or isinstance(error, ValueError) or super().is_permanent(error)


class Hub(Service):
    """Reads each repository at the commit that it had when it was first asked for, where no file can change.

    Paths keep the revision that the user wrote, so that an index outlives commits which leave its files alone.
    """

    retries_itself = True

    def __init__(self) -> None:
        self._pinned: dict[str, str] = {}  # By a repository's root as written: its root at the commit.

    def connect(self, url: str, options: dict[str, Any]) -> Any:
        require("huggingface_hub", extra="hub", purpose="Reading from the Hugging Face Hub")
        return super().connect(url, options)

    async def get_range(self, fs: Any, path: str, start: int, stop: int, file: File) -> tuple[bytes, bool]:
        """By default each read would fetch 5 MB more, and list the file's folder to learn its size."""
        data = await self.call(fs, "cat_file", path, start=start, end=stop, cache_type="none", size=file.size)
        return data, _rebased(path, self._pinned) is not None

    async def call(self, fs: Any, method: str, path: str, **keywords: Any) -> Any:
        return getattr(fs, method)(self._at_commit(fs, path), **keywords)

    def forget(self, fs: Any, path: str | None = None) -> None:
        if not self._pinned:
            super().forget(fs, path)

    def entries(self, fs: Any, infos: Iterable[Mapping[str, Any]]) -> list[Entry]:
        as_written = {new: old for old, new in self._pinned.items()}
        return [(_rebased(name, as_written) or name, size, stamp) for name, size, stamp in super().entries(fs, infos)]

    def _at_commit(self, fs: Any, path: str) -> str:
        if (pinned := _rebased(path, self._pinned)) or path.startswith("buckets/"):  # Buckets have no commits.
            return pinned or path
        found = fs.resolve_path(path)
        api = huggingface_hub.HfApi(endpoint=fs.endpoint, token=fs.token)
        commit = api.repo_info(found.repo_id, repo_type=found.repo_type, revision=found.revision).sha
        root = path.removesuffix(found.path_in_repo).rstrip("/")
        return self._pinned.setdefault(root, f"{root.partition('@')[0]}@{commit}") + path.removeprefix(root)


def _rebased(path: str, roots: Mapping[str, str]) -> str | None:
    return next((new + path[len(old) :] for old, new in list(roots.items()) if f"{path}/".startswith(f"{old}/")), None)
