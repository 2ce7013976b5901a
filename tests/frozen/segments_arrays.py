"""Speech manifests as the second release read them. It wrote the JSON beside this module.

Never write that again: `python -m tests.frozen.segments_arrays` is kept only to show how it was made.
"""

import json
import tempfile
import wave
from pathlib import Path

import jax

import jax_loader as jl
from tests.frozen.defaults_files import batches_from, loader_of

STORED = Path(__file__).with_suffix(".json")
TABLES = {
    "offsets": "audio,offset,duration\na.wav,0,0.5\na.wav,0.5,0.5\na.wav,1,0.5\n",
    "short durations": "audio,duration\na.wav,0.5\na.wav,1.5\na.wav,2\n",
    "whole durations": "audio,duration\na.wav,2\na.wav,1.99\na.wav,2.01\n",
}


def source_of(folder, name, **more):
    with wave.open(str(folder / "a.wav"), "w") as file:
        file.setparams((1, 2, 1000, 0, "NONE", ""))
        file.writeframes(bytes(range(250)) * 16)
    (folder / "a.csv").write_text(TABLES[name])
    return jl.read_manifest(folder / "a.csv", files=["audio"], **more)


if __name__ == "__main__":
    lines = []
    for case in TABLES:
        with loader_of(source_of(Path(tempfile.mkdtemp()), case)) as opened:
            start = opened.seek(opened.init(7), step=1)
            run = {"state": [it.tolist() for it in jax.tree.leaves(start)], "batches": batches_from(opened, start)}
        lines.append(f"{json.dumps(case)}: {json.dumps(run)}")
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
