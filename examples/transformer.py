"""A small byte-level language model on a mixture of two text sources, packed, with its sequences sharded.

    python examples/transformer.py FIRST.txt SECOND.txt --checkpoints DIR

Each line is a document. Run it again to carry on, with another --share if you like: nothing is repeated or skipped.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_loader as jl

Batch = dict[str, jax.Array]
END = 256  # After the 256 bytes.


class Layer(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attention_norm, self.mlp_norm = nnx.RMSNorm(width, rngs=rngs), nnx.RMSNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, length: int, width: int, depth: int, rngs: nnx.Rngs, vocabulary: int = END + 1) -> None:
        self.tokens, self.positions = nnx.Embed(vocabulary, width, rngs=rngs), nnx.Embed(length, width, rngs=rngs)
        self.layers = nnx.List([Layer(width, rngs) for _ in range(depth)])
        self.norm = nnx.RMSNorm(width, rngs=rngs)

    def __call__(self, batch: Batch) -> jax.Array:
        # Block-diagonal and causal: a token sees only the earlier tokens of its own document.
        segments = batch["segment_ids"]
        mask = jnp.tril(segments[:, :, None] == segments[:, None, :])[:, None]
        x = self.tokens(batch["tokens"]) + self.positions(batch["positions"])
        for layer in self.layers:
            x = layer(x, mask)
        return self.tokens.attend(self.norm(x))


@nnx.jit
def train_step(model: Transformer, optimizer: nnx.Optimizer, batch: Batch) -> jax.Array:
    segments = batch["segment_ids"]
    has_target = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)

    def loss_of(model: Transformer) -> jax.Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(model(batch)[:, :-1], batch["tokens"][:, 1:])
        return losses.mean(where=has_target)

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def packed(path: Path, length: int) -> jl.Source:
    return jl.read_text(path, skip_blank=True).shuffle().tokenize(str.encode, eos=END).pack(length)


def main(args: argparse.Namespace) -> None:
    ways = math.gcd(jax.device_count(), 2)
    mesh = jax.make_mesh((jax.device_count() // ways, ways), ("data", "sequence"), (AxisType.Auto,) * 2)
    sharding = NamedSharding(mesh, PartitionSpec("data", "sequence"))

    # Mixing after packing makes the weights shares of the tokens.
    sources = {"first": packed(args.first, args.length), "second": packed(args.second, args.length)}
    loader = jl.mix(sources, {"first": args.share, "second": 1 - args.share}).compiled(
        args.batch_size, sharding=sharding
    )
    state = loader.init(seed=0)

    @nnx.jit
    def create() -> tuple[Transformer, nnx.Optimizer]:
        model = Transformer(args.length, args.width, args.depth, nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)

    with jax.set_mesh(mesh):
        model, optimizer = create()

    def items(action: type) -> ocp.args.Composite:
        return ocp.args.Composite(
            model=action(nnx.state(model)), optimizer=action(nnx.state(optimizer)), data=action(state)
        )

    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(args.checkpoints.resolve(), options=options) as manager:
        if manager.latest_step() is not None:
            restored = manager.restore(None, args=items(ocp.args.StandardRestore))
            nnx.update(model, restored.model)
            nnx.update(optimizer, restored.optimizer)
            state = loader.restore(restored.data)
            print(f"Resumed at step {state.step}")
        loader.check_hosts(state)
        while state.step < args.steps:
            batch, state = loader.step(state)
            loss = train_step(model, optimizer, batch).block_until_ready()
            if state.step % 100 == 0 or state.step == args.steps:
                print(f"Step {state.step}: loss {loss:.6f}", flush=True)
                manager.save(state.step, args=items(ocp.args.StandardSave))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=Path)
    parser.add_argument("second", type=Path)
    parser.add_argument("--checkpoints", type=Path, required=True)
    parser.add_argument("--share", type=float, default=0.7, help="the first source's (default: %(default)s)")
    for name, default in {"steps": 500, "batch-size": 16, "length": 128, "width": 64, "depth": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    main(parser.parse_args())
