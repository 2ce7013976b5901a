"""Fine-tunes a small vision-language model on packed conversations with images.

    python -m examples.vision_language CONVERSATIONS MODEL_FOLDER --checkpoints DIR

Each line has `messages`, and a list of paths in `images`. The folder gives the tokenizer and the chat template, such as
SmolVLM's. Run it again, and it carries on.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import nnx

import jax_loader as jl
from examples.transformer import Layer, Transformer


def patch_places(grid, count):
    """For each of a row's `count` patches: its image's number, and its row and column in that image."""
    sizes = grid.prod(1)
    image = jnp.searchsorted(sizes.cumsum(), jnp.arange(count), side="right")  # Padding comes after the last image.
    within = jnp.arange(count) - jnp.append(0, sizes.cumsum())[image]
    return image, *jnp.divmod(within, grid[:, 1].take(image, mode="clip").clip(1))


class VisionLanguageModel(nnx.Module):
    def __init__(self, language, patch_size, max_patches, placeholder, rngs):
        width = language.tokens.features
        self.language, self.placeholder = language, placeholder
        self.embed, self.encoder = nnx.Linear(3 * patch_size**2, width, rngs=rngs), Layer(width, rngs)
        self.rows, self.columns = (nnx.Embed(max_patches, width, rngs=rngs) for _ in range(2))

    def see(self, patches, grid):
        """A patch attends only to the others of its own image."""
        image, row, column = jax.vmap(patch_places, (0, None))(grid, patches.shape[1])
        last = self.rows.num_embeddings - 1
        x = self.embed(patches) + self.rows(row.clip(max=last)) + self.columns(column.clip(max=last))
        return self.encoder(x, (image[:, :, None] == image[:, None, :])[:, None])

    def __call__(self, batch):
        # A row's n-th placeholder stands for its n-th patch.
        shows = batch["tokens"] == self.placeholder
        seen = jnp.take_along_axis(
            self.see(batch["patches"], batch["grid"]), (shows.cumsum(1) - 1).clip(0)[..., None], 1
        )
        x = jnp.where(shows[..., None], seen, self.language.tokens(batch["tokens"]))
        x += self.language.positions(batch["tokens_positions"])
        segments = batch["tokens_segment_ids"]
        for layer in self.language.layers:
            x = layer(x, jnp.tril(segments[:, :, None] == segments[:, None, :])[:, None])
        return self.language.tokens.attend(self.language.norm(x))


@nnx.jit
def summed_loss(model, batch):
    losses = optax.softmax_cross_entropy_with_integer_labels(model(batch), batch["targets"])
    return losses.sum(where=batch["loss_mask"]), batch["loss_mask"].sum()


@nnx.jit
def train_step(model, optimizer, batch):
    (loss, count), gradients = nnx.value_and_grad(summed_loss, has_aux=True)(model, batch)
    optimizer.update(model, jax.tree.map(lambda gradient: gradient / jnp.maximum(count, 1), gradients))
    return loss / count


def main(args):
    patches = jl.vision.patches(args.patch_size, max_patches=args.max_patches)
    conversations = jl.read_manifest(args.conversations, files="images").shuffle().chat(args.model, patches=patches)
    budgets = {"tokens": args.length, "patches": args.patches}
    rows = conversations.select("tokens", "loss_mask", "patches", "grid").pack(
        budgets, overlong="truncate", targets=True
    )
    loader = rows.compiled(args.batch_size)

    language = Transformer(args.length, args.width, args.depth, rngs := nnx.Rngs(0), args.vocabulary)
    model = VisionLanguageModel(language, args.patch_size, args.max_patches, args.placeholder, rngs)
    optimizer, state = nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param), loader.init()
    with ocp.CheckpointManager(args.checkpoints.resolve()) as manager:
        if manager.latest_step() is not None:
            tree = {"weights": nnx.state((model, optimizer)), "data": state}
            saved = manager.restore(None, args=ocp.args.StandardRestore(tree))
            nnx.update((model, optimizer), saved["weights"])
            state = loader.restore(saved["data"])
            print(f"Resumed at step {state.step}")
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
parser.add_argument("--placeholder", type=int, default=49190, help="the image token's id (default: SmolVLM's)")
ROWS = {"steps": 500, "batch-size": 4, "length": 512, "patches": 384, "patch-size": 16, "max-patches": 64}
for name, default in (ROWS | {"width": 64, "depth": 2, "vocabulary": 49280}).items():
    parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")

if __name__ == "__main__":
    main(parser.parse_args())
