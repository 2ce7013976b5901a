"""The arguments of `Source.compiled`, checked."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from jax_loader._base.checks import function, one_of, whole_number
from jax_loader._base.columns import Columns
from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import under_any, unflatten
from jax_loader._base.pool.backend import Backend
from jax_loader._loader.buckets import by_key, check_buckets_come_last
from jax_loader._nodes.select import check_fields
from jax_loader._plan.batches import POLICIES, Batching
from jax_loader._plan.buckets.batches import BucketBatching
from jax_loader._plan.buckets.node import bucketing_of
from jax_loader._plan.graph import has_substitutes, walk
from jax_loader._plan.layout import check_divides
from jax_loader._plan.node import Node

T = TypeVar("T")
ORIGIN_TAKEN = "host='origin' asks for each row's Origin, but the records have a field of that name. Rename theirs"
LAST_BATCH_FIX = 'Pass last_batch="pad" to get each record once, marked by `valid`, or "fill" or "drop" for training'
VALID_TAKEN = "The loader marks real rows in the field 'valid', which the records already have. Rename theirs"


@dataclass(frozen=True)
class Settings:
    root: Node
    sizes: int | Mapping[Any, int]  # The argument `batch_size`. It and `transform` may have an entry for each bucket.
    transform: Callable[..., Any] | Mapping[Any, Callable[..., Any]] | None
    jax_transform: Callable[..., Any] | None
    sharding: Any
    last_batch: str
    on_error: str
    max_bad_share: float
    threads: int | None
    prefetch: int
    hardware_decoding: bool | Literal["exact"]
    host: tuple[str, ...] = ()
    nested: bool = False
    workers: int | Backend = 0
    deterministic: bool = True
    transform_on: str = "device"
    round_floats: bool = False
    ends_epochs: bool = False  # No `last_batch` was named: steps fill, and a loop over an epoch ends on a short batch.
    normalises_on_device: bool = False  # The loader sets it for its host work, once it knows its devices.

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", _checked_sizes(self.sizes))
        one_of("last_batch", self.last_batch, POLICIES)
        hint = 'To carry on past a bad record, pass "mask" or "replace". "skip" belongs to cache(on_error=)'
        one_of("on_error", self.on_error, ("raise", "mask", "replace"), hint if self.on_error == "skip" else "")
        one_of("transform_on", self.transform_on, ("device", "host"))
        if self.hardware_decoding not in (False, True, "exact"):
            raise ValueError(f'hardware_decoding must be False, True or "exact", not {self.hardware_decoding!r}')
        whole_number("prefetch", self.prefetch, 0, 1024)
        if self.threads is not None:
            whole_number("threads", self.threads, 1, 4096)
        if not isinstance(self.workers, Backend):
            object.__setattr__(self, "workers", whole_number("workers", self.workers, 0, 1024))
        check_buckets_come_last(self.root)
        for transform in self.transforms.values():
            function("transform", transform)
        if self.jax_transform is not None:
            function("jax_transform", self.jax_transform)
        if not 0 <= self.max_bad_share <= 1:
            raise ValueError(f"max_bad_share must be between 0 and 1, not {self.max_bad_share!r}")
        if self.on_error == "replace" and not has_substitutes(self.root):
            raise ValueError(
                'on_error="replace" draws a substitute from an index, and this source is a stream. Use "mask"'
            )
        self._check_host()
        bucketed = [node for node in walk(self.root) if node.buckets]
        if bucketed and (bucketed != [self.root] or self.transform):
            raise ValueError(
                "pad(buckets=...) chooses a shape for the whole batch, so it must come last, with no transform"
            )
        self.batching([self.root])
        if self.sharding is not None:
            self.check_sharding(self.sharding)

    @functools.cached_property
    def batch_size(self) -> int:
        """The largest."""
        return self.sizes if isinstance(self.sizes, int) else max(self._bucket_sizes.values())

    @functools.cached_property
    def _bucket_sizes(self) -> dict[int, int]:
        if not isinstance(self.sizes, int):
            return by_key("batch_size", self.sizes, self.root)
        return dict.fromkeys(buckets.keys, self.sizes) if (buckets := bucketing_of(self.root)) else {}

    @functools.cached_property
    def transforms(self) -> Mapping[Any, Callable[..., Any]]:
        """By the key of each bucket, or one for all batches under `None`."""
        if isinstance(self.transform, Mapping):
            return by_key("transform", self.transform, self.root)
        return {} if self.transform is None else {None: self.transform}

    def batching(self, nodes: Sequence[Node]) -> Batching:
        """Of the root, as the loader runs it, and of the co-sources."""
        if self._bucket_sizes:
            return BucketBatching(nodes[0], nodes[1:], self._bucket_sizes, self.last_batch)
        return Batching(nodes[0], nodes[1:], self.batch_size, self.last_batch)

    def _check_host(self) -> None:
        if not self.transform:
            check_fields(self.root, self.host_fields, "host")
        if "origin" in self.host and "origin" in (self.root.fields() or ()):
            raise FieldError(ORIGIN_TAKEN)

    @property
    def host_fields(self) -> tuple[str, ...]:
        """Those of `host` that the loader does not make itself."""
        return tuple(name for name in self.host if name != "origin" and not (name == "valid" and self.marks_rows))

    def split_host(self, fields: Columns) -> tuple[Columns, Columns]:
        """The fields that go to devices, and those that stay on the host."""
        kept = {name: fields[name] for name in under_any(fields, self.host)}
        return {name: value for name, value in fields.items() if name not in kept}, kept

    def shaped(self, fields: Columns) -> Columns:
        """Flat fields as the user asked for them."""
        return unflatten(fields) if self.nested else fields

    def check_sharding(self, sharding: Any) -> None:
        for size in self._bucket_sizes.values() or [self.batch_size]:
            check_divides(sharding, size, "A batch")
        for rows in self.batching([self.root]).last_sizes(None, 1) if self.last_batch == "partial" else ():
            check_divides(sharding, rows, "The last batch", LAST_BATCH_FIX)

    @property
    def marks_rows(self) -> bool:
        return self.last_batch == "pad" or self.on_error == "mask"


def for_bucket(entries: Mapping[Any, T], bucket: int | None) -> T | None:
    """From a dict with the keys of `Settings.transforms`."""
    return entries.get(bucket, entries.get(None))


def _checked_sizes(given: Any) -> int | dict[Any, int]:
    if isinstance(given, Mapping):
        return {value: whole_number(f"batch_size[{value!r}]", size, 1, 2**30) for value, size in given.items()}
    return whole_number("batch_size", given, 1, 2**30)
