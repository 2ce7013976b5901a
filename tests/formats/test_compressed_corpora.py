"""Compressed shards on S3, with an index: what is fetched, and when."""

import gzip
import json
import os
import shutil
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
import zstandard

import jax_loader as jl
from jax_loader._cli.main import main
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._storage import index
from jax_loader._storage.indexing import copies
from tests.formats.test_corpora import READERS, WRITERS, rows

PACKERS = {"jsonl.zst": zstandard.compress, "json.gz": gzip.compress}


def write(folder, shards, suffix="jsonl.zst"):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(len(folder.name))
    for shard in range(shards):
        documents = [rng.integers(1, 2**30, rng.integers(20, 200)).tolist() for _ in range(rng.integers(30, 50))]
        lines = "".join(json.dumps({"tokens": it}) + "\n" for it in documents)
        (folder / f"{shard:03}.{suffix}").write_bytes(PACKERS[suffix](lines.encode()))
    return sum(path.stat().st_size for path in folder.iterdir())


def publish(path, *flags):
    assert not main(["index", str(path), "--workers", "0", *map(str, flags)])


def unpacked(cache):
    """The copies, once those that are on their way have arrived."""
    for thread in threading.enumerate():
        if thread.name == "jax_loader read-ahead":
            thread.join()
    return list(cache.glob("unpacked/*.unpacked"))


def forget(cache):
    """As a host that has never seen the data."""
    unpacked(cache)
    shutil.rmtree(cache, ignore_errors=True)


def read_stripe(source, stripe, stripes, batch, steps):
    with Runtime(1) as runtime:
        cursor = source._node.start(scope := Scope(runtime))
        for _ in range(steps):
            span, cursor = source._node.cycle(scope, cursor, batch)
            span.at(np.arange(batch).reshape(stripes, -1)[stripe], 0).read(None)


# The small budget holds three shards a stripe. Which copy it evicts depends on when the read-ahead threads finish.
@pytest.mark.parametrize(("suffix", "budget", "again"), [("jsonl.zst", 10**9, 0), ("json.gz", 1_300_000, 6)])
def test_a_shard_is_fetched_when_it_is_needed_and_once(bucket, proxy, cache, limit, suffix, budget, again):
    write(bucket.folder, 32, suffix)
    publish(bucket.url, "--storage-options", json.dumps(proxy.options))
    forget(cache)
    source = jl.read_manifest(bucket.url, storage_options=proxy.options)
    assert not unpacked(cache)
    limit("unpacked_cache_bytes", budget)
    with source.shuffle(block="auto", batch_size=32).pad(200).compiled(32, prefetch=0, last_batch="pad") as loader:
        proxy.requests.clear()
        for _ in loader.epoch(loader.init()):
            assert sum(path.stat().st_size for path in unpacked(cache)) <= budget
    fetched = [request.split()[1].rpartition("/")[2] for request in proxy.requests if suffix in request]
    assert set(fetched) == {f"{shard:03}.{suffix}" for shard in range(32)}
    assert len(fetched) <= 32 + again


def test_hosts_divide_a_mixed_and_packed_corpus(bucket, proxy, cache):
    size = sum(write(bucket.folder / name, 32) for name in ("web", "code"))
    for name in ("web", "code"):
        publish(bucket.folder / name, "--index", bucket.folder / "indexes")
    fetched = 0
    for host in range(2):
        forget(cache)
        options = {"index": f"{bucket.url}/indexes", "storage_options": proxy.options}
        sources = {name: jl.read_manifest(f"{bucket.url}/{name}", **options) for name in ("web", "code")}
        source = jl.mix({name: it.shuffle(block="auto", stripes=2, batch_size=32) for name, it in sources.items()})
        proxy.sent = 0
        read_stripe(source.pack(128, window=16), host, 2, 32, 55)
        forget(cache)
        fetched += proxy.sent
    assert 0.7 * size < fetched < 1.3 * size


def test_the_next_shard_is_fetched_ahead(tmp_path, cache):
    write(tmp_path / "web", 16)
    publish(tmp_path / "web")
    forget(cache)
    source = jl.read_manifest(tmp_path / "web")
    rows(source, range(4))
    assert len(unpacked(cache)) == 1
    rows(source, range(25, 30))
    assert len(unpacked(cache)) == 2
    forget(cache)
    shuffled = jl.read_manifest(tmp_path / "web").shuffle(block="auto", batch_size=8)
    with Runtime(1) as runtime:
        stripe = shuffled._node.locate(Scope(runtime), np.zeros(60, int), 8 * np.arange(60))
        shards = [origin.key.partition(",")[0] for origin in stripe.origins()]
        stripe.pick(slice(shards.count(shards[0]))).read(None)
    assert len(unpacked(cache)) == 2


@pytest.mark.parametrize("kind", ["parquet", "zarr"])
def test_hosts_divide_row_groups_and_chunks(bucket, proxy, kind):
    values = np.random.default_rng(0).integers(0, 2**62, (400, 500))
    if kind == "zarr":
        zarr.create_group(bucket.folder).create_array("x", data=values, chunks=(10, 500))
    else:
        pq.write_table(pa.table({"x": list(values)}), bucket.folder / "0.parquet", 10, use_dictionary=False)
    read, fetched = getattr(jl, f"read_{kind}"), 0
    for host in range(4):
        source = read(bucket.url, storage_options=proxy.options).shuffle(block="auto", stripes=4, batch_size=40)
        proxy.sent = 0
        read_stripe(jl.mix({"only": source}), host, 4, 40, 10)
        fetched += proxy.sent
    assert values.nbytes < fetched < 1.2 * values.nbytes
    assert rows(source) == rows(read(bucket.folder).shuffle(block="auto", stripes=4, batch_size=40))


@pytest.mark.parametrize("kind", READERS)
def test_an_index_elsewhere_serves_a_copy(tmp_path, cache, monkeypatch, kind):
    for name, first in ("data", 0), ("other", 50):  # With the same names, and mostly the same sizes.
        (tmp_path / name).mkdir()
        for at in range(3):
            WRITERS[kind](tmp_path / name / f"{at}.{kind}", range(first + 10 * at, first + 10 * at + 6))
        publish(tmp_path / name, "--index", tmp_path / "kept" / "here", *["--format", "manifest"] * (kind == "json"))
        assert not (tmp_path / name / ".jax_loader").exists()
    expected = {name: rows(READERS[kind](tmp_path / name)) for name in ("data", "other")}
    forget(cache)
    for scan in "scan_each", "peek_each":
        monkeypatch.setattr(index, scan, None)
    for name in expected:
        shutil.copytree(tmp_path / name, tmp_path / "copy" / name, copy_function=shutil.copyfile)
        for folder in tmp_path, tmp_path / "copy":
            assert rows(READERS[kind](folder / name, index=tmp_path / "kept" / "here")) == expected[name]


@pytest.mark.parametrize("edited", [0, 1])
def test_an_edit_in_a_remote_copy_is_noticed(tmp_path, bucket, proxy, cache, monkeypatch, edited):
    monkeypatch.setattr(copies, "_WHOLE_REMOTE", 0)
    for at in range(9):
        (tmp_path / f"{at}.txt").write_text("one\nthree\n")
        (bucket.folder / f"{at}.txt").write_text("three\none\n" if at == edited else "one\nthree\n")
        os.utime(tmp_path / f"{at}.txt", (1, 1))
    publish(tmp_path / "*.txt", "--index", tmp_path / "index")
    with pytest.warns(UserWarning, match="index published for"):
        found = rows(jl.read_text(bucket.url, index=tmp_path / "index", storage_options=proxy.options))["text"]
    assert found[::2] == ["three" if at == edited else "one" for at in range(9)]


def test_an_index_folder_that_has_none_is_named(tmp_path, cache):
    (tmp_path / "a.txt").write_text("one")
    with pytest.warns(UserWarning, match="is not in .*mistyped"):
        assert len(jl.read_text(tmp_path, index=tmp_path / "mistyped")) == 1
