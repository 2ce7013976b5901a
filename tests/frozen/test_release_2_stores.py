"""The caches, passes and indexes that the second release stored open whole, unless they are stale."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import jax_loader as jl
from jax_loader._cache.shard import ShardWriter
from jax_loader._nodes.passes import Pass
from jax_loader._storage import index
from tests.frozen import release_1, release_2_stores
from tests.frozen.release_2_stores import DATA, STORED
from tests.frozen.test_release_1 import CORRECTED
from tests.frozen.test_release_1 import RUNS as FIRST_RUNS

RUNS = json.loads((STORED / "runs.json").read_text())


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_LOADER_CACHE", str(tmp_path))
    return release_1.in_memory(DATA)


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: pytest.fail("it was made again"))


@pytest.mark.parametrize("name", release_1.readers(""))
def test_an_index_needs_no_scan_unless_its_reader_was_corrected(name, data, tmp_path, monkeypatch):
    shutil.copytree(STORED / "indexes", tmp_path / "indexes")
    if name not in CORRECTED:
        forbid(monkeypatch, index, "write_arrays")
    assert release_1.run(release_1.loaders(data)[name]()) == FIRST_RUNS[name]


def test_an_index_of_a_local_file_holds_until_that_is_replaced(data, tmp_path, monkeypatch):
    def put_released():
        for file in (STORED / "on_disk").glob("*.index"):
            shutil.copyfile(file, names[frozenset(index.map_arrays(file, None)) - {"keys:"}])

    expected = list(jl.read_text(path := Path(release_2_stores.on_disk(tmp_path))))
    names = {frozenset(index.map_arrays(file, None)) - {"keys:"}: file for file in tmp_path.glob("indexes/*.index")}
    put_released()
    with monkeypatch.context() as patch:
        forbid(patch, index, "write_arrays")
        assert list(jl.read_text(path)) == expected
    put_released()
    for file in names.values():
        os.utime(file, (1e9, 1e9))
    path.write_bytes(b"x" * path.stat().st_size)
    os.utime(path, (1e9, 1e9))
    assert len(jl.read_text(path)) == 1 < len(expected)


@pytest.mark.parametrize("name", release_2_stores.passes(""))
def test_a_pass_is_taken_over(name, data, tmp_path, monkeypatch):
    if name == "filter" and sys.version_info[:2] != (3, 11):
        pytest.skip("that release named the pass after bytecode, and Python 3.11 wrote this one")
    shutil.copytree(STORED / "passes", tmp_path / "passes")
    forbid(monkeypatch, Pass, "_scan")
    for _ in range(2):
        loader = release_2_stores.passes(data)[name]().compiled(4)
        assert release_1.restored(loader, RUNS[name]) == RUNS[name]["batches"]


@pytest.mark.parametrize("name", release_2_stores.caches(""))
def test_a_cache_keeps_its_records_and_states(name, data, tmp_path, monkeypatch):
    folder = shutil.copytree(STORED / "caches" / name, tmp_path / "cache")
    forbid(monkeypatch, ShardWriter, "finish")
    for source in release_2_stores.caches(data)[name](folder), jl.read_cache(folder):
        loader = source.shuffle().map(release_1.sizes).compiled(4)
        assert release_1.restored(loader, RUNS[name]) == RUNS[name]["batches"]
