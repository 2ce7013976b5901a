"""A state from before a dataset reader's default changed is refused with advice, and that advice resumes it."""

import json

import pytest

import jax_loader as jl
from tests.frozen import defaults_datasets
from tests.frozen.defaults_files import batches_from, loader_of

RUNS = json.loads(defaults_datasets.STORED.read_text())
# The arguments that the error names. The other cases resume as they are.
WAYS = {
    "indented": {"tidy_csv": True},
    "skiprows": {"tidy_csv": True, "apply_card": False},
    "features": {"apply_card": False},
    "paragraphs": {"apply_card": False},
    "count": {"check_files": False},
    "snapshots": {"check_files": False},
    "words": {"check_files": False},
    "splits": {"split": "all"},
    "frames": {"partial": True},
    "no videos": {"partial": True},
    "depth": {"depth_as_rgb": True},
    "unsteady": {"by_timestamp": False},
    "hub decimals": {"python_values": False},
    "decimals": {"python_values": False},
}


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    return defaults_datasets.calls(tmp_path_factory.mktemp("datasets"))


def resumed(source, name):
    with loader_of(source) as loader:
        state = loader.restore(dict(zip(("header", "nodes", "payload"), RUNS[name]["state"], strict=True)))
        return batches_from(loader, state)


@pytest.mark.parametrize("name", RUNS)
def test_an_old_state_resumes_as_its_error_advises(calls, name):
    read, path, arguments = calls[name]
    if way := WAYS.get(name, {}):
        with pytest.raises((ValueError, jl.LoaderError), match=".*".join(f"{key}=.*{it}" for key, it in way.items())):
            resumed(read(path, **arguments), name)
    assert resumed(read(path, **arguments | way), name) == RUNS[name]["batches"]
