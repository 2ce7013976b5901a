"""Windows over several files, which the second release ran from one file into the next. It wrote the JSON beside this.

Never write that again: `python -m tests.frozen.sequences_files` is kept only to show how it was made.
"""

import json
import tempfile
from pathlib import Path

import jax
import numpy as np

import jax_loader as jl
from tests.frozen.defaults_files import batches_from, loader_of

STORED = Path(__file__).with_suffix(".json")


def sources(folder):
    """Each has 0, 1 and 2 in one file, and 10, 11 and 12 in another."""
    for name, values in {"a": np.uint16([0, 1, 2]), "b": np.uint16([10, 11, 12])}.items():
        np.save(folder / f"{name}.npy", values)
        values.tofile(folder / f"{name}.bin")
        (folder / f"{name}.txt").write_text("".join(f"{value}\n" for value in values))
        (folder / f"{name}.csv").write_text("x\n" + "".join(f"{value}\n" for value in values))
    return {
        "numpy": jl.read_numpy(folder / "*.npy"),
        "tokens": jl.read_tokens(folder / "*.bin", 1, dtype="uint16"),
        "text": jl.read_text(folder / "*.txt"),
        "manifest": jl.read_manifest(folder / "*.csv"),
    }


if __name__ == "__main__":
    lines = []
    for case, source in sources(Path(tempfile.mkdtemp())).items():
        with loader_of(source.window(2)) as opened:
            start = opened.seek(opened.init(7), step=1)
            run = {"state": [it.tolist() for it in jax.tree.leaves(start)], "batches": batches_from(opened, start)}
        lines.append(f"{json.dumps(case)}: {json.dumps(run)}")
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
