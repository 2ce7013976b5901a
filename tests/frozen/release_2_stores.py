"""The caches, stored passes and local indexes of the second release.

`python -m tests.frozen.release_2_stores` wrote `release_2_stores/` with that release on the path.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

import jax_loader as jl
from tests.frozen import release_1

STORED = Path(__file__).with_suffix("")
DATA = release_1.STORED / "data"
LIMIT = 9


def clipped(record):
    return {"x": min(int(record["x"]), LIMIT), "half": record["x"] / 2}


def is_odd(record):
    return record["x"] % 2


def caches(at):
    """Each takes the cache's folder."""
    read = release_1.readers(at)
    return {
        "plain": lambda folder: read["parquet"]().cache(folder, shard_records=8),
        "mapped": lambda folder: read["numpy"]().map(clipped).cache(folder),
        "photos": lambda folder: read["images"]().cache(folder, min_side=16),
        "packed": lambda folder: read["megatron"]().pack(6).cache(folder, version=3),
        "stream": lambda folder: jl.from_iterable(lambda _: ({"x": n} for n in range(11))).cache(folder),
    }


def passes(at):
    read = release_1.readers(at)
    return {
        "balance": lambda: read["numpy"]().sample(balance="x").select("x"),
        "explode": lambda: read["parquet"]().explode("ids"),
        "filter": lambda: read["numpy"]().filter(is_odd, version=1).select("x"),
        "arrays": lambda: jl.from_arrays({"x": np.arange(30) // 4}).sample(balance="x", version="a"),
    }


def on_disk(folder):
    """A local file with a fixed modification time."""
    os.utime(path := shutil.copy(DATA / "text/9.txt", folder), (1e9, 1e9))
    return path


def store():
    def into(name, part, work):
        os.environ["JAX_LOADER_CACHE"] = cache = tempfile.mkdtemp()
        work()
        shutil.copytree(Path(cache, part), STORED / name, ignore=shutil.ignore_patterns("*.lock"))

    at = release_1.in_memory(DATA)
    into("indexes", "indexes", lambda: [opened() for opened in release_1.readers(at).values()])
    into("on_disk", "indexes", lambda: jl.read_text(on_disk(tempfile.mkdtemp())))
    into("passes", "passes", lambda: [release_1.run(source().compiled(4)) for source in passes(at).values()])
    runs = {name: source().compiled(4) for name, source in passes(at).items()}
    for name, cached in caches(at).items():
        runs[name] = cached(STORED / "caches" / name).shuffle().map(release_1.sizes).compiled(4)
    lines = [f"{json.dumps(name)}: {json.dumps(release_1.run(loader))}" for name, loader in runs.items()]
    (STORED / "runs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    store()
