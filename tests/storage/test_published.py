import contextlib
import json
import os
import shutil
import threading
import zlib

import numpy as np
import pytest

import jax_loader as jl
from jax_loader._cli.main import main
from jax_loader._storage import index, scanning
from jax_loader._storage.index import publishing, shard_index
from jax_loader._storage.indexing.places import FOLDER
from jax_loader._storage.listing import find_files
from tests.storage import test_index
from tests.storage.test_index import folder, scan, scans  # noqa: F401

WORDS = ["one", "två", "three"]


def opened(folder):  # noqa: F811
    return shard_index("words", 1, find_files(folder), scan, by_record=("words",))


def words(folder):  # noqa: F811
    (found := opened(folder)).fetch(np.arange(3))
    return list(found["words"])


@pytest.fixture
def stored(folder, cache):  # noqa: F811
    with publishing() as written:
        opened(folder)
    shutil.rmtree(cache)
    scans.clear()
    (path,) = (folder / FOLDER).iterdir()
    assert [file.path(0) for file in written] == [str(path)]
    return path


def test_parts_are_fetched_as_they_are_asked_for(stored):
    found = opened(stored.parents[1])
    assert (found["sizes"].tolist(), found.bounds("words").tolist()) == ([[3, 0], [4, 0], [5, 2]], [0, 2, 2, 3])
    found.fetch(np.array([2]))
    assert found["words"][2] == "three"
    assert b"one" not in found["words"].data.tobytes()
    assert not scans


def unpacked(index):
    """Its first 16 bytes and all its streams, or `None` if one is damaged."""
    pieces, rest = [index[:16]], index[16:]
    with contextlib.suppress(zlib.error):
        while rest:
            pieces.append((stream := zlib.decompressobj()).decompress(rest))
            if not stream.eof:
                return None
            rest = stream.unused_data
        return pieces


def test_any_damage_costs_only_a_scan(stored, cache):
    good = stored.read_bytes()
    flips = [good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :] for at in [0, 7, 9, 15, *range(20, len(good), 41)]]
    # Deflate has bits of padding, and several ways to say the same. Flipping those damages nothing.
    flips = [it for it in flips if unpacked(it) != unpacked(good)]
    assert len(flips) > 10
    nonsense = zlib.compress(b"JLINDEX1" + bytes(4) + b"\2\0\0\0[]")
    for damaged in [b"", good[:12], good[:-1], good[:8] + len(nonsense).to_bytes(8, "little") + nonsense, *flips]:
        stored.write_bytes(damaged)
        shutil.rmtree(cache, ignore_errors=True)
        with pytest.warns(UserWarning, match="index published for"):
            assert words(stored.parents[1]) == WORDS
    with publishing():
        opened(stored.parents[1])
    assert stored.read_bytes() == good


def test_publishing_again_scans_only_what_changed(stored, cache):
    (stored.parents[1] / "c").write_text("seven")
    os.utime(stored.parents[1] / "c", (1, 1))
    with publishing():
        opened(stored.parents[1])
    shutil.rmtree(cache)
    assert (words(stored.parents[1]), scans) == (["one", "två", "seven"], [2])


def test_a_later_version_is_named(stored):
    stored.write_bytes(stored.read_bytes().replace(b"JLPUBIX1", b"JLPUBIX2"))
    with pytest.warns(UserWarning, match="from a later release"):
        assert words(stored.parents[1]) == WORDS


def test_the_command_publishes_from_processes(tmp_path, cache, capsys, monkeypatch):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"{name}\n\n{name}")
    monkeypatch.setattr(scanning, "run_all", None)  # Nothing is scanned in this process.
    assert main(["index", str(tmp_path), "--skip-blank", "--workers", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["records"] == 4
    assert sorted(report["written"]) == sorted(map(str, (tmp_path / FOLDER).iterdir()))
    shutil.rmtree(cache)
    assert [record["text"] for record in jl.read_text(tmp_path, skip_blank=True)] == list("aabb")


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("a.csv", [], "holds every cell"),
        ("a.jpg", [], "no index to publish"),
        ("a.jsonl", ["--skip-blank"], "--skip-blank is not for manifest"),
        ("a.txt", ["--workers", "-1"], "--workers"),
        ("a.txt", ["--workers", "0"], "Cannot write"),
    ],
)
def test_the_command_says_what_it_cannot_do(name, flags, message, tmp_path, capsys):
    (tmp_path / name).write_text("{}")
    (tmp_path / FOLDER).touch()
    assert main(["index", str(tmp_path), *flags]) == 2
    assert message in capsys.readouterr().err


def test_hosts_with_one_cache_folder_divide_a_scan(folder, cache, monkeypatch):  # noqa: F811
    monkeypatch.setattr(index, "_WORTH_SHARING", 0)
    monkeypatch.setattr(scanning, "usable_cores", lambda: 1)
    together, found = threading.Barrier(3, timeout=20), []

    def slow(files, number):
        together.wait()
        return scan(files, number)

    def host():
        found.append(list(shard_index("words", 1, find_files(folder), slow)["words"]))

    hosts = [threading.Thread(target=host) for _ in range(3)]
    [thread.start() for thread in hosts], [thread.join() for thread in hosts]
    assert (found, sorted(scans)) == ([WORDS] * 3, [0, 1, 2])
    assert not [path for path in (cache / "indexes").iterdir() if path.is_dir()]


def test_an_interrupted_scan_goes_on_from_where_it_was(folder, cache, monkeypatch):  # noqa: F811
    monkeypatch.setattr(index, "_WORTH_SHARING", 0)
    monkeypatch.setattr(scanning, "usable_cores", lambda: 1)
    with pytest.raises(ZeroDivisionError):
        shard_index("words", 1, find_files(folder), lambda files, at: scan(files, at) if at < 2 else 1 / 0)
    cut = max(cache.glob("indexes/*.scan/*"), key=lambda path: path.stat().st_size)
    os.truncate(cut, 100)  # As a killed host leaves it.
    assert (test_index.words(folder), sorted(scans)) == (WORDS, [0, 0, 1, 2])
