"""A state from before a step's default changed is refused with advice, and that advice resumes it."""

import json

import pytest

import jax_loader as jl
from tests.frozen import defaults_steps

RUNS = json.loads(defaults_steps.STORED.read_text())
# The arguments that the errors name, one after the other. The other cases resume as they are.
WAYS = {
    "split": {"stable": False},
    "stable split": {"stable": "origin"},
    "split by": {"stable": False},
    "stratified": {"stable": False},
    "split of steps": {"stable": False, "allow_overlap": True},
    "split of steps by position": {"allow_overlap": True},
    "split of windows": {"allow_overlap": True, "stable": False},
    "windows of steps": {"cross_boundaries": True},
    "windows over gaps": {"cross_boundaries": True},
    "mixed groups": {"keep_runs": False},
    "shuffled groups": {"keep_runs": False},
    "rare groups": {"remainder": "drop"},
    "concat of classes": {"unify_classes": False},
    "mix of classes": {"unify_classes": False},
    "zipped packs": {"paired": False},
    "chunks": {"block": False},
    "padded labels": {"value": {"labels": 0}},
    "packed labels": {"value": {"labels": 0}},
    "cut by pad": {"keep_ends": False},
    "cut by pack": {"keep_ends": False},
}


def resumed(source, name):
    with defaults_steps.loader_of(source) as loader:
        state = loader.restore(dict(zip(("header", "nodes", "payload"), RUNS[name]["state"], strict=True)))
        return defaults_steps.batches_from(loader, state)


@pytest.mark.parametrize("name", RUNS)
def test_an_old_state_resumes_as_its_errors_advise(name, tmp_path):
    make, given = defaults_steps.calls(tmp_path)[name], {}
    for argument, value in WAYS.get(name, {}).items():
        with pytest.raises((ValueError, jl.LoaderError)) as caught:
            resumed(make(**given), name)
        assert f"{argument}={value!r}" in str(caught.value).replace('"', "'")
        given[argument] = value
    assert resumed(make(**given), name) == RUNS[name]["batches"]
