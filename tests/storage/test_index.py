import itertools
import mmap
import os
import pickle
import resource
import shutil
import subprocess
import sys
import threading
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from jax_loader._storage import scanning
from jax_loader._storage.arrays import Strings
from jax_loader._storage.files import Window
from jax_loader._storage.index import dataset_index, shard_index
from jax_loader._storage.listing import find_files
from tests import s3

scans = []


def scan(files, number):
    scans.append(number)
    words = files.read(number).split()
    return {"words": Strings.of(words), "sizes": np.array([[len(word), number] for word in words]).reshape(-1, 2)}


def large(files):
    return {"numbers": np.arange(300_000)}


@pytest.fixture
def folder(tmp_path, cache):
    for name, text in {"a": "one två", "b": "", "c": "three"}.items():
        (tmp_path / name).write_text(text, "utf-8")
    scans.clear()
    return tmp_path


def words(folder, version=1, options=None):
    return list(shard_index("words", version, find_files(folder, options), scan)["words"])


def test_shards_are_joined_and_scanned_once(folder):
    shard_index("words", 1, find_files(folder), scan)
    index = shard_index("words", 1, find_files(folder), scan)
    assert list(index["words"]) == ["one", "två", "three"]
    assert index["sizes"].tolist() == [[3, 0], [4, 0], [5, 2]]
    assert index.bounds("words").tolist() == [0, 2, 2, 3]
    assert sorted(scans) == [0, 1, 2]
    assert sorted(path.name for path in folder.iterdir()) == ["a", "b", "c"]


def test_shards_are_scanned_side_by_side(folder, monkeypatch):
    monkeypatch.setattr(scanning, "usable_cores", lambda: 3)
    barrier, turns = threading.Barrier(2, timeout=20), itertools.count()
    # The first is scanned alone, to time it.
    index = shard_index(
        "meeting", 1, find_files(folder), lambda *_: {"turn": np.array([next(turns) and barrier.wait()])}
    )
    assert sorted(index["turn"]) == [0, 0, 1]


def test_a_window_does_not_ask_again_at_the_end_of_the_file():
    read = mock.Mock(side_effect=lambda start, stop: b"abcdef"[start:stop])
    window = Window(read, 6, local=False)
    assert [window.at(offset, 4) for offset in (0, 4, 6, 9)] == [b"abcd", b"ef", b"", b""]
    assert read.call_count == 1


def test_a_large_index_is_mapped_and_pickles_small(folder, cache):
    stored = pickle.dumps(dataset_index("large", 1, find_files(folder), large))
    assert len(stored) < 5000
    shutil.rmtree(cache)
    base = numbers = pickle.loads(stored)["numbers"]
    while isinstance(base, np.ndarray):
        base = base.base
    assert isinstance(base.obj, mmap.mmap)
    assert numbers[-1] == 299_999


def test_changed_data_or_version_rebuilds(folder, cache):
    words(folder)
    (folder / "c").write_text("seven")
    os.utime(folder / "c", (1, 1))
    assert words(folder)[-1] == "seven"
    assert len(list(cache.rglob("*.index"))) == 1
    words(folder, version=2)
    assert sorted(scans) == [0, 0, 1, 1, 2, 2, 2]


def test_any_damage_rebuilds(folder, cache):
    expected = words(folder)
    (path,) = cache.rglob("*.index")
    good = path.read_bytes()
    flips = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in [*range(16), *range(16, len(good), 37)]]
    nonsense = good[16:].replace(b'"<i8"', b'"|01"')
    resealed = good[:8] + zlib.crc32(nonsense).to_bytes(4, "little") + good[12:16] + nonsense
    assert resealed != good
    for damaged in [resealed, b"", good[:10], good[:-1], good + b"x", *flips]:
        path.write_bytes(damaged)
        assert words(folder) == expected
        assert path.read_bytes() == good


def test_a_full_disk_leaves_nothing_behind(folder, cache):
    files, before = find_files(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="Cannot keep an index.*JAX_LOADER_CACHE"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, before[1]))
        try:
            index = dataset_index("large", 1, files, large)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert index["numbers"][-1] == 299_999
    assert not [path for path in cache.rglob("*") if path.is_file() and path.stat().st_size]


def test_an_unusable_cache_folder_costs_only_time(folder, monkeypatch):
    monkeypatch.setenv("JAX_LOADER_CACHE", str(folder / "a"))
    with pytest.warns(UserWarning, match="Cannot keep an index"):
        assert words(folder) == ["one", "två", "three"]


def test_processes_that_start_together_build_once(folder):
    script = f"""
import sys, time, numpy as np
from jax_loader._storage.index import dataset_index
from jax_loader._storage.listing import find_files
def build(files):
    print("built", end=" ")
    time.sleep(0.2)
    return {{"sizes": files.sizes}}
print(flush=True)
sys.stdin.read()
print(dataset_index("race", 1, find_files({str(folder)!r}), build)["sizes"].tolist(), end="")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", script], **pipes) as first,
        subprocess.Popen([sys.executable, "-c", script], **pipes) as second,
    ):
        for process in first, second:
            process.stdout.readline()
        for process in first, second:
            process.stdin.close()
        assert sorted([first.stdout.read(), second.stdout.read()]) == ["[8, 0, 5]", "built [8, 0, 5]"]


def test_credentials_stay_out_of_the_cache(bucket, cache):
    (bucket.folder / "a").write_text("remote words")
    assert words(bucket.url, options=bucket.options) == ["remote", "words"]
    stored = b"".join(os.fsencode(path) + Path(path).read_bytes() for path in cache.rglob("*.index"))
    assert b"remote" in stored
    assert s3.SECRET.encode() not in stored
    assert s3.KEY.encode() not in stored
