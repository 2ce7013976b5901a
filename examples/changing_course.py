"""The data side of a pre-training run that changes course, and keeps its place through every change.

    python examples/changing_course.py WEB.txt CODE.txt --checkpoints DIR
    python examples/changing_course.py WEB.txt CODE.txt --checkpoints DIR --length 256
    python examples/changing_course.py WEB.txt CODE.txt --checkpoints DIR --length 256 --code-share 0.3
    python examples/changing_course.py WEB.txt CODE.txt --checkpoints DIR --length 256 --code-share 0.3 --pull 17

Each line of a file is a document. Kill a run whenever you like, and start the next: no token comes twice in an epoch.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

import jax_loader as jl

END = 256  # After the 256 bytes.


def make_loader(args: argparse.Namespace) -> jl.Loader:
    documents = jl.read_text(args.web).shuffle().exclude(args.pull)
    if args.code_share:
        sources = {"web": documents, "code": jl.read_text(args.code).shuffle()}
        documents = jl.mix(sources, {"web": 1 - args.code_share, "code": args.code_share})
    return documents.tokenize(str.encode, eos=END).pack(args.length).compiled(args.batch_size)


@jax.jit
def train_step(counts: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    """The model is the simplest there is: how often each byte follows each other."""
    tokens, segments = batch["tokens"], batch["segment_ids"]
    in_one_document = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    return counts.at[tokens[:, :-1], tokens[:, 1:]].add(in_one_document)


def main(args: argparse.Namespace) -> None:
    loader = make_loader(args)
    counts, state = np.zeros((END + 1, END + 1), np.int32), loader.init(seed=0)
    with ocp.CheckpointManager(
        args.checkpoints.resolve(), options=ocp.CheckpointManagerOptions(max_to_keep=2)
    ) as manager:
        if manager.latest_step() is not None:
            saved = manager.restore(None, args=ocp.args.StandardRestore({"counts": counts, "data": state}))
            counts, state = saved["counts"], loader.restore(saved["data"], allow_changed=True)
            print(f"Resumed at step {state.step}", flush=True)
        while state.step < args.steps:
            if args.log:
                for row in loader.origins(state):
                    for origin in row:
                        print(f"Step {state.step} has tokens {origin.span} of {origin.key}")
            batch, state = loader.step(state)
            counts = train_step(counts, batch)
            if state.step % args.save_every == 0:
                manager.save(state.step, args=ocp.args.StandardSave({"counts": counts, "data": state}))
                manager.wait_until_finished()
                shares = ", ".join(f"{name} at {it.epochs:.3f} epochs" for name, it in loader.progress(state).items())
                print(f"Saved step {state.step}: {shares}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("web", type=Path)
    parser.add_argument("code", type=Path)
    parser.add_argument("--checkpoints", type=Path, required=True)
    parser.add_argument("--code-share", type=float, default=0, help="of the documents (default: none)")
    parser.add_argument("--pull", type=int, nargs="*", default=[], help="lines of WEB to leave out, from 0")
    parser.add_argument("--log", action="store_true", help="print which tokens each step has")
    for name, default in {"steps": 10_000, "batch-size": 8, "length": 128, "save-every": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    main(parser.parse_args())
