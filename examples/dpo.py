"""Direct preference optimisation of a small transformer, on pairs of a chosen and a rejected answer.

    python -m examples.dpo PAIRS MODEL_FOLDER --checkpoints DIR

The folder gives the tokenizer and the chat template. Run it again, and it carries on.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import nnx

import jax_loader as jl
from examples.transformer import Transformer


def log_likelihood(model, batch, side):
    """Of each row's completion. The prompt is padded on the left and the completion on the right, so the two meet."""
    width = batch["prompt"].shape[1]
    tokens = jnp.concatenate([batch["prompt"], batch[side]], axis=1)
    places = jnp.arange(tokens.shape[1]) - width  # The completion starts at 0.
    positions = places + batch["prompt_length"][:, None]
    real = (positions >= 0) & (places < batch[f"{side}_length"][:, None])
    logits = model({"tokens": tokens, "segment_ids": real, "positions": positions.clip(0)})
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, width - 1 : -1], batch[side])
    return -losses.sum(1, where=real[:, width:])


@nnx.jit
def train_step(model, reference, optimizer, batch, beta):
    def preference(by):
        return log_likelihood(by, batch, "chosen") - log_likelihood(by, batch, "rejected")

    before = preference(reference)
    loss, gradients = nnx.value_and_grad(lambda it: -jax.nn.log_sigmoid(beta * (preference(it) - before)).mean())(model)
    optimizer.update(model, gradients)
    return loss


def padded_pairs(records, tokenizer, prompt, completion):
    pairs = records.preferences(tokenizer, max_prompt=prompt, max_completion=completion)
    pairs = pairs.select("prompt", "chosen", "rejected")
    return pairs.pad(prompt, fields="prompt", side="left").pad(completion, fields=["chosen", "rejected"])


def main(args):
    records = jl.read_manifest(args.pairs).shuffle()
    loader = padded_pairs(records, args.model, args.prompt, args.completion).compiled(args.batch_size)

    # Both would start from a fine-tuned model's weights.
    reference = Transformer(args.prompt + args.completion, args.width, args.depth, nnx.Rngs(0), args.vocabulary)
    optimizer = nnx.Optimizer(model := nnx.clone(reference), optax.adamw(1e-3), wrt=nnx.Param)
    state = loader.init()
    with ocp.CheckpointManager(args.checkpoints.resolve()) as manager:
        if manager.latest_step() is not None:
            tree = {"weights": nnx.state((model, optimizer)), "data": state}
            saved = manager.restore(None, args=ocp.args.StandardRestore(tree))
            nnx.update((model, optimizer), saved["weights"])
            state = loader.restore(saved["data"])
            print(f"Resumed at step {state.step}")
        while state.step < args.steps:
            batch, state = loader.step(state)
            loss = train_step(model, reference, optimizer, batch, args.beta).block_until_ready()
            if state.step % 100 == 0 or state.step == args.steps:
                print(f"Step {state.step}: loss {loss:.5f}", flush=True)
                tree = {"weights": nnx.state((model, optimizer)), "data": state}
                manager.save(state.step, args=ocp.args.StandardSave(tree))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("pairs", help="JSON Lines or a JSON array")
parser.add_argument("model", help="a folder with tokenizer.json and a chat template")
parser.add_argument("--checkpoints", type=Path, required=True)
parser.add_argument("--beta", type=float, default=0.1, help="default: %(default)s")
SIZES = {"steps": 500, "batch-size": 8, "prompt": 128, "completion": 128, "width": 64, "depth": 2, "vocabulary": 49152}
for name, default in SIZES.items():
    parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")

if __name__ == "__main__":
    main(parser.parse_args())
