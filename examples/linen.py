"""A Flax Linen `TrainState`, saved beside the loader's state with Orbax's v1 API. Run it again to carry on.

python examples/linen.py --checkpoints DIR
"""

from __future__ import annotations

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState
from orbax.checkpoint import v1 as ocp
from sklearn.datasets import load_digits

import jax_loader as jl


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        return nn.Dense(10)(nn.relu(nn.Dense(64)(pixels)))


@jax.jit
def train_step(train: TrainState, batch: dict[str, jax.Array]) -> TrainState:
    def loss_of(params: dict) -> jax.Array:
        logits = train.apply_fn(params, batch["pixels"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    return train.apply_gradients(grads=jax.grad(loss_of)(train.params))


def main(checkpoints: Path, steps: int) -> None:
    digits = load_digits()
    parts = jl.from_arrays({"pixels": digits.data / 16, "label": digits.target}).split({"train": 0.8, "test": 0.2})
    loader = parts["train"].shuffle().compiled(64)
    state = loader.init(seed=0)
    params = Classifier().lazy_init(jax.random.key(0), loader.spec["pixels"])
    train = TrainState.create(apply_fn=Classifier().apply, params=params, tx=optax.adam(3e-3))

    with ocp.training.Checkpointer(checkpoints.resolve()) as checkpointer:
        if checkpointer.latest is not None:
            restored = checkpointer.load_checkpointables(abstract_checkpointables={"train": train, "data": state})
            train, state = restored["train"], loader.restore(restored["data"])
            print(f"Resumed at step {state.step}")
        loader.check_hosts(state)
        while state.step < steps:
            batch, state = loader.step(state)
            train = train_step(train, batch)
            if state.step % 100 == 0 or state.step == steps:
                checkpointer.save_checkpointables(state.step, {"train": train, "data": state})

    judge = parts["test"].compiled(len(parts["test"]))
    batch, _ = judge.step(judge.init())
    logits = train.apply_fn(train.params, batch["pixels"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()
    print(f"Step {state.step}: held-out loss {loss:.8f}, accuracy {(logits.argmax(-1) == batch['label']).mean():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoints", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=300)
    main(**vars(parser.parse_args()))
