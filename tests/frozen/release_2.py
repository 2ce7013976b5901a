"""The orders and states of the sources that came after the first release, their published indexes, and a stored pass.

`python -m tests.frozen.release_2` wrote `release_2/`.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import fsspec
import numpy as np

import jax_loader as jl
from jax_loader._storage.index import publishing
from scripts import write_api
from tests.chats import DATE, write_conversations
from tests.formats.hub_files import DATA
from tests.frozen import release_1
from tests.frozen.release_1 import numbers

STORED = Path(__file__).with_suffix("")
PUBLISHED = ("webdataset", "tfrecord", "array_record", "parquet", "arrow", "json lines", "numpy", "text", "megatron")


def keyed():
    return jl.from_arrays({"x": np.arange(40), "key": np.arange(40) // 7})


def documents():
    return jl.from_sequence([{"tokens": np.arange(at % 7) + 10 * at, "more": [at] * (at % 3)} for at in range(30)])


def conversations():
    return jl.read_manifest(STORED / "chat/chat.jsonl").chat(STORED / "chat", date=DATE)


def with_a_pass(at):
    return release_1.readers(at)["json lines"]().sample(balance="kind").select("kind")


def sources():
    shares = {"a": 0.7, "b": 0.3}
    return {
        "stripes": lambda: numbers(301).shuffle(block=8, stripes=2, batch_size=4),
        "indices": lambda: numbers(9)[[3, 3, -1, 0, 5]].shuffle(),
        "stable split": lambda: numbers(40).split(shares, stable="origin")["a"],
        "split by": lambda: keyed().split(shares, by="key", stable=False)["a"],
        "stratified": lambda: keyed().split(shares, stratify="key", stable=False)["a"],
        "sample": lambda: numbers(5).sample([1, 0, 3, 2, 1]),
        "balance": lambda: keyed().sample(balance="key"),
        "explode": lambda: documents().select("tokens").explode("tokens").shuffle(),
        "window": lambda: keyed().window({"x": [-1, 2]}, by="key", stride=2).shuffle(),
        "window with edges": lambda: keyed().window({"x": [-1, 2]}, by="key", edge="repeat").shuffle(),
        "group": lambda: keyed().shuffle().group("key", 2),
        "group with repeats": lambda: keyed().shuffle().group("key", 4, remainder="repeat"),
        "many children": lambda: jl.mix({f"{at}": numbers(3 + at, 100 * at).shuffle() for at in range(40)}),
        "budgets": lambda: documents().shuffle().pack({"tokens": 8, "more": 3}, max_segments=3, window=8),
        "shuffled rows": lambda: documents().select("tokens").pack(5, bos=1, window=8).shuffle(),
        "left padding": lambda: documents().shuffle().pad(6, side="left"),
        "chat": lambda: conversations().shuffle().pack(64, strategy="best_fit", window=8),
        "chunks": lambda: jl.read_zarr(STORED / "rows.zarr").shuffle(),
        "tfds": lambda: jl.read_tfds(DATA / "tfds/tfrecord/zoo", "train").select("label").shuffle(),
        "huggingface": lambda: jl.read_huggingface(DATA / "hub/pushed", "train").select("label").shuffle(),
    }


def store():
    import zarr

    STORED.mkdir()
    write_conversations(STORED / "chat", 20)
    zarr.create_group(STORED / "rows.zarr").create_array("x", data=np.arange(100), chunks=(8,), shards=(104,))
    runs = [f"{json.dumps(name)}: {json.dumps(release_1.run(own().compiled(4)))}" for name, own in sources().items()]
    (STORED / "runs.json").write_text("{\n" + ",\n".join(runs) + "\n}\n")
    names = (write_api.signature(*entry) + "\n" for entry in write_api.public())
    released = (STORED.parent / "public_names.txt").read_text().splitlines(keepends=True)
    (STORED / "public_names.txt").write_text("".join(name for name in names if name not in released))

    os.environ["JAX_LOADER_CACHE"] = cache = tempfile.mkdtemp()
    at = release_1.in_memory(release_1.STORED / "data")
    with publishing():
        for name in PUBLISHED:
            release_1.readers(at)[name]()
    memory = fsspec.filesystem("memory")
    for path in memory.glob(f"{at}/**/.jax_loader/*.index"):
        (file := STORED / "published" / path.partition("/data/")[2]).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(memory.cat(path))
    release_1.run(with_a_pass(at).compiled(4))
    shutil.copytree(Path(cache, "passes"), STORED / "passes", ignore=shutil.ignore_patterns("*.lock"))


if __name__ == "__main__":
    store()
