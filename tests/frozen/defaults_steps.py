"""Steps whose defaults gave other streams in the second release. It wrote the JSON beside this module.

Never write that again: `python -m tests.frozen.defaults_steps` is kept only to show how it was made.
"""

import json
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import zarr

import jax_loader as jl
from tests.frozen.defaults_files import batches_from, checksum

STORED = Path(__file__).with_suffix(".json")
SHARES = {"train": 0.7, "test": 0.3}


def keyed(first=0):
    return jl.from_arrays({"x": first + np.arange(40), "key": np.arange(40) // 4})


def steps():
    return jl.from_sequence([{"x": 10 * at + np.arange(4)} for at in range(9)]).explode("x")


def texts():
    return jl.from_sequence([{"text": "ab" * at} for at in range(12)]).tokenize(lambda it: list(it.encode()), eos=2)


def labelled():
    return jl.from_sequence([{"labels": [at] * (1 + at % 3)} for at in range(12)])


def table(folder, name, labels):
    (folder / name).write_text("label\n" + "\n".join(labels * 3))
    return jl.read_manifest(folder / name, label="label")


def calls(at):
    """By name: a function that makes the source, and passes its arguments to the step in question."""

    def tables():
        return table(at, "a.csv", ["cat", "dog"]), table(at, "b.csv", ["dog", "fox"])

    def chunked():
        return jl.from_arrays({"x": zarr.create_array({}, data=np.arange(100), chunks=(4,))})

    return {
        "split": lambda **more: keyed().split(SHARES, **more)["train"],
        "stable split": lambda **more: keyed().split(SHARES, **{"stable": True} | more)["train"],
        "split by": lambda **more: keyed().split(SHARES, by="key", **more)["train"],
        "split by, train first": lambda **more: keyed().split({"train": 0.7, "val": 0.3}, by="key", **more)["train"],
        "stratified": lambda **more: keyed().split(SHARES, stratify="key", **more)["train"],
        "split of steps": lambda **more: steps().split(SHARES, **more)["train"],
        "split of steps by position": lambda **more: steps().split(SHARES, **{"stable": False} | more)["train"],
        "split of windows": lambda **more: keyed().window(3).split(SHARES, **more)["train"],
        "windows of steps": lambda **more: steps().window(2, **more),
        "windows by episode": lambda **more: steps().window(2, by="parent", **more),
        "windows over gaps": lambda **more: keyed().filter(lambda row: row["x"] % 5).window(2, **more),
        "mixed groups": lambda **more: jl.mix({it: keyed(ord(it)).shuffle().group("key", 2, **more) for it in "ab"}),
        "shuffled groups": lambda **more: keyed().group("key", 2, **more).shuffle(),
        "rare groups": lambda **more: keyed()[1:].shuffle().group("key", 4, **more),
        "concat of classes": lambda **more: jl.concat(tables(), **more).shuffle(),
        "mix of classes": lambda **more: jl.mix(dict(zip("ab", tables(), strict=True)), **more),
        "zipped packs": lambda **more: jl.zip({it: texts().pack(8) for it in "ab"}, **more),
        "chunks": lambda **more: chunked().shuffle(**more),
        "padded labels": lambda **more: labelled().pad(4, **more),
        "packed labels": lambda **more: labelled().pack(4, strategy="best_fit", **more),
        "cut by pad": lambda **more: texts().pad(4, truncate=True, **more),
        "cut by pack": lambda **more: texts().pack(4, strategy="best_fit", overlong="truncate", **more),
        "packed whole": lambda **more: texts().pack(24, strategy="best_fit", **more),
    }


def loader_of(source):
    return source.map(checksum).compiled(2, prefetch=0)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    lines = []
    for case, make in calls(Path(tempfile.mkdtemp())).items():
        with loader_of(make()) as opened:
            start = opened.seek(opened.init(7), step=1)
            run = {"state": [it.tolist() for it in jax.tree.leaves(start)], "batches": batches_from(opened, start)}
        lines.append(f"{json.dumps(case)}: {json.dumps(run)}")
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
