"""Training steps of ViT-S/16 in bfloat16 with AdamW. Without a GPU the model is tiny."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.work import on_gpu

_PATCHES, _AHEAD = 196, 4


def _weights(width: int, depth: int) -> dict[str, Any]:
    shapes: dict[str, tuple[int, ...]] = {"patch": (768, width), "place": (_PATCHES, width), "head": (width, 1000)}
    shapes |= {"qkv": (depth, width, 3 * width), "out": (depth, width, width)}
    shapes |= {"up": (depth, width, 4 * width), "down": (depth, 4 * width, width)}
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.02, shape).astype(np.float32) for name, shape in shapes.items()}


def _loss(weights: dict[str, Any], images: jax.Array, labels: jax.Array, attention: Any) -> jax.Array:
    import optax

    def norm(x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x.astype(jnp.float32)).astype(jnp.bfloat16)

    def block(x: jax.Array, own: dict[str, Any]) -> tuple[jax.Array, None]:
        q, k, v = jnp.moveaxis((norm(x) @ own["qkv"]).reshape(len(x), _PATCHES, 3, -1, 64), 2, 0)
        x += jax.nn.dot_product_attention(q, k, v, implementation=attention).reshape(x.shape) @ own["out"]
        return x + jax.nn.gelu(norm(x) @ own["up"]) @ own["down"], None

    w = {name: array.astype(jnp.bfloat16) for name, array in weights.items()}
    patches = images.astype(jnp.bfloat16).reshape(-1, 14, 16, 14, 16, 3).swapaxes(2, 3).reshape(-1, _PATCHES, 768)
    x, _ = jax.lax.scan(block, patches @ w["patch"] + w["place"], {it: w[it] for it in ("qkv", "out", "up", "down")})
    logits = (norm(x).mean(1) @ w["head"]).astype(jnp.float32)
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels.reshape(-1)))


def trained(batches: Callable[[], Iterator[Any]], *, logs: bool) -> Iterator[int]:
    """A loop that `logs` waits for each step's loss. Any other runs a few steps ahead of the device."""
    import optax

    optimiser, device = optax.adamw(1e-4), jax.devices()[0]
    attention = "cudnn" if on_gpu() and float(device.compute_capability) >= 8 else None

    @jax.jit
    def update(carry: Any, images: jax.Array, labels: jax.Array) -> Any:
        loss, gradients = jax.value_and_grad(_loss)(carry[0], images, labels, attention)
        updates, moments = optimiser.update(gradients, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), moments), loss

    weights = _weights(384, 12) if on_gpu() else _weights(64, 1)
    carry = jax.device_put((weights, optimiser.init(weights)), device)
    losses: deque[jax.Array] = deque()
    for batch in batches():
        carry, loss = update(carry, batch["image"], batch["label"])
        losses.append(loss)
        if len(losses) > (0 if logs else _AHEAD):
            losses.popleft().block_until_ready()
            yield len(batch["image"])
