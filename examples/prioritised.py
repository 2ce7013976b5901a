"""Draws each record in proportion to its latest loss. The priorities are saved too, so it resumes exactly."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from sklearn.datasets import load_digits

import jax_loader as jl

BATCH = 64


@jax.jit
def train_step(weights, priorities, batch, indices):
    def loss_of(weights):
        losses = optax.softmax_cross_entropy_with_integer_labels(batch["pixels"] @ weights, batch["label"])
        return losses.mean(), losses

    gradient, losses = jax.grad(loss_of, has_aux=True)(weights)
    # `max`, because a record may come twice in a batch, and `set` would keep either loss.
    return weights - 0.5 * gradient, priorities.at[indices].set(0).at[indices].max(losses + 0.05)


@jax.jit
def draw(priorities, step):
    key = jax.random.fold_in(jax.random.key(0), step)
    return jax.random.choice(key, len(priorities), (BATCH,), p=priorities / priorities.sum())


def main(checkpoints, steps=300):
    pixels, labels = load_digits(return_X_y=True)
    source = jl.from_arrays({"pixels": pixels / 16, "label": labels})
    noisy = source.random_map(lambda record, rng: {**record, "pixels": record["pixels"] + rng.normal(0, 0.05, 64)})
    loader = noisy.compiled(BATCH)
    run = {"weights": jnp.zeros((64, 10)), "priorities": jnp.full(len(source), 3.0), "data": loader.init()}
    with ocp.CheckpointManager(Path(checkpoints).resolve()) as manager:
        if manager.latest_step() is not None:
            run = manager.restore(None, args=ocp.args.StandardRestore(run))
            print(f"Resumed at step {run['data'].step}")
        while run["data"].step < steps:
            indices = draw(run["priorities"], run["data"].step)
            batch, run["data"] = loader.step(run["data"], indices=indices)
            run["weights"], run["priorities"] = train_step(run["weights"], run["priorities"], batch, indices)
        manager.save(steps, args=ocp.args.StandardSave(run))
    accuracy = np.mean((pixels @ run["weights"]).argmax(1) == labels)
    print(f"Priorities add up to {float(run['priorities'].sum())!r}; accuracy {accuracy:.4f}")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "checkpoints")
