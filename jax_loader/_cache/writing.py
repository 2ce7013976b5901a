"""Writes the shards that a folder lacks. Processes that share the folder share the work."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax_loader._base.bisection import isolate_bad_rows
from jax_loader._base.columns import Columns, kind_of
from jax_loader._base.errors import BadRecord, RecordError
from jax_loader._base.progress import progress_bar
from jax_loader._base.warning import warn
from jax_loader._cache.folder import is_busy, tidy, writing_to
from jax_loader._cache.images import shrunk
from jax_loader._cache.manifest import Manifest
from jax_loader._cache.origins import encode_origins
from jax_loader._cache.shard import ShardWriter, shard_name
from jax_loader._cache.tables import header_at
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Scope
from jax_loader._read.user_code import blame, origin_of
from jax_loader._state.cursor import Cursor
from jax_loader._storage.cache_folder import sole_writer

_CHUNKS_IN_A_SHARD = 64


@dataclass
class Writer:
    node: Node
    scope: Scope
    folder: Path
    manifest: Manifest

    def write(self, part: int, parts: int) -> None:
        """Every `parts`-th shard, from number `part`."""
        size, total = self.manifest.shard_records, self.manifest.shards
        if total is None:
            with progress_bar(f"Caching in {self.folder}", self.node.length()) as bar:
                self._write_stream(bar)
        elif lacking := [number for number in range(part, total, parts) if not self._path(number).exists()]:
            rows = sum(min(size, (self.manifest.records or 0) - number * size) for number in lacking)
            with progress_bar(f"Caching in {self.folder}", rows) as bar:
                later = []
                for number in lacking:
                    if is_busy(self._path(number)):
                        later.append(number)
                    else:
                        self._write_shard(number, Cursor(), bar)
                for number in later:
                    self._write_shard(number, Cursor(), bar)
        tidy(self.folder)

    def _path(self, number: int) -> Path:
        return self.folder / shard_name(number)

    def _write_stream(self, bar: Any) -> None:
        cursor = self.node.start(self.scope)
        for number in itertools.count():
            cursor = self._write_shard(number, cursor, bar)
            if header_at(self._path(number))["last"]:
                return

    def _write_shard(self, number: int, cursor: Cursor, bar: Any) -> Cursor:
        """`cursor` is any place up to the shard's start. Gives the furthest place reached."""
        path, size = self._path(number), self.manifest.shard_records
        if path.exists():
            return cursor
        with sole_writer(path), ShardWriter(path) as shard:
            if path.exists():
                return cursor
            sources: dict[str, int] = {}
            cursor, done = self.node.skip(self.scope, cursor, number * size - cursor.offset), 0
            while done < size and not cursor.epoch:
                count = min(size - done, max(64, min(4096, size // _CHUNKS_IN_A_SHARD)))
                stretch, cursor = self.node.take(self.scope, cursor, count)
                for rows, columns in self._readable(stretch.whole()):
                    origins = [encode_origins(origin, sources) for origin in rows.origins()]
                    columns = self._with_smaller_images(rows, columns)
                    with writing_to(self.folder):
                        shard.add(columns, origins)
                done += stretch.size
                bar.update(stretch.size)
            header = {"cache": self.manifest.id, "number": number, "last": bool(cursor.epoch)}
            with writing_to(self.folder):
                shard.finish(header | {"skipped": done - shard.rows, "sources": list(sources)})
        return cursor

    def _readable(self, rows: Rows) -> Iterator[tuple[Rows, Columns]]:
        for own, result in isolate_bad_rows(lambda own: rows.pick(own).read(None), len(rows), (RecordError,)):
            if not isinstance(result, Exception):
                yield rows.pick(own), result
            elif self.manifest.recipe["on_error"] == "skip":
                warn(f"Left a bad record out of the cache. {result}")
            else:
                result.add_note('To leave such records out of the cache, pass on_error="skip"')
                raise result

    def _with_smaller_images(self, rows: Rows, columns: Columns) -> Columns:
        def smaller(entry: tuple[int, Any]) -> Any:
            row, data = entry
            try:
                return shrunk(data, self.manifest.recipe["max_side"]) if kind_of(data) == "bytes" else data
            except BadRecord as error:
                # It keeps its place, so that the loader's `on_error` treats it as it would in the source.
                problem = blame(origin_of(rows, row), str(error))
                warn(f"Cached a bad image as it is. {problem}")
                return data

        names = [name for name in self.manifest.recipe["images"] if name in columns]
        workers = self.scope.runtime.workers
        return columns | {name: workers.map(smaller, list(enumerate(columns[name]))) for name in names}
