"""Each reader of shards keeps its place when one is added at the end."""

import json

import h5py
import numpy as np
import pytest

import jax_loader as jl
from tests.formats.test_corpora import READERS, WRITERS


def write_hdf5(path, numbers):
    with h5py.File(path, "w") as file:
        file["x"] = np.array(numbers)


def write_linked(path, numbers):
    for number in numbers:
        (path.parent / f"{number}.raw").write_bytes(b"%d" % number)
    path.write_text("".join(json.dumps({"file": f"{number}.raw"}) + "\n" for number in numbers))


FORMATS = {kind: (WRITERS[kind], READERS[kind]) for kind in READERS} | {
    "h5": (write_hdf5, jl.read_hdf5),
    "ndjson": (write_linked, lambda folder: jl.read_manifest(folder / "*.ndjson", files=["file"])),
}


@pytest.mark.parametrize("block", [None, "auto"])
@pytest.mark.parametrize("kind", FORMATS)
def test_no_record_is_repeated_or_lost(tmp_path, kind, block):
    (write, read), state, seen = FORMATS[kind], None, []
    for shards, steps in ((0, 1), 2), ((2,), 5):
        for at in shards:
            write(tmp_path / f"{at}.{kind}", range(10 * at, 10 * at + 10))
        loader = read(tmp_path).shuffle(block=block).map(lambda _: {"one": 1}).compiled(4, prefetch=0)
        state = loader.init() if state is None else loader.restore(state, allow_changed=True)
        for _ in range(steps):
            seen += [origin.index for origin in loader.origins(state)]
            state = loader.step(state)[1]
    assert len(set(seen)) == len(seen) == 28
    assert state.epoch == 0
