"""What the second release gave and stored. If one of these fails, change the code."""

import json
import shutil

import fsspec
import pytest

from jax_loader._nodes.passes import Pass
from jax_loader._storage import index
from tests.frozen import release_1, release_2
from tests.frozen.release_2 import STORED

RUNS = json.loads((STORED / "runs.json").read_text())


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_LOADER_CACHE", str(tmp_path))
    return release_1.in_memory(release_1.STORED / "data")


@pytest.fixture
def published(data):
    memory, top = fsspec.filesystem("memory"), STORED / "published"
    files = {f"{data}/{file.relative_to(top)}": file.read_bytes() for file in top.rglob("*.index")}
    memory.pipe(files)
    yield data
    memory.rm(list(files))


@pytest.mark.parametrize("name", RUNS)
def test_the_order_and_the_state_stay(name):
    assert release_1.run(release_2.sources()[name]().compiled(4)) == RUNS[name]
    assert release_1.restored(release_2.sources()[name]().compiled(4), RUNS[name]) == RUNS[name]["batches"]


@pytest.mark.parametrize("name", release_2.PUBLISHED)
def test_a_published_index_is_used_without_a_scan(name, published, monkeypatch):
    expected = json.loads((release_1.STORED / "runs.json").read_text())[name]
    monkeypatch.setattr(index, "scan_each", lambda *_: pytest.fail("it scanned again"))
    assert release_1.run(release_1.loaders(published)[name]()) == expected


def test_a_stored_pass_is_not_made_again(data, tmp_path, monkeypatch):
    expected = release_1.run(release_2.with_a_pass(data).compiled(4))
    shutil.rmtree(tmp_path / "passes")
    shutil.copytree(STORED / "passes", tmp_path / "passes")
    monkeypatch.setattr(Pass, "_scan", lambda _: pytest.fail("it made the pass again"))
    assert release_1.run(release_2.with_a_pass(data).compiled(4)) == expected
