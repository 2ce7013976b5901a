"""`jax_transform`: users' JAX code on the delivered batch."""

import contextvars
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jax_loader._base.nesting import flatten, under_any, unflatten
from jax_loader._loader.settings import Settings
from jax_loader._plan.layout import Placement
from jax_loader._state.keys import Words, fold, jax_key, named_key, split_words

Batch = dict[str, Any]  # Of `jax.Array`, but for nested dicts and fields that stay on the host.
# While a `jax_transform` is traced: the length of the runs of one record's copies, and the batch size. The user's
# function stands between the loader and `vision.mixup`, so they cannot be passed.
copies_and_batch_size = contextvars.ContextVar("copies_and_batch_size", default=(1, 0))


def batch_key(seed: Words, epoch: Words, offset: Words) -> Words:
    """From the place of the batch's first row."""
    return fold(fold(named_key(seed, "jax_transform"), epoch), offset)


class JaxTransform:
    """Runs on the caller's thread: on several hosts it is a collective, whose order must be the same everywhere."""

    def __init__(self, fn: Callable[[Batch, jax.Array], Batch], placement: Placement, settings: Settings) -> None:
        self._fn, self._placement, self._nested = fn, placement, settings.nested
        self._runs = settings.root.facts().copies, settings.batch_size
        self._jitted = jax.jit(self.traced)
        mesh = getattr(placement.default, "mesh", None)
        self._explicit = mesh if mesh is not None and AxisType.Explicit in mesh.axis_types else None

    def __call__(self, batch: Batch, seed: int, epoch: int, offset: int) -> Batch:
        return self._jitted(batch, np.array(batch_key(*map(split_words, (seed, epoch, offset))), np.uint32))

    def traced(self, batch: Batch, key: Any) -> Batch:
        rows = len(next(iter(batch.values())))
        if self._explicit is None:
            result = self._checked(batch, key)
            if not isinstance(self._placement.default, NamedSharding):
                return result
            return jax.lax.with_sharding_constraint(result, self._shardings(result, rows))
        # Under explicit axes, mixing rows would make users spell out every intermediate sharding.
        with jax.sharding.use_abstract_mesh(self._explicit.abstract_mesh):
            plain = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in batch.items()}
            shardings = self._shardings(jax.eval_shape(self._checked, plain, key), rows)
            specs = {name: sharding.spec for name, sharding in shardings.items()}
            return jax.sharding.auto_axes(self._checked, out_sharding=specs)(batch, key)

    def _checked(self, batch: Batch, key: Any) -> Batch:
        token = copies_and_batch_size.set(self._runs)
        try:
            result = self._fn(unflatten(batch) if self._nested else dict(batch), jax_key((key[0], key[1])))
        finally:
            copies_and_batch_size.reset(token)
        if not isinstance(result, Mapping):
            raise TypeError(f"jax_transform must return a dict of fields, not a {type(result).__name__}")
        return {name: jax.numpy.asarray(value) for name, value in flatten(result).items()}

    def _shardings(self, fields: Mapping[str, Any], rows: int) -> dict[str, Any]:
        return {name: self._sharding(name, field.shape, rows) for name, field in fields.items()}

    def _sharding(self, name: str, shape: tuple[int, ...], rows: int) -> Any:
        sharding = self._placement.sharding(name, len(shape))
        has_rows = shape[:1] == (rows,) or bool(under_any([name], self._placement.by_field))
        replicated = not has_rows and isinstance(sharding, NamedSharding)
        return sharding.update(spec=PartitionSpec()) if replicated else sharding

    def spec(self, before: Mapping[str, jax.ShapeDtypeStruct], rows: int) -> dict[str, jax.ShapeDtypeStruct]:
        after = self._jitted.eval_shape(dict(before), np.zeros(2, np.uint32))
        shardings = self._shardings(after, rows)
        return {name: jax.ShapeDtypeStruct(it.shape, it.dtype, sharding=shardings[name]) for name, it in after.items()}
