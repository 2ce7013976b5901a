"""`Loader.scan`: `lax.scan` over a bounded number of stacked batches at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jax_loader._base.limits import limits
from jax_loader._loader.jax_transform import Batch

_MOST_BATCHES = 32
ScanFn = Callable[[Any, Batch], tuple[Any, Any]]


@functools.partial(jax.jit, static_argnums=0)
def _scan_stacked(fn: ScanFn, carry: Any, batches: list[Batch]) -> tuple[Any, Any]:
    return jax.lax.scan(fn, carry, jax.tree.map(lambda *fields: jnp.stack(fields), *batches))


def scan_batches(fn: ScanFn, carry: Any, batches: Iterable[Batch]) -> tuple[Any, Any]:
    outputs = []
    for group in _groups(batches):
        jax.block_until_ready(carry)  # Or groups would pile up on the device while the first is still running.
        carry, output = _scan_stacked(fn, carry, group)
        outputs.append(output)
    while len(outputs) > 1:  # XLA compiles very wide concatenations slowly.
        outputs = [
            jax.tree.map(lambda *parts: jnp.concatenate(parts), *outputs[at : at + 64])
            for at in range(0, len(outputs), 64)
        ]
    return carry, outputs[0]


def scan_nothing(fn: ScanFn, carry: Any, spec: dict[str, jax.ShapeDtypeStruct]) -> tuple[Any, Any]:
    return jax.lax.scan(fn, carry, {name: jnp.zeros((0, *field.shape), field.dtype) for name, field in spec.items()})


def _groups(batches: Iterable[Batch]) -> Iterator[list[Batch]]:
    group: list[Batch] = []
    for batch in batches:
        if group and any(batch[name].shape != field.shape for name, field in group[0].items()):
            yield group
            group = []
        group.append(batch)
        size = sum(field.nbytes for field in batch.values())
        if len(group) >= min(_MOST_BATCHES, limits.prefetch_bytes // (4 * size or 1)):
            yield group
            group = []
    if group:
        yield group
