"""Mixup and CutMix. They blend rows, so they run in JAX, as a `jax_transform`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_loader._base.checks import whole_number
from jax_loader._base.errors import FieldError
from jax_loader._loader.jax_transform import Batch, copies_and_batch_size
from jax_loader._transform.presets import number_in


def mixup(
    num_classes: int,
    *,
    alpha: float = 0.2,
    smoothing: float = 0.0,
    field: str = "image",
    label: str = "label",
    run: int | None = None,
) -> Callable[[Batch, jax.Array], Batch]:
    """A `jax_transform` that blends each row with an earlier one (Zhang et al., 2018).

    The label becomes float32 probabilities of shape `(batch, num_classes)`. Rows that are not `valid` are never mixed.

    Args:
        num_classes: The number of classes.
        alpha: Each row's own share is drawn from Beta(alpha, alpha).
        smoothing: The share of probability to spread over all classes.
        field: The field to blend.
        label: The field of class numbers, or of probabilities.
        run: Each row is blended with the one this many rows before it. In a `jax_transform` the default is 1, or `n`
            after `repeat_each(n)`, so that a row never meets its own copy. Pass it where you call the function in your
            own training step.

    Example:
        >>> photos = jl.read_images("data/train").shuffle()
        >>> loader = photos.compiled(4, transform=jl.vision.train(32), jax_transform=jl.vision.mixup(2))
        >>> loader.spec["label"].shape
        (4, 2)
    """
    return _checked(False, num_classes, alpha, smoothing, field, label, run)


def cutmix(
    num_classes: int,
    *,
    alpha: float = 1.0,
    smoothing: float = 0.0,
    field: str = "image",
    label: str = "label",
    run: int | None = None,
) -> Callable[[Batch, jax.Array], Batch]:
    """A `jax_transform` that pastes a rectangle from an earlier row into each image (Yun et al., 2019).

    The labels are mixed by the area that was pasted. The arguments are those of `mixup`.
    """
    return _checked(True, num_classes, alpha, smoothing, field, label, run)


def _checked(
    cut: bool, num_classes: int, alpha: float, smoothing: float, field: str, label: str, run: int | None
) -> Mixing:
    classes = whole_number("num_classes", num_classes, 2)
    alpha, smoothing = number_in("alpha", alpha, 1e-3, 1e3), number_in("smoothing", smoothing, 0, 1)
    run = None if run is None else whole_number("run", run, 1)
    return Mixing(cut, classes, alpha, smoothing, field, label, run)


@dataclass(frozen=True)
class Mixing:
    cut: bool
    num_classes: int
    alpha: float
    smoothing: float
    field: str
    label: str
    run: int | None

    def __call__(self, batch: Batch, key: jax.Array) -> Batch:
        if absent := [name for name in (self.field, self.label) if name not in batch]:
            raise FieldError(f"There is no field {absent[0]!r} to mix, only {list(batch)}. Pass field= and label=")
        images, labels = batch[self.field], batch[self.label]
        share_key, place_key = jax.random.split(key)
        other_share = jax.random.beta(share_key, self.alpha, self.alpha, (len(images),), jnp.float32)
        run = self._run()
        if run > 1 and len(images) < 2 * run:  # An epoch's short last batch.
            other_share *= 0
        if "valid" in batch:
            other_share *= batch["valid"] & _before(batch["valid"], run)
        if self.cut:
            images, other_share = _pasted(images, other_share, place_key, run)
        else:
            blend = _blend(images.astype(jnp.float32), other_share, run)
            images = (blend if jnp.issubdtype(images.dtype, jnp.floating) else blend.round()).astype(images.dtype)
        chances = jax.nn.one_hot(labels, self.num_classes, dtype=jnp.float32) if labels.ndim == 1 else labels
        chances = _blend(chances, other_share, run) * (1 - self.smoothing) + self.smoothing / self.num_classes
        if labels.ndim == 1:  # A label out of range would become all zeros and train on, so make the loss show it.
            chances = jnp.where(((labels >= 0) & (labels < self.num_classes))[:, None], chances, jnp.nan)
        return {**batch, self.field: images, self.label: chances}

    def _run(self) -> int:
        copies, batch_size = copies_and_batch_size.get()
        if self.run is None and copies > 1 and batch_size < 2 * copies:
            raise ValueError(
                f"A batch of {batch_size} rows in runs of {copies} copies has no second record to mix with. Raise the "
                f"batch size to {2 * copies}, or pass run=1 to mix each row with the one before it all the same"
            )
        return self.run or copies


def _before(rows: jax.Array, run: int) -> jax.Array:
    return jnp.roll(rows, run, axis=0)  # On a mesh, only so many rows cross between devices.


def _blend(rows: jax.Array, other_share: jax.Array, run: int) -> jax.Array:
    return rows + other_share.reshape(-1, *[1] * (rows.ndim - 1)) * (_before(rows, run) - rows)


def _pasted(images: jax.Array, share: jax.Array, key: jax.Array, run: int) -> tuple[jax.Array, jax.Array]:
    """The images, and the share of each that really is its neighbour's once the rectangle is cut at the edges."""
    if images.ndim < 4:
        raise FieldError(f"cutmix needs images of shape (batch, height, width, channels), not {images.shape}")
    centres = jax.random.uniform(key, (2, len(images), 1), jnp.float32)
    down, across = (
        abs((jnp.arange(side) + 0.5) / side - centre) < jnp.sqrt(share)[:, None] / 2
        for side, centre in zip(images.shape[-3:-1], centres, strict=True)
    )
    inside = jnp.expand_dims(down[:, :, None] & across[:, None, :], (*range(1, images.ndim - 3), -1))
    return jnp.where(inside, _before(images, run), images), (down.mean(1) * across.mean(1)).astype(jnp.float32)
