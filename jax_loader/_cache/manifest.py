"""A cache's manifest. It is written before the first shard, and never changes."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from jax_loader._base.errors import LoaderError
from jax_loader._storage.index import fingerprint

MANIFEST = "jax_loader_cache.json"
VERSION = 1


@dataclasses.dataclass(frozen=True)
class Manifest:
    recipe: dict[str, Any]  # All that decides the records.
    samples: list[Any]  # Summaries of a few records, as the source gave them.
    stamps: dict[str, str]  # When the source's files were last modified, by a digest of their place.
    classes: list[str] | None
    records: int | None  # Of the source. `None` for a stream, whose last shard says that it is the last.
    shard_records: int

    @property
    def id(self) -> str:
        """Each shard holds it, so one from another cache cannot slip in."""
        exact = [sample and {name: summary[0] for name, summary in sample.items()} for sample in self.samples]
        return fingerprint(json.dumps([self.recipe, exact, self.records, self.shard_records], sort_keys=True))

    @property
    def shards(self) -> int | None:
        return None if self.records is None else -(-self.records // self.shard_records)

    def encode(self) -> bytes:
        return json.dumps({"format_version": VERSION, **dataclasses.asdict(self)}, indent=1).encode() + b"\n"


def parse_manifest(data: bytes, shown: str) -> Manifest:
    try:
        entries = json.loads(data)
        if (version := entries.pop("format_version")) > VERSION:
            raise LoaderError(
                f"{shown} has format version {version}, and this release reads up to {VERSION}. Upgrade jax_loader"
            )
        manifest = Manifest(**entries)
        counts = [manifest.shard_records, *([] if manifest.records is None else [manifest.records])]
        if not (manifest.id and all(type(count) is int and count > 0 for count in counts)):
            raise ValueError(f"it counts {counts} records")
        if not all(isinstance(part, dict) for part in (manifest.recipe, manifest.stamps)):
            raise ValueError("it has no recipe")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise LoaderError(f"{shown} is damaged ({error}). Delete the folder, and write the cache again") from None
    return manifest
