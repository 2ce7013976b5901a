"""A state from before a reader's default changed is refused with advice, and that advice resumes it."""

import json
import re

import pytest

import jax_loader as jl
from tests.frozen import defaults_files

RUNS = json.loads(defaults_files.STORED.read_text())
REFUSALS = (ValueError, FileNotFoundError, jl.LoaderError)


def files_in(path):
    return sorted(file for file in path.rglob("*") if file.is_file())


def folder_and_files(path):
    return [path, *files_in(path)]


# What the error says, and then the paths and the arguments that follow it.
WAYS = {
    "splits": ("pass a list of the files$", files_in, {}),
    "wrapped splits": ("a list of the files .*wrapper' first in it", folder_and_files, {}),
    "splits of photos": ("pass a list of the files", files_in, {}),
    "missing shard": ("a list of them .*numbered' first in it", folder_and_files, {}),
    "readme": ("README.txt as data, pass a list of the files", files_in, {}),
    "two suffixes": (re.escape("suffixes/**/*.jsonl"), lambda path: path / "**/*.jsonl", {}),
    "tar": ("a list of the other files", lambda path: [path / "0.tar"], {"skip_links": True}),
    "sibling folder": (r"classes=\['cat', 'fox'\]", None, {"classes": ["cat", "fox"]}),
    "numbered folders": (r"classes=\['0', '10', '2'\]", None, {"classes": ["0", "10", "2"]}),
    "sibling table": (r"classes=\['cat', 'fox'\]", None, {"classes": ["cat", "fox"]}),
    "integer labels": (r"classes=\['0', '2', '5'\]", None, {"classes": ["0", "2", "5"]}),
    "quotes": ("quoting=True", None, {"quoting": True}),
    "header": ("header=2", None, {"header": 2}),
    "rounding": ("round_numbers=True", None, {"round_numbers": True}),
    "exif": ("exif='apply'", None, {"exif": "apply"}),
    "sibling coco": (r"classes=\['cat', 'fox'\]", None, {"classes": ["cat", "fox"]}),
}


def resumed(source, name):
    with defaults_files.loader_of(source) as loader:
        state = loader.restore(dict(zip(("header", "nodes", "payload"), RUNS[name]["state"], strict=True)))
        return defaults_files.batches_from(loader, state)


@pytest.mark.parametrize("name", RUNS)
def test_an_old_state_resumes_as_its_error_advises(name, tmp_path):
    read, path, arguments = defaults_files.calls(defaults_files.write(tmp_path))[name]
    if name in WAYS:
        advice, to_paths, more = WAYS[name]
        with pytest.raises(REFUSALS, match=advice):
            resumed(read(path, **arguments), name)
        path, arguments = to_paths(path) if to_paths else path, arguments | more
    assert resumed(read(path, **arguments), name) == RUNS[name]["batches"]
