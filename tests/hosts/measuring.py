"""One process of the job in test_measuring.py, and the corpus that it reads."""

import argparse
import json
import os
from pathlib import Path

import jax
import numpy as np
import tokenizers

import jax_loader as jl

WINDOW, BATCH, STEPS = 32, 24, 40
_WORDS = ["a", "b", "c,", "d"]


def write_corpus(folder, shards, documents):
    rng = np.random.default_rng(0)
    for name in "ab":
        (folder / name).mkdir()
        for shard in range(shards):
            texts = (" ".join(rng.choice(_WORDS, size)) for size in rng.integers(0, 20, documents))
            (folder / name / f"{shard}.jsonl").write_text("".join(json.dumps({"text": it}) + "\n" for it in texts))
    vocabulary = {word: at for at, word in enumerate(["?", "<end>", "<start>", *_WORDS])}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    settings = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    return folder


def tokenizer_of(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def packed(folder, window=WINDOW, weights=None, **shuffling):
    sources = {name: jl.read_manifest(folder / name).shuffle(**shuffling) for name in "ab"}
    return jl.mix(sources, weights or {"a": 2, "b": 1}).tokenize(tokenizer_of(folder), eos=1).pack(32, window=window)


def report(source, **options):
    """This host's rows, and the share of the documents passed that it tokenised."""
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "data"), jax.P("data"))
    with source.compiled(BATCH, sharding=sharding, **options) as loader:
        rows, state = [], loader.init()
        for _ in range(STEPS):
            batch, state = loader.step(state)
            rows.append(np.asarray(batch["tokens"].addressable_data(0)).tolist())
            batch["tokens"].sum().block_until_ready()  # A collective, as in a training step.
        tokenised = loader._compiled.totals.meter.totals()["tokenize"][0]
        return {"rows": rows, "share": tokenised / sum(it.records for it in loader.progress(state).values())}


RUNS = {
    "shared": lambda folder: packed(folder / "plain"),
    "shared, with no prefetch": lambda folder: packed(folder / "plain", window=WINDOW + 1),
    "striped": lambda folder: packed(folder / "plain", block="auto", stripes=3, batch_size=BATCH),
    "published": lambda folder: packed(folder / "published"),
    "not shared": lambda folder: packed(folder / "plain"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--coordinator", required=True)
    for option in "--processes", "--process-id":
        parser.add_argument(option, type=int)
    args = parser.parse_args()
    jax.distributed.initialize(
        args.coordinator, args.processes, args.process_id, coordinator_bind_address=args.coordinator
    )
    reports = {}
    for name, source in RUNS.items():
        os.environ["JAX_LOADER_CACHE"] = str(args.folder / f"cache{args.process_id if name == 'not shared' else ''}")
        reports[name] = report(source(args.folder), prefetch=0 if "no prefetch" in name else 2)
    (args.folder / f"{args.process_id}.json").write_text(json.dumps(reports))
