"""What a release stored, and what it exported, must keep working. If one of these fails, change the code."""

import ast
import inspect
import json
import re
import shutil
from pathlib import Path

import orbax.checkpoint as ocp
import pytest

import jax_loader as jl
from jax_loader._cli.main import main
from jax_loader._storage import index
from scripts import write_api
from tests.formats.tables import plain, records
from tests.frozen import cases, release_1

HERE = Path(__file__).parent
STORED = HERE / "version_1"
BATCHES = json.loads((STORED / "batches.json").read_text())
RUNS_1 = json.loads((release_1.STORED / "runs.json").read_text())
# Each is now `None`, and has its upgrade step in the changelog.
CHANGED_DEFAULTS = {"Source.split": ["stable"], "Source.group": ["remainder"], "Source.compiled": ["last_batch"]}


@pytest.fixture(scope="module")
def trees():
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(STORED / "checkpoint")


@pytest.mark.parametrize("name", BATCHES)
def test_a_stored_state_gives_the_stored_batches(trees, name):
    loader = cases.loaders(STORED)[name]
    state = loader.restore(trees[name])
    assert cases.batches(loader, state) == BATCHES[name]
    assert loader.seek(loader.init(2**40 + 7), step=5) == state


@pytest.mark.parametrize("name", RUNS_1)
def test_a_state_of_the_first_release_restores(name):
    loader = release_1.loaders(release_1.STORED / "data")[name]()
    assert release_1.restored(loader, RUNS_1[name]) == RUNS_1[name]["batches"]


def test_the_stored_cache_opens_and_is_not_stale(tmp_path):
    assert records(jl.read_cache(STORED / "cache")) == plain(cases.RECORDS)
    copy = shutil.copytree(STORED / "cache", tmp_path / "cache")
    assert len(jl.from_sequence(cases.RECORDS).cache(copy)) == 20
    assert all(file.read_bytes() == (STORED / "cache" / file.name).read_bytes() for file in copy.iterdir())


def test_the_stored_index_is_used_without_a_scan(tmp_path, monkeypatch):
    """An index goes by its data's path and modification times, which a checkout changes."""
    copy = Path(shutil.copy(STORED / "shard.index", tmp_path))
    stamp = re.search(rb'"stamp": "(\w+)"', copy.read_bytes())[1].decode()
    address = index._address
    monkeypatch.setattr(
        index, "_address", lambda *key: (copy, stamp) if key[:2] == ("webdataset", 1) else address(*key)
    )
    monkeypatch.setattr(index, "scan_each", lambda *_: pytest.fail("it scanned again"))
    assert records(jl.read_webdataset(STORED / "shard.tar")) == [{"cls": number**2} for number in range(9)]


def released(name):
    return [line for file in HERE.rglob(name) for line in file.read_text().splitlines()]


def test_public_names_and_signatures_stay():
    """New names, and new arguments with defaults, are free to come. Add them to the list when they are released."""
    now = dict(write_api.public())
    for line in released("public_names.txt"):
        name, parenthesis, rest = line.partition("(")
        name = name if name in now else f"jl.{name}"  # A type that was only returned may be exported since.
        assert name in now
        if parenthesis:
            exec(compile(ast.parse(f"def released({rest}: pass"), name, "exec"), names := {})
            old, new = (inspect.signature(function).parameters for function in (names["released"], now[name]))
            kept = [p.replace(annotation=p.empty) for p in new.values() if p.name in old]
            changed = CHANGED_DEFAULTS.get(name, ())
            assert kept == [p.replace(default=None) if p.name in changed else p for p in old.values()], name
            positional = [p.name for p in old.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
            assert [p for p in new if p != "self"][: len(positional)] == positional, name
            assert all(p.default is not p.empty for p in new.values() if p.name not in (*old, "self")), name


def test_commands_and_flags_stay(capsys):
    for line in released("commands.txt"):
        command, *flags = line.split()
        with pytest.raises(SystemExit, match="0"):
            main([command, "--help"])
        assert set(flags) <= set(capsys.readouterr().out.split())
