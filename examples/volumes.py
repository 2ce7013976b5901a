"""Segments volumes from HDF5: it trains on random patches, and evaluates on a grid. Run it again to carry on.

python examples/volumes.py cases.h5 --checkpoints DIR

The file has a group for each case, with an `image` and a `mask` of one shape. If it does not exist, this writes one
with noisy spheres.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_loader as jl

WIDTH, OPTIMIZER = 8, optax.adam(3e-2)


def write_spheres(path: Path, count: int = 12) -> None:
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number in range(count):
            shape = rng.integers(16, 33, 3)
            mask = np.linalg.norm(np.indices(shape[::-1].tolist()).T - shape * rng.uniform(0.3, 0.7, 3), axis=-1) < 7
            image = np.float32(mask + rng.normal(0, 0.7, shape))
            for name, values in ("image", image), ("mask", np.uint8(mask)):
                file.create_dataset(f"case {number}/{name}", data=values, chunks=(8, 8, 8))


def logits_of(params: dict, image: jax.Array) -> jax.Array:
    hidden = jax.lax.conv(image[:, None], params["kernels"], (1, 1, 1), "SAME") + params["biases"][:, None, None, None]
    return jnp.einsum("bczyx,c->bzyx", jax.nn.relu(hidden), params["out"]) + params["bias"]


@jax.jit
def train_step(train: dict, batch: dict[str, jax.Array]) -> dict:
    def loss_of(params: dict) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits_of(params, batch["image"]), batch["mask"]).mean()

    updates, moments = OPTIMIZER.update(jax.grad(loss_of)(train["params"]), train["moments"])
    return {"params": optax.apply_updates(train["params"], updates), "moments": moments}


@jax.jit
def overlap(params: dict, batch: dict[str, jax.Array]) -> jax.Array:
    """The numerator and the denominator of the Dice score. A padding row has an empty mask."""
    found = (logits_of(params, batch["image"]) > 0) & batch["valid"][:, None, None, None]
    return jnp.array([2 * (found & (batch["mask"] > 0)).sum(), found.sum() + (batch["mask"] > 0).sum()])


def main(args: argparse.Namespace) -> None:
    if args.coordinator:
        jax.distributed.initialize(args.coordinator, args.processes, args.process_id)
    elif not args.data.exists():
        write_spheres(args.data)
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    by_rows, patch = NamedSharding(mesh, PartitionSpec("data")), (args.patch,) * 3

    cases = jl.read_hdf5(args.data, records="groups", keys=["image", "mask"]).split({"train": 0.75, "test": 0.25})
    loader = cases["train"].shuffle().patches(patch).compiled(args.batch_size, sharding=by_rows)
    grid = cases["test"].patches(patch, stride=patch).compiled(args.batch_size, sharding=by_rows, last_batch="pad")
    state = loader.init(seed=0)

    def create() -> dict:
        kernels = 0.1 * jax.random.normal(jax.random.key(0), (WIDTH, 1, 3, 3, 3))
        params = {"kernels": kernels, "biases": jnp.zeros(WIDTH), "out": jnp.full(WIDTH, 0.1), "bias": jnp.zeros(())}
        return {"params": params, "moments": OPTIMIZER.init(params)}

    train = jax.jit(create, out_shardings=NamedSharding(mesh, PartitionSpec()))()
    with ocp.CheckpointManager(args.checkpoints.resolve()) as manager:

        def items(action: type) -> ocp.args.Composite:
            return ocp.args.Composite(train=action(train), data=action(state))

        if manager.latest_step() is not None:
            restored = manager.restore(None, args=items(ocp.args.StandardRestore))
            train, state = restored.train, loader.restore(restored.data)
            print(f"Resumed at step {state.step} on {jax.process_count()} processes")
        while state.step < args.steps:
            batch, state = loader.step(state)
            train = jax.block_until_ready(train_step(train, batch))
            if state.step % 500 == 0 or state.step == args.steps:
                manager.save(state.step, args=items(ocp.args.StandardSave))

    shared, total = np.sum([overlap(train["params"], batch) for batch, _ in grid.epoch(grid.init())], 0)
    size = np.linalg.norm(np.asarray(train["params"]["kernels"]))
    print(f"Step {state.step}: held-out Dice {shared / total:.3f}, norm of the kernels {size:.5f}")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("--checkpoints", type=Path, required=True)
for name, default in {"steps": 200, "batch-size": 8, "patch": 12}.items():
    parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
parser.add_argument("--coordinator", metavar="HOST:PORT", help="with --processes and --process-id")
parser.add_argument("--processes", type=int)
parser.add_argument("--process-id", type=int)

if __name__ == "__main__":
    main(parser.parse_args())
