"""Trains a latent diffusion model on photos of any aspect ratio. Run it again to carry on.

python examples/diffusion.py PHOTOS --cache DIR --checkpoints DIR

PHOTOS has a subfolder for each class. The first run encodes every photo once, at the nearest of a few shapes. A fixed
random projection stands in for a trained autoencoder: put yours in `encode`.
"""

from __future__ import annotations

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_loader as jl

SIZES, PATCH, CHANNELS, WIDTH, OPTIMIZER = [(48, 80), (64, 64), (80, 48)], 8, 4, 32, optax.adam(1e-2)


def nearest_size(record: dict) -> tuple[int, int]:
    height, width = jl.vision.size(record["image"])
    return min(SIZES, key=lambda size: abs(np.log(size[0] / size[1] * width / height)))


def convolved(pixels: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    return jax.lax.conv_general_dilated(pixels, kernel, (stride, stride), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


@jax.jit
def encode(kernel: jax.Array, batch: dict[str, jax.Array]) -> dict[str, jax.Array]:
    latent = convolved(batch["image"], kernel, PATCH).astype(jnp.bfloat16)
    return {"latent": latent, "label": batch["label"], "grid": jnp.tile(jnp.array(latent.shape[1:3]), (len(latent), 1))}


def make_loader(args: argparse.Namespace, sharding: NamedSharding) -> tuple[jl.Loader, int]:
    kernel = np.float32(np.random.default_rng(0).normal(0, 0.15, (PATCH, PATCH, 3, CHANNELS)))
    photos = jl.read_images(args.photos).bucket(nearest_size)
    presets = {size: jl.vision.eval(size, resize=size, mean=0.5, std=0.5) for size in SIZES}
    latents = photos.map_batches(functools.partial(encode, kernel), 16, transform=presets).cache(args.cache)
    return latents.shuffle().bucket("grid").compiled(args.batch_size, sharding=sharding), len(latents.classes or ())


def loss_of(params: dict, batch: dict[str, jax.Array], key: jax.Array) -> jax.Array:
    """Rectified flow: from a point between a latent and noise, predict the direction to the noise."""
    latent, (first, second) = batch["latent"].astype(jnp.float32), jax.random.split(key)
    noise, time = jax.random.normal(first, latent.shape), jax.random.uniform(second, (len(latent), 1, 1, 1))
    hidden = convolved(latent + time * (noise - latent), params["in"]) + params["label"][batch["label"], None, None]
    hidden = jax.nn.silu(hidden) * (params["early"] + time * params["late"])
    return jnp.square(convolved(hidden, params["out"]) - (noise - latent)).mean()


@jax.jit  # It compiles once for each of `loader.specs`.
def train_step(train: dict, batch: dict[str, jax.Array], step: int) -> tuple[dict, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(train["params"], batch, jax.random.key(step))
    updates, moments = OPTIMIZER.update(gradients, train["moments"])
    return {"params": optax.apply_updates(train["params"], updates), "moments": moments}, loss


def main(args: argparse.Namespace) -> None:
    if args.coordinator:
        jax.distributed.initialize(args.coordinator, args.processes, args.process_id)
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    loader, classes = make_loader(args, NamedSharding(mesh, PartitionSpec("data")))
    state, rng = loader.init(seed=0), np.random.default_rng(0)

    shapes = {"in": (3, 3, CHANNELS, WIDTH), "label": (classes, WIDTH), "out": (3, 3, WIDTH, CHANNELS)}
    shapes |= {"early": (WIDTH,), "late": (WIDTH,)}
    params = {name: np.float32(rng.normal(0, 0.2, shape)) for name, shape in shapes.items()}
    everywhere = NamedSharding(mesh, PartitionSpec())
    train = jax.jit(lambda: {"params": params, "moments": OPTIMIZER.init(params)}, out_shardings=everywhere)()

    with loader, ocp.CheckpointManager(args.checkpoints.resolve()) as manager:

        def items(action: type) -> ocp.args.Composite:
            return ocp.args.Composite(train=action(train), data=action(state))

        if manager.latest_step() is not None:
            restored = manager.restore(None, args=items(ocp.args.StandardRestore))
            train, state = restored.train, loader.restore(restored.data)
            print(f"Resumed at step {state.step} on {jax.process_count()} processes")
        while state.step < args.steps:
            batch, state = loader.step(state)
            train, loss = train_step(train, batch, state.step)
            print(f"Step {state.step}: latents {batch['latent'].shape[1:]}, loss {float(loss):.5f}")
            if state.step % 500 == 0 or state.step == args.steps:
                manager.save(state.step, args=items(ocp.args.StandardSave))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("photos", type=Path)
parser.add_argument("--cache", type=Path, required=True, help="a folder that all hosts share")
parser.add_argument("--checkpoints", type=Path, required=True)
for name, default in {"steps": 200, "batch-size": 16}.items():
    parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
parser.add_argument("--coordinator", metavar="HOST:PORT", help="with --processes and --process-id")
parser.add_argument("--processes", type=int)
parser.add_argument("--process-id", type=int)

if __name__ == "__main__":
    main(parser.parse_args())
