"""The demo's network and training loop."""

from __future__ import annotations

import hashlib
import itertools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import jax_loader as jl
from jax_loader._base.reporting import progress_bar

_SIDE, _BATCH = 32, 64
_WIDTHS = (3, 16, 32, 64)


class Network(nnx.Module):
    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.convs = nnx.List([nnx.Conv(a, b, (3, 3), rngs=rngs) for a, b in itertools.pairwise(_WIDTHS)])
        self.head = nnx.Linear(_WIDTHS[-1] * (_SIDE // 8) ** 2, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        for conv in self.convs:
            rows, height, width, _ = images.shape
            images = nnx.relu(conv(images)).reshape(rows, height // 2, 2, width // 2, 2, -1).max((2, 4))
        return self.head(images.reshape(len(images), -1))


@nnx.jit
def _train_step(model: Network, optimizer: nnx.Optimizer[Any], batch: dict[str, jax.Array]) -> jax.Array:
    def loss_of(model: Network) -> jax.Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(model(batch["image"]), batch["label"])
        return jnp.mean(losses * batch["valid"])

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def _correct(model: Network, batch: dict[str, jax.Array]) -> jax.Array:
    return jnp.sum((model(batch["image"]).argmax(-1) == batch["label"]) & batch["valid"])


def train(source: jl.Source, checkpoints: Path, steps: int, save_every: int, *, flip: bool) -> Network:
    transform = jl.vision.train(_SIDE, scale=(0.7, 1.0), flip=0.5 * flip)
    loader = source.shuffle().compiled(_BATCH, transform=transform, on_error="mask")
    state = loader.init(seed=0)
    model = Network(len(source.classes or ()), nnx.Rngs(0))
    # The schedule ignores `steps`, so that a run can be extended.
    optimizer = nnx.Optimizer(model, optax.adam(optax.exponential_decay(3e-3, 400, 0.4, end_value=1e-4)), wrt=nnx.Param)
    trained = {"model": model, "optimizer": optimizer}
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with loader, ocp.CheckpointManager(checkpoints, options=options) as manager:
        if manager.latest_step() is not None:
            state = _restore(manager, loader, trained)
            print(f"Resumed at step {state.step:,}: epoch {state.epoch:,}, row {state.offset:,}.", flush=True)
        with progress_bar("Training", max(steps, state.step), unit="step", asked=True, done=state.step) as bar:
            while state.step < steps:
                batch, state = loader.step(state)
                bar.set_postfix(loss=f"{_train_step(model, optimizer, batch):.3f}", refresh=False)
                bar.update()
                if state.step % save_every == 0 or state.step == steps:
                    items = {name: nnx.state(part) for name, part in trained.items()} | {"data": state}
                    saves = {name: ocp.args.StandardSave(item) for name, item in items.items()}
                    manager.save(state.step, args=ocp.args.Composite(**saves))
    return model


def _restore(manager: Any, loader: jl.Loader, trained: dict[str, Any]) -> jl.LoaderState:
    def saved(name: str, like: Any) -> Any:
        return manager.restore(None, args=ocp.args.Composite(**{name: ocp.args.StandardRestore(like)}))[name]

    try:
        state = loader.restore(saved("data", loader.init()))
    except (jl.StateMismatchError, KeyError) as error:
        reason = str(error).partition(". Use the data")[0]
        raise ValueError(f"{manager.directory} is from another run. {reason}. Pass another --checkpoints") from error
    for name, part in trained.items():
        nnx.update(part, saved(name, nnx.state(part)))
    return state


def accuracy(model: Network, source: jl.Source) -> float:
    transform = jl.vision.eval(_SIDE, resize=_SIDE)
    with source.compiled(_BATCH, transform=transform, last_batch="pad", on_error="mask") as loader:
        counts = [(_correct(model, batch), batch["valid"].sum()) for batch, _ in loader.epoch(loader.init())]
    correct, seen = np.sum(counts, axis=0)
    return float(correct / seen)


def weights_digest(model: Network) -> str:
    weights = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(nnx.state(model)))
    return hashlib.sha256(weights).hexdigest()[:16]
