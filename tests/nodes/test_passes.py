import os

import numpy as np
import pytest

import jax_loader as jl
from jax_loader._formats.text import TextReader
from tests.processes import output_of

CALLS = []


@pytest.fixture
def lines(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_LOADER_CACHE", str(tmp_path / "cache"))
    (path := tmp_path / "a.txt").write_text("".join(f"{at % 10}\n" for at in range(500)))
    return path


def kept(source, least=5, banned=(), **options):
    """The records that pass, and the calls that finding them took."""
    CALLS.clear()
    passes = source.filter(
        lambda r: CALLS.append(1) or (int(r["text"]) >= least and r["text"] not in banned), **options
    )
    return len(passes), len(CALLS)


def test_a_version_stores_the_pass_for_other_processes(lines):
    script = (
        f"import jax_loader as jl, tests.nodes.test_passes as t; print(t.kept(jl.read_text({str(lines)!r}), version=1))"
    )
    assert kept(jl.read_text(lines), version=1) == (250, 500)
    assert output_of("-c", script).strip() == "(250, 16)"
    assert kept(jl.read_text(lines), version=2) == (250, 500)
    assert kept(jl.read_text(lines)) == kept(jl.read_text(lines)) == (250, 500)


def test_a_stored_pass_is_never_stale(lines):
    kept(jl.read_text(lines), version=1)
    assert kept(jl.read_text(lines), least=6, version=1) == (200, 500)
    stamp = lines.stat().st_mtime_ns
    lines.write_text(lines.read_text().replace("1", "9", 1))
    os.utime(lines, ns=(stamp + 1, stamp + 1))
    assert kept(jl.read_text(lines), version=1) == (251, 500)
    kept(jl.read_text(lines), banned=[], version=1)
    assert kept(jl.read_text(lines), banned=["9"], version=1)[0] == 200
    array = np.arange(500) % 10
    kept(jl.from_arrays({"text": array}), version=1)
    array[1] = 9
    assert kept(jl.from_arrays({"text": array}), version=1) == (251, 500)


def test_what_a_function_reads_is_left_to_its_version(lines, tmp_path):
    def count(**options):
        return len(jl.read_text(lines).filter(lambda record: record["text"] in allowed.read_text(), **options))

    (allowed := tmp_path / "allowed").write_text("1")
    assert count() == 50 and not list(tmp_path.glob("cache/passes/*.index"))
    assert count(version=1) == 50
    allowed.write_text("12345")
    with pytest.warns(UserWarning, match="no longer agrees.*change version=1"):
        assert count(version=1) == 250


def test_a_damaged_pass_is_made_again(lines, tmp_path):
    kept(jl.read_text(lines), version=1)
    (stored,) = tmp_path.glob("cache/passes/*.index")
    stored.write_bytes(stored.read_bytes()[:-3])
    assert kept(jl.read_text(lines), version=1) == (250, 500)


def test_a_pass_over_files_alone_needs_no_version(lines, monkeypatch):
    assert len(jl.read_text(lines).group("text", 7, remainder="drop")) == 490
    monkeypatch.setattr(TextReader, "read", None)
    assert len(jl.read_text(lines).group("text", 7, remainder="drop")) == 490
