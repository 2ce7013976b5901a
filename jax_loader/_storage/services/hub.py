"""Repositories on the Hugging Face Hub."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from jax_loader._base.extras import require
from jax_loader._storage.services.generic import Entry, Service
from jax_loader._storage.store import File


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
        commit = fs._api.repo_info(found.repo_id, repo_type=found.repo_type, revision=found.revision).sha
        root = path.removesuffix(found.path_in_repo).rstrip("/")
        return self._pinned.setdefault(root, f"{root.partition('@')[0]}@{commit}") + path.removeprefix(root)


def _rebased(path: str, roots: Mapping[str, str]) -> str | None:
    return next((new + path[len(old) :] for old, new in list(roots.items()) if f"{path}/".startswith(f"{old}/")), None)
