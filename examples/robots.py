"""Trains one policy on an RLDS dataset and a LeRobot one. Run it again to carry on.

python examples/robots.py bridge_dataset droid --checkpoints DIR

Each row has two frames of each camera, a chunk of actions at each of them, a goal image and an instruction. The robots
have different actions, so each has a field and an output of its own. The default names are those of Bridge and DROID.
"""

from __future__ import annotations

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_loader as jl

HISTORY, CHUNK, SIDE, WIDTH, OPTIMIZER = [-1, 0], range(4), 32, 32, optax.adam(3e-3)
ACTIONS = "action/rlds", "action/lerobot"
BRIDGE = {"top": "steps/observation/image_0", "wrist": "steps/observation/image_1", "action": "steps/action"}
BRIDGE |= {"text": "steps/language_instruction"}
DROID = {"top": "observation.image.exterior_image_2_left", "action": "action.joint_position", "text": "task"}


def make_loader(args: argparse.Namespace, tokenizer: Any, sharding: NamedSharding) -> jl.Loader:
    robots = {"rlds": jl.read_tfds(args.rlds, "train").explode("steps")}
    robots["lerobot"], bounds = jl.read_lerobot(args.lerobot, task=True), {}
    for name, fields in ("rlds", dict(args.rlds_fields)), ("lerobot", dict(args.lerobot_fields)):
        steps = robots[name].select(*fields.values()).rename({old: new for new, old in fields.items()})
        bounds[f"action/{name}"] = steps.statistics("action", quantiles=[0.01, 0.99])["action"]["quantiles"]
        steps = steps.rename({"action": f"action/{name}"})
        offsets: dict[str, Any] = {camera: HISTORY for camera in ("top", "wrist") if camera in fields}
        offsets |= {"action": np.add.outer(HISTORY, CHUNK), "goal": jl.future("top")}
        robots[name] = steps.window(offsets, edge="repeat").shuffle()
    rows = jl.mix(robots, {"rlds": 0.75, "lerobot": 0.25}, missing="zeros")
    rows = rows.tokenize(tokenizer).pad(48, fields=["tokens"], truncate=True)
    crops = {name: jl.vision.train(SIDE, field=name, scale=(0.8, 1), flip=0) for name in ("top", "wrist", "goal")}
    scale = functools.partial(normalised, bounds)
    return rows.compiled(args.batch_size, transform=jl.vision.compose(**crops), jax_transform=scale, sharding=sharding)


def normalised(bounds: dict[str, np.ndarray], batch: dict[str, jax.Array], key: jax.Array) -> dict[str, jax.Array]:
    """Maps each robot's 1st and 99th percentiles to -1 and 1."""
    scaled = {
        name: (2 * batch[name] - low - high) / np.maximum(high - low, 1e-6) for name, (low, high) in bounds.items()
    }
    return batch | {name: actions.clip(-1, 1) for name, actions in scaled.items()}


def loss_of(params: dict, batch: dict[str, jax.Array]) -> jax.Array:
    def seen(camera: str) -> jax.Array:
        pixels = batch[camera].reshape(*batch[f"{camera}_valid"].shape, -1)
        return pixels @ params[camera] / pixels.shape[-1] ** 0.5 * batch[f"{camera}_valid"][..., None]

    said = jnp.arange(batch["tokens"].shape[1]) < batch["tokens_length"][:, None]
    task = seen("goal") + (params["tokens"][batch["tokens"]] * said[..., None]).mean(1)
    hidden = jax.nn.gelu(seen("top") + seen("wrist") + task[:, None])  # At each step of history.
    errors = counts = jnp.zeros(())
    for name in ACTIONS:
        # False for the other robot's rows, and for actions beyond the episode's ends.
        valid = batch[f"{name}_valid"] & batch["top_valid"][..., None]
        wrong = ((hidden @ params[name]).reshape(batch[name].shape) - batch[name]).reshape(*valid.shape, -1)
        errors, counts = errors + (jnp.square(wrong).mean(-1) * valid).sum(), counts + valid.sum()
    return errors / counts


@jax.jit
def train_step(train: dict, batch: dict[str, jax.Array]) -> tuple[dict, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(train["params"], batch)
    updates, moments = OPTIMIZER.update(gradients, train["moments"])
    return {"params": optax.apply_updates(train["params"], updates), "moments": moments}, loss


def main(args: argparse.Namespace) -> None:
    if args.coordinator:
        jax.distributed.initialize(args.coordinator, args.processes, args.process_id)
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    tokenizer: Any = str.encode
    if args.tokenizer:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(args.tokenizer)
    loader = make_loader(args, tokenizer, NamedSharding(mesh, PartitionSpec("data")))
    state, rng = loader.init(seed=0), np.random.default_rng(0)

    shapes = dict.fromkeys(["top", "wrist", "goal"], (SIDE * SIDE * 3, WIDTH))
    shapes |= {name: (WIDTH, np.prod(loader.spec[name].shape[2:])) for name in ACTIONS}
    shapes["tokens"] = args.vocabulary if args.tokenizer else 256, WIDTH
    params = {name: np.float32(rng.normal(0, 0.1, shape)) for name, shape in shapes.items()}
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
            train, loss = train_step(train, batch)
            print(f"Step {state.step}: loss {float(loss):.5f}")
            if state.step % 500 == 0 or state.step == args.steps:
                manager.save(state.step, args=items(ocp.args.StandardSave))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
for name, fields in ("rlds", BRIDGE), ("lerobot", DROID):
    parser.add_argument(name, type=Path)
    parser.add_argument(
        f"--{name}-fields",
        nargs="+",
        type=lambda pair: pair.split("=", 1),
        default=fields,
        metavar="NAME=FIELD",
        help="the dataset's fields for top, action and text, and for wrist if it has that camera",
    )
parser.add_argument("--checkpoints", type=Path, required=True)
parser.add_argument("--tokenizer", help="a tokenizer.json of --vocabulary ids. By default, each byte is a token")
for name, default in {"steps": 100, "batch-size": 16, "vocabulary": 49152}.items():
    parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
parser.add_argument("--coordinator", metavar="HOST:PORT", help="with --processes and --process-id")
parser.add_argument("--processes", type=int)
parser.add_argument("--process-id", type=int)

if __name__ == "__main__":
    main(parser.parse_args())
