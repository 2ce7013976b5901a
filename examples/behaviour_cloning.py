"""Behaviour cloning: from the last two camera frames to the next four actions, on episodes that it makes itself.

A dot drifts across the picture, and the action is its velocity, which only two frames together can show.
"""

import io

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from PIL import Image

import jax_loader as jl

SIDE, HISTORY, CHUNK = 16, [-1, 0], range(4)


def episode(seed, length=8):
    rng = np.random.default_rng(seed)
    start, velocity = rng.uniform(6, 10, 2), rng.uniform(-0.7, 0.7, 2)
    frames = []
    for step in range(length):
        distance = np.square(np.indices((SIDE, SIDE)).T - (start + step * velocity)).sum(-1)
        Image.fromarray((255 * np.exp(-distance / 8)).astype(np.uint8)).save(file := io.BytesIO(), "PNG")
        frames.append(file.getvalue())
    return {"steps": {"image": frames, "action": np.tile(velocity, (length, 1))}}


class Policy(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(len(HISTORY) * SIDE * SIDE, 64, rngs=rngs)
        self.out = nnx.Linear(64, 2 * len(CHUNK), rngs=rngs)

    def __call__(self, frames):
        earlier, now = frames[:, 0, ..., 0], frames[:, 1, ..., 0]
        seen = jnp.stack([now, 8 * (now - earlier)], 1).reshape(len(frames), -1)
        return self.out(nnx.relu(self.hidden(seen))).reshape(len(frames), -1, 2)


@nnx.jit
def train_step(model, optimizer, steps):
    def loss_of(model):
        errors = jnp.square(model(steps["image"]) - steps["action"]).mean(-1)
        # Actions past an episode's end are repeats, and its first frame has no history.
        return errors.mean(where=steps["action_valid"] & steps["image_valid"][:, :1])

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def main(steps=150):
    episodes = jl.from_sequence([episode(seed) for seed in range(40)])
    offsets = {"steps/image": HISTORY, "steps/action": CHUNK}
    rows = episodes.explode("steps").window(offsets, by="parent", edge="repeat").shuffle()
    crops = jl.vision.train(SIDE, field="steps/image", scale=(0.9, 1), flip=0, mean=0, std=1)
    loader = rows.compiled(32, transform=crops, nested=True)

    model = Policy(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    losses = [train_step(model, optimizer, batch["steps"]) for batch, _ in loader.iterate(loader.init(), steps)]
    print(f"Loss from {np.mean(losses[:5]):.3f} to {np.mean(losses[-5:]):.3f}")


if __name__ == "__main__":
    main()
