"""`Source.cache`: checks what was asked for, and hands it to a folder or to memory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax_loader._base.checks import skips_bad_records, whole_number
from jax_loader._base.columns import Record, kind_of
from jax_loader._base.errors import BadRecord, FieldError
from jax_loader._base.processes import usable_cores
from jax_loader._cache.facts import describe
from jax_loader._cache.freshness import Freshness
from jax_loader._cache.manifest import Manifest, difference, model_rows, recipe_of, sample, summarise
from jax_loader._cache.memory import InMemory
from jax_loader._cache.reader import Cached, CacheReader, Listing, list_cache
from jax_loader._cache.values import to_bytes
from jax_loader._cache.writing import Shards, Writer, claim, stale, tidy
from jax_loader._images.header import format_of
from jax_loader._images.recoding import Sides
from jax_loader._plan.graph import classes_of, walk
from jax_loader._plan.indexed import index_length
from jax_loader._plan.node import Node
from jax_loader._plan.scope import Runtime, Scope

_SHARD_BYTES = 512 << 20
_MOST_IN_A_SHARD = 1 << 20
_MODEL_SHARDS, _FEWEST_BATCHES, _BATCHES_OF_A_STREAM = 256, 8, 256


@dataclass(frozen=True)
class Request:
    folder: str | os.PathLike[str] | None
    sides: Sides
    images: str | Sequence[str] | None = None
    version: str | int | None = None
    memory: int | None = None
    on_error: str = "raise"
    rebuild: bool = False
    shard: tuple[int, int] | None = None
    shard_records: int | None = None

    def __post_init__(self) -> None:
        if (self.folder is None) == (self.memory is None):
            raise TypeError(
                "cache takes either a folder or memory=, a budget in bytes. For both, write "
                ".cache(folder).cache(memory=...)"
            )
        if self.folder is not None and "://" in os.fspath(self.folder):
            raise ValueError("cache writes to a local or mounted folder. Upload it afterwards, and use jl.read_cache")
        if self.memory is not None and (self.shard or self.shard_records or self.rebuild or self.on_error != "raise"):
            raise TypeError("shard, shard_records, rebuild and on_error are for a cache in a folder")
        for name in ("memory", "shard_records"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), 1))
        if not isinstance(self.version, str | int | None):
            raise TypeError(f"version must be text or an integer, not {self.version!r}")
        skips_bad_records(self.on_error)
        if self.shard is not None:
            if not isinstance(self.shard, tuple | list) or len(self.shard) != 2:
                raise TypeError(f"shard must be a pair, (this machine's number, machines), not {self.shard!r}")
            whole_number("shard's first number", self.shard[0], 0, whole_number("shard's count", self.shard[1], 1) - 1)


def cached(node: Node, request: Request) -> Node:
    """With `shard`, the other machines may not have finished, so the answer is the source as it was."""
    if random := next((step for step in walk(node) if step.traits.reorders or step.traits.randomises), None):
        raise ValueError(
            f"cache cannot follow {random.label()}: one epoch's randomness would repeat in every epoch. Cache first"
        )
    if node.endless:
        raise ValueError("cache cannot write an endless source. Give it an end with .take(n)")
    if node.length() == 0:
        raise ValueError("This source is empty, so there is nothing to cache")
    if request.on_error == "skip":
        node.facts().refuse_to_break_runs('cache(on_error="skip")', "Cache first")
    if request.folder is None:
        return _in_memory(node, request)
    listing = _write(node, Path(request.folder).expanduser(), request)
    return node if request.shard else Cached(CacheReader(listing.finished()), node)


def _in_memory(node: Node, request: Request) -> Node:
    index_length(node, "cache(memory=...)")
    with Runtime(1) as runtime:
        images = chosen_fields(sample(node, Scope(runtime)), request.images, needed=any(request.sides))
    return InMemory(node, request.memory or 0, images, request.sides)


def _write(node: Node, folder: Path, request: Request) -> Listing:
    if request.shard:
        index_length(node, "cache(shard=...)")
    freshness = Freshness(node, folder, request.version, request.shard)
    with Runtime(1) as runtime:
        samples = sample(node, Scope(runtime))
    images = chosen_fields(samples, request.images, needed=True) if any(request.sides) else []
    # A recipe names `min_side` only where it is set, since caches from before it must keep their id.
    sides = {name: side for name, side in request.sides._asdict().items() if side or name == "max_side"}
    classes = classes_of(node)
    wanted = Manifest(
        recipe_of(node, **sides, images=images, version=request.version, on_error=request.on_error),
        [summarise(record, rounded=bool(model_rows(node))) for record in samples],
        None if classes is None else list(classes),
        node.length() if node.indexed else None,
        request.shard_records or _in_batches(node, _records_in_a_shard(samples, images, request.sides)),
        describe(node),
    )

    def staleness(found: Manifest) -> str | None:
        if (reason := difference(found, wanted)) and found.format_version == 1:
            return ". ".join([reason, *filter(None, (step.changed_default for step in walk(node)))])
        return reason or freshness.difference(found)

    manifest = claim(folder, lambda: freshness.stamped(wanted), staleness, request.rebuild)
    if (listing := freshness.listing) and listing.lacking is None:
        tidy(folder)
        return listing
    with Runtime(usable_cores()) as runtime:
        writer = Writer(Shards(node, Scope(runtime), manifest), folder, freshness.key(manifest))
        writer.write(*(request.shard or (0, 1)))
    if reason := freshness.difference(manifest, just_written=True):  # Another program may have written some shards.
        raise stale(folder, reason)
    return freshness.listing or list_cache(folder)


def _records_in_a_shard(samples: Sequence[Record | None], images: Sequence[str], sides: Sides) -> int:
    """From the source alone, so that machines which share no disk choose alike."""
    longer = sides.max_side or (sides.min_side or 0) * 4 // 3

    def size(name: str, value: Any) -> int:
        stored = len(to_bytes(name, value)[2])
        return min(stored, longer**2 // 3) if name in images else stored

    total = sum(size(*field) for record in samples if record for field in record.items())
    fitting = _SHARD_BYTES * len(samples) // max(1, total)
    return min(_MOST_IN_A_SHARD, 1 << max(0, fitting.bit_length() - 1))


def _in_batches(node: Node, fitting: int) -> int:
    """A model is slow and its results are small. Many shards let hosts share the work, and lose little to a kill."""
    if not (rows := model_rows(node)):
        return fitting
    length = node.length()
    batches = _BATCHES_OF_A_STREAM if length is None else max(_FEWEST_BATCHES, length // rows // _MODEL_SHARDS)
    return rows * max(1, min(batches, fitting // rows))


def image_fields(samples: Iterable[Record | None]) -> list[str]:
    found = {}
    for record in filter(None, samples):
        for name, value in record.items():
            if kind_of(value) == "bytes":
                with contextlib.suppress(BadRecord):
                    found[name] = format_of(value)
    return list(found)


def chosen_fields(samples: Sequence[Record | None], named: str | Sequence[str] | None, *, needed: bool) -> list[str]:
    """With several images in a record, one may be a mask, which smoothing would spoil. So the user must choose."""
    found = image_fields(samples)
    if named is not None:
        names = [named] if isinstance(named, str) else list(named)
        if unknown := [name for name in names if name not in found]:
            raise FieldError(f"cache: {unknown[0]!r} is not a field of encoded images. Those are {found}")
        return names
    if len(found) > 1:
        raise FieldError(f"cache found images in the fields {found}. Name the photos, not masks, with images=")
    if needed and not found:
        raise FieldError("cache was given min_side or max_side, but no field holds encoded images. Leave it out")
    return found
