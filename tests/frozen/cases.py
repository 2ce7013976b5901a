"""One loader for each kind of state. `python -m tests.frozen.cases FOLDER` stores what this release makes of them."""

import io
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from nvidia.dali import fn

import jax_loader as jl
from tests.support import numbers, write_photos

RECORDS = [
    {"tokens": np.arange(at % 7) + 10 * at, "text": "é" * at, "meta": {"n": at}, "data": b"\0" * at} for at in range(20)
]


def walk(state):
    key, own = jax.random.split(state["key"])
    return {"n": state["n"], "bits": jax.random.bits(own)}, {"key": key, "n": state["n"] + 1}


def draws(s):
    return {
        "label": s["label"],
        "extra": numbers(7).shuffle()()["x"],
        "draw": fn.random.uniform(values=list(range(1000))),
    }


def loaders(folder):
    documents = jl.read_cache(folder / "cache").select("tokens")
    sources = {
        "small": numbers(11).shuffle(),
        "large": numbers(100_000).split({"a": 0.9, "b": 0.1}, stable=False)["a"][5:].shuffle(),
        "blocks": numbers(1000).shuffle(block=7, seed=3),
        "maps": numbers(30)
        .filter(lambda r: r["x"] % 3)
        .shuffle()
        .random_map(lambda r, rng: r | {"r": rng.bit_generator.random_raw() % 1000}),
        "joined": jl.zip({"a": jl.concat([numbers(4), numbers(7, 50)]).shuffle(), "b": numbers(11).shuffle()}),
        "mix": jl.mix({"a": numbers(5).shuffle(), "b": numbers(3, 50), "c": numbers(4, 90)}, {"a": 5, "b": 3, "c": 2}),
        "sieve": jl.mix({"a": numbers(9).shuffle(), "b": numbers(3, 50)}).filter(lambda r: r["x"] % 2).take(9),
        "from_step": jl.from_step(lambda key: {"key": key, "n": 0}, walk, length=10),
        "jitted": jl.from_step(lambda key: {"key": key, "n": 0}, walk, jit=True),
        "from_iterable": jl.from_iterable(lambda seed: range(seed % 100, seed % 100 + 10)),
        "concat": documents.shuffle().pack(5, window=8),
        "best_fit": documents.shuffle().pack(8, strategy="best_fit", window=8),
        "buckets": documents.shuffle().pad(6, buckets=[3], group=8),
        "tar": jl.read_webdataset(folder / "shard.tar").select("cls").shuffle(),
    }
    photos = jl.read_images(folder / "photos").shuffle().compiled(4, transform=draws)
    return {name: source.compiled(4) for name, source in sources.items()} | {"photos": photos}


def batches(loader, state):
    return [{name: array.tolist() for name, array in batch.items()} for batch, _ in loader.iterate(state, 3)]


def store(folder):
    write_photos(folder / "photos", 5, size=(8, 8))
    jl.from_sequence(RECORDS).cache(folder / "cache", shard_records=12)
    with tarfile.open(folder / "shard.tar", "w:gz") as tar:
        for number in range(9):
            (member := tarfile.TarInfo(f"{number}.cls")).size = 2
            tar.addfile(member, io.BytesIO(b"%2d" % number**2))
    os.environ["JAX_LOADER_CACHE"] = tempfile.mkdtemp()
    jl.read_webdataset(folder / "shard.tar")
    indexes = Path(os.environ["JAX_LOADER_CACHE"]).rglob("*.index")
    shutil.copy(next(file for file in indexes if b"array:starts" in file.read_bytes()), folder / "shard.index")
    running = loaders(folder)
    states = {name: loader.seek(loader.init(2**40 + 7), step=5) for name, loader in running.items()}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", states)
    (folder / "checkpoint/commit_success.txt").write_text("")  # It held an absolute path.
    lines = [f"{json.dumps(name)}: {json.dumps(batches(running[name], state))}" for name, state in states.items()]
    (folder / "batches.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    store(Path(sys.argv[1]).resolve())
