"""Fine-tunes a small transformer on packed conversations, with loss only on what the assistant says.

    python -m examples.finetune CONVERSATIONS MODEL_FOLDER --checkpoints DIR

The folder gives the tokenizer and the chat template. Run it again, on any number of devices, and it carries on.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_loader as jl
from examples.transformer import Transformer


@nnx.jit
def summed_loss(model, batch):
    # The mask is on the token to be predicted. A conversation's first token has nothing before it to predict from.
    counted = batch["loss_mask"][:, 1:] & (batch["positions"][:, 1:] > 0)
    losses = optax.softmax_cross_entropy_with_integer_labels(model(batch)[:, :-1], batch["tokens"][:, 1:])
    return losses.sum(where=counted), counted.sum()


@nnx.jit
def train_step(model, optimizer, batch):
    (loss, count), gradients = nnx.value_and_grad(summed_loss, has_aux=True)(model, batch)
    optimizer.update(model, jax.tree.map(lambda gradient: gradient / jnp.maximum(count, 1), gradients))
    return loss / count


def main(args):
    mesh = Mesh(np.array(jax.devices()[: args.devices]), ("data",))
    conversations = jl.read_manifest(args.conversations).chat(args.model).select("tokens", "loss_mask")
    rows = conversations.shuffle().pack(args.length, strategy="best_fit", overlong="truncate")
    loader = rows.compiled(args.batch_size, sharding=NamedSharding(mesh, PartitionSpec("data")))

    model = Transformer(args.length, args.width, args.depth, nnx.Rngs(0), args.vocabulary)
    optimizer = nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)
    weights, state = jax.device_put(nnx.state((model, optimizer)), NamedSharding(mesh, PartitionSpec())), loader.init()
    with ocp.CheckpointManager(args.checkpoints.resolve()) as manager:
        if manager.latest_step() is not None:
            saved = manager.restore(None, args=ocp.args.StandardRestore({"weights": weights, "data": state}))
            weights, state = saved["weights"], loader.restore(saved["data"])
            print(f"Resumed at step {state.step} on {mesh.size} devices")
        nnx.update((model, optimizer), weights)
        while state.step < args.steps:
            batch, state = loader.step(state)
            loss = train_step(model, optimizer, batch).block_until_ready()
            if state.step % 100 == 0 or state.step == args.steps:
                print(f"Step {state.step}: loss {loss:.5f}; rows {loader.stats().fill:.1%} full", flush=True)
                tree = {"weights": nnx.state((model, optimizer)), "data": state}
                manager.save(state.step, args=ocp.args.StandardSave(tree))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("conversations", help="JSON Lines or a JSON array")
parser.add_argument("model", help="a folder with tokenizer.json and a chat template")
parser.add_argument("--checkpoints", type=Path, required=True)
parser.add_argument("--devices", type=int, help="default: all")
for name, default in {
    "steps": 500,
    "batch-size": 8,
    "length": 512,
    "width": 64,
    "depth": 2,
    "vocabulary": 49152,
}.items():
    parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")

if __name__ == "__main__":
    main(parser.parse_args())
