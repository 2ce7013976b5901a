"""Windows stay inside their file, and a state from before that resumes with `cross_boundaries=True`."""

import json

import numpy as np
import pytest

import jax_loader as jl
from tests.frozen import sequences_files
from tests.frozen.defaults_files import batches_from, loader_of

RUNS = json.loads(sequences_files.STORED.read_text())


@pytest.mark.parametrize("name", RUNS)
def test_windows_end_with_their_file_unless_told_to_cross(name, tmp_path):
    source = sequences_files.sources(tmp_path)[name]
    windows = [np.ravel(*record.values()).astype(int).tolist() for record in source.window(2)]
    assert windows == [[0, 1], [1, 2], [10, 11], [11, 12]]
    saved = dict(zip(("header", "nodes", "payload"), RUNS[name]["state"], strict=True))
    with loader_of(source.window(2)) as loader, pytest.raises(jl.StateMismatchError, match="cross_boundaries=True"):
        loader.restore(saved)
    with loader_of(source.window(2, cross_boundaries=True)) as loader:
        assert batches_from(loader, loader.restore(saved)) == RUNS[name]["batches"]
