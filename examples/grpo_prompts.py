"""The data side of GRPO: groups of one prompt, its answer beside it as text, and solved prompts left out.

    python -m examples.grpo_prompts QUESTIONS MODEL_FOLDER --checkpoints DIR

Each record has a `question` and an `answer`. The folder gives the tokenizer and the chat template. The policy is a
small transformer that answers with one digit; put your own model and sampler in its place. Run it again to carry on.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import jax_loader as jl
from examples.transformer import Transformer


def prompt_loader(questions, solved, args):
    prompts = questions.chat(args.model, field="question", prompt_only=True).select("tokens", "answer")
    groups = prompts.shuffle().exclude(solved).repeat_each(args.group).pad(args.length, fields=["tokens"], side="left")
    # Text cannot go to a device, so the answer stays here, with each row's record number.
    return groups.compiled(args.prompts * args.group, host=["answer", "origin"])


def digit_logits(model, tokens, lengths):
    real = jnp.arange(tokens.shape[1])[::-1] < lengths[:, None]
    rows = {"tokens": tokens, "segment_ids": real, "positions": jnp.maximum(real.cumsum(1) - 1, 0)}
    return model(rows)[:, -1, :10]  # With padding on the left, every prompt ends in the last column.


@nnx.jit
def sample(model, tokens, lengths, key):
    return jax.random.categorical(key, digit_logits(model, tokens, lengths))


@nnx.jit
def update(model, optimizer, tokens, lengths, digits, rewards):
    """`rewards` has a row for each prompt, and a column for each of its generations."""
    advantages = ((rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)).ravel()

    def loss(model):
        losses = optax.softmax_cross_entropy_with_integer_labels(digit_logits(model, tokens, lengths), digits)
        return (advantages * losses).mean()

    optimizer.update(model, nnx.grad(loss)(model))


def main(args):
    questions = jl.read_manifest(args.questions)
    model = Transformer(args.length, args.width, 1, nnx.Rngs(0), args.vocabulary)
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    # The loader's state does not hold the excluded records, so they are saved beside it.
    solved, state = np.zeros(len(questions), bool), None
    with ocp.CheckpointManager(args.checkpoints.resolve()) as manager:
        if manager.latest_step() is not None:
            weights = ocp.args.StandardRestore(nnx.state((model, optimizer)))
            plain = {"solved": ocp.args.JsonRestore(), "data": ocp.args.StandardRestore()}
            saved = manager.restore(None, args=ocp.args.Composite(weights=weights, **plain))
            nnx.update((model, optimizer), saved.weights)
            solved[saved.solved], state = True, saved.data
        for round_ in range(manager.latest_step() or 0, args.rounds):
            if solved.all():
                break
            with prompt_loader(questions, solved.copy(), args) as loader:
                start, total = loader.init() if state is None else loader.restore(state), 0.0
                for batch, state in loader.iterate(start, args.steps):
                    inputs = batch["tokens"], batch["tokens_length"]
                    digits = sample(model, *inputs, jax.random.key(state.step))
                    right = [
                        str(digit) == str(own) for digit, own in zip(digits.tolist(), batch["answer"], strict=True)
                    ]
                    rewards = np.array(right, np.float32).reshape(args.prompts, args.group)
                    update(model, optimizer, *inputs, digits, rewards)
                    # A group that is all right has no advantage, so its prompt teaches nothing more.
                    records = np.array([origin.index for origin in batch["origin"][:: args.group]])
                    solved[records[rewards.all(1)]] = True
                    total += rewards.mean()
            print(f"Step {state.step}: reward {total / args.steps:.4f}; {solved.sum()} of {len(solved)} prompts solved")
            items = ocp.args.Composite(
                weights=ocp.args.StandardSave(nnx.state((model, optimizer))),
                solved=ocp.args.JsonSave(np.flatnonzero(solved).tolist()),
                data=ocp.args.StandardSave(state),
            )
            manager.save(round_ + 1, args=items)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("questions", help="JSON Lines, a JSON array or CSV")
parser.add_argument("model", help="a folder with tokenizer.json and a chat template")
parser.add_argument("--checkpoints", type=Path, required=True)
for name, default, meaning in [
    ("rounds", 10, "solved prompts are left out, and a checkpoint is saved, after each"),
    ("steps", 50, "in a round"),
    ("prompts", 4, "in a batch"),
    ("group", 8, "generations for each prompt"),
    ("length", 128, "of a padded prompt"),
    ("width", 32, "of the model"),
    ("vocabulary", 49152, "of the tokenizer"),
]:
    parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} (default: %(default)s)")

if __name__ == "__main__":
    main(parser.parse_args())
