"""A state from before arrays were decoded or recordings cut is refused with advice, and that advice resumes it."""

import json

import pytest

import jax_loader as jl
from tests.frozen import defaults_arrays, defaults_files, segments_arrays

RUNS = json.loads(defaults_arrays.STORED.read_text())
SEGMENTS = json.loads(segments_arrays.STORED.read_text())
CHANGED = "packed zarr", "two dimensions", "packed netcdf", "netcdf dimension"


def resumed(source, name):
    with defaults_files.loader_of(source) as loader:
        state = loader.restore(dict(zip(("header", "nodes", "payload"), (RUNS | SEGMENTS)[name]["state"], strict=True)))
        return defaults_files.batches_from(loader, state)


@pytest.mark.parametrize("name", RUNS)
def test_an_old_state_resumes_as_its_error_advises(name, tmp_path):
    store = defaults_arrays.write(tmp_path)
    if name in CHANGED:
        with pytest.raises(jl.LoaderError, match="decode=False"):
            resumed(defaults_arrays.sources(store)[name](), name)
    assert resumed(defaults_arrays.sources(store, decode=False)[name](), name) == RUNS[name]["batches"]


@pytest.mark.parametrize("name", SEGMENTS)
def test_an_old_state_of_a_speech_manifest_resumes_as_its_error_advises(name, tmp_path):
    more = {}
    if name != "whole durations":
        with pytest.raises(jl.StateMismatchError, match="segments=False"):
            resumed(segments_arrays.source_of(tmp_path, name), name)
        more = {"segments": False}
    assert resumed(segments_arrays.source_of(tmp_path, name, **more), name) == SEGMENTS[name]["batches"]
