"""What many shards on S3 cost to start and to read, counted at the server."""

import gzip
import json
import os
import pickle
import shutil
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import jax_loader as jl
from jax_loader._cli.main import main
from jax_loader._formats.finding import data_files
from jax_loader._plan.scope import Runtime, Scope
from tests.formats.shard_files import example, plain, write_tar, write_tfrecord
from tests.formats.test_tokens import write_megatron

WIDTH = 4000


def text(number):
    return f"{number:08}" + np.random.default_rng(number).bytes(WIDTH // 2 - 4).hex()


def tokens(numbers):
    return np.repeat(np.uint16(numbers), WIDTH // 2).reshape(len(numbers), -1)


def lines(numbers):
    return "".join(json.dumps({"txt": text(n), "ids": [n] * (n % 3)}) + "\n" for n in numbers).encode()


WRITERS = {
    "tar": lambda path, own: write_tar(path, {f"{n}.txt": text(n).encode() for n in own}),
    "parquet": lambda path, own: pq.write_table(
        pa.table({"txt": list(map(text, own))}), path, row_group_size=5, write_statistics=False
    ),
    "jsonl": lambda path, own: path.write_bytes(lines(own)),
    "json": lambda path, own: path.write_text(json.dumps([{"txt": text(n)} for n in own], indent=1)),
    "txt": lambda path, own: path.write_text("".join(text(n) + "\n" for n in own)),
    "npy": lambda path, own: np.save(path, tokens(own)),
    "bin": lambda path, own: write_megatron(path, tokens(own)),
    "tfrecord": lambda path, own: write_tfrecord(path, [example(txt=text(n).encode()) for n in own]),
}
READERS = {
    "tar": jl.read_webdataset,
    "parquet": jl.read_parquet,
    "jsonl": jl.read_manifest,
    "json": jl.read_manifest,
    "txt": jl.read_text,
    "npy": jl.read_numpy,
    "bin": partial(jl.read_tokens, length=None),
    "tfrecord": jl.read_tfrecord,
}


class Corpus:
    def __init__(self, bucket, proxy, cache):
        self.folder, self.url, self.proxy, self.cache = bucket.folder, bucket.url, proxy, cache

    def write(self, kind, shards, records=10):
        self.kind = kind
        for at in shards:
            WRITERS[kind](self.folder / f"{at:03}.{kind}", range(at * 100, at * 100 + records))
        return self

    @property
    def size(self):
        return sum(path.stat().st_size for path in self.folder.glob(f"*.{self.kind}"))

    def open(self, pattern="", **options):
        """As on a host that has never seen the data."""
        shutil.rmtree(self.cache)
        self.cache.mkdir()
        return self.reopen(pattern, **options)

    def reopen(self, pattern="", **options):
        self.count()
        return READERS[self.kind](self.url + pattern, storage_options=self.proxy.options, **options)

    def count(self):
        self.proxy.sent = 0
        self.proxy.requests.clear()

    def touched(self):
        """The numbers of the shards that have been read from."""
        names = (request.split()[1].rpartition("/")[2] for request in self.proxy.requests if request[:3] == "GET")
        return {int(name[:3]) for name in names if name.endswith((f".{self.kind}", ".idx"))}

    def publish(self, pattern=""):
        options = json.dumps(self.proxy.options)
        flags = ["--format", "manifest"] * (self.kind == "json")
        assert not main(["index", self.url + pattern, "--storage-options", options, "--workers", "0", *flags])

    def expected(self):
        return rows(READERS[self.kind](self.folder))


@pytest.fixture
def corpus(bucket, proxy, cache, monkeypatch):
    monkeypatch.setattr(data_files, "POINTER_BYTES", (24, 200))  # Our .idx files are as small as a Git LFS pointer.
    return Corpus(bucket, proxy, cache)


def rows(source, offsets=None):
    offsets = np.arange(len(source)) if offsets is None else np.asarray(offsets)
    with Runtime(1) as runtime:
        found = source._node.locate(Scope(runtime), np.zeros_like(offsets), offsets).read(None)
    return {name: plain(column) for name, column in found.items()}


@pytest.mark.parametrize("kind", ["tar", "parquet", "jsonl", "json", "txt", "npy", "bin"])
def test_hosts_together_fetch_striped_blocks_about_once(corpus, kind):
    source = corpus.write(kind, range(4), 100).open()
    stripes = {"block": 10, "stripes": 4, "batch_size": 20}
    expected = READERS[kind](corpus.folder).shuffle(**stripes)
    corpus.count()
    for own in np.arange(400).reshape(20, 4, 5).swapaxes(0, 1):
        host = pickle.loads(pickle.dumps(source.shuffle(**stripes)))
        assert [rows(host, batch) for batch in own] == [rows(expected, batch) for batch in own]
    assert corpus.proxy.sent < 1.15 * corpus.size
    assert len(corpus.proxy.requests) <= 100 + 16 * (kind == "parquet")  # Each host asks for each footer.


def test_a_full_shuffle_fetches_little_but_its_records(corpus):
    source = corpus.write("txt", range(2), 400).open().shuffle()
    corpus.count()
    rows(source, range(64))
    assert corpus.proxy.sent < 1.3 * 64 * WIDTH


@pytest.mark.parametrize("kind", ["jsonl", "json", "txt", "tar"])
def test_a_scan_downloads_once_and_then_only_what_is_new(corpus, kind):
    corpus.write(kind, [0, 2, 3], 40).open()
    assert corpus.proxy.sent < 1.1 * corpus.size
    source = corpus.write(kind, [1, 3], 7).reopen()
    assert corpus.touched() - {0} == ({1, 2, 3} if kind == "json" else {1, 3})  # The first few tell the format.
    assert corpus.proxy.sent < 0.25 * corpus.size
    assert rows(source) == corpus.expected()


def test_parquet_opens_from_its_footers_alone(corpus):
    assert len(corpus.write("parquet", range(3), 50).open()) == 150
    assert corpus.proxy.sent < 0.04 * corpus.size


@pytest.mark.parametrize("kind", WRITERS)
def test_with_a_published_index_only_the_shards_in_use_are_read(corpus, kind):
    expected = READERS[kind](corpus.write(kind, range(17 if kind == "npy" else 4)).folder)
    corpus.publish()
    source = corpus.open()
    assert corpus.touched() <= set(range(4 if kind == "json" else 1))
    corpus.count()
    assert rows(source, [25, 21]) == rows(expected, [25, 21])
    assert corpus.touched() == {2}
    assert source._node.identity() == expected._node.identity()
    assert rows(pickle.loads(pickle.dumps(source))) == rows(expected)


def test_a_published_index_has_names_and_lengths(corpus):
    corpus.write("jsonl", range(3)).publish()
    assert corpus.open()._node.reader.key(23).endswith("002.jsonl, line 4")
    assert corpus.open()._node.reader.lengths(np.array([22, 1]), "ids").tolist() == [202 % 3, 1]
    assert corpus.touched() == {0}
    corpus.write("tar", range(2)).publish("/*.tar")
    assert corpus.open("/*.tar")._node.reader.key(13) == "001.tar:103"


@pytest.mark.parametrize("kind", ["jsonl", "bin", "parquet"])
def test_a_published_index_is_not_trusted_for_shards_that_changed(corpus, kind):
    corpus.write(kind, range(4)).publish()
    for path in corpus.folder.glob("000.*"):
        path.unlink()
    WRITERS[kind](path := corpus.folder / f"002.{kind}", range(209, 199, -1))
    os.utime(path, (1e9, 1e9))
    corpus.write(kind, [4])
    with pytest.warns(UserWarning, match="out of date for 2 of 4 files, such as 002.*jax-loader index"):
        source = corpus.open()
    assert corpus.touched() - {1} == {2, 4}
    with pytest.warns(UserWarning, match="out of date"):  # On disk the files have other stamps.
        assert rows(source) == corpus.expected()


def test_splits_in_one_folder_are_published_apart_and_a_running_job_goes_on(corpus):
    corpus.write("tar", [0, 1, 10, 11])
    expected = rows(jl.read_webdataset(corpus.folder / "01*"))
    corpus.publish("/01*")
    running = corpus.open("/01*")
    corpus.publish("/00*")
    corpus.count()
    assert rows(running, [0]) == {"txt": expected["txt"][:1]}
    assert corpus.proxy.sent < 3 * WIDTH
    assert len(corpus.open()) == 40
    assert not corpus.touched()


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "sizes.json": {"000.tar": 10, "001.tar": 10, "002.tar": 10},
        "shardindex.json": {"shardlist": [{"url": f"00{at}.tar", "nsamples": 10} for at in range(3)]},
        "_info.json": {"splits": {"a": {"filenames": ["002.tar", "001.tar", "000.tar"], "shard_lengths": [10] * 3}}},
    }.items(),
)
def test_with_a_size_file_a_shard_is_scanned_when_first_read(corpus, name, content):
    corpus.write("tar", range(3))
    (corpus.folder / name).write_text(json.dumps(content))
    (path := corpus.folder / "001.tar").write_bytes(gzip.compress(path.read_bytes()))
    source = corpus.open()
    assert (len(source), source[25], corpus.touched()) == (30, {"txt": text(205)}, {0, 2})
    assert source._node.reader.key(13) == "001.tar:103"
    assert rows(pickle.loads(pickle.dumps(source))) == corpus.expected()
    assert source._node.identity() == jl.read_webdataset(corpus.folder)._node.identity()


def test_a_wrong_size_file_never_gives_wrong_records(corpus):
    corpus.write("tar", range(2))
    write_tar(corpus.folder / "002.tar", {"a.txt": b"a", "a.cls": b"1"})
    sizes = corpus.folder / "sizes.json"
    sizes.write_text(json.dumps({"000.tar": 10, "001.tar": 9, "002.tar": 1}))
    source = corpus.open()
    with pytest.raises(jl.LoaderError, match=r"001\.tar holds 10 records, but .*sizes\.json says 9.*size_files=False"):
        source[12]
    with pytest.raises(jl.LoaderError, match=r"has the field 'cls', which the first shard lacks.*skip_extra_fields"):
        source[19]
    assert source.select("txt")[19] == corpus.open(skip_extra_fields=True)[19] == {"txt": "a"}
    assert len(corpus.open(size_files=False)) == 21
    sizes.write_text(json.dumps({"000.tar": 9, "001.tar": 9, "002.tar": 1}))
    with pytest.warns(UserWarning, match="every shard is scanned"):
        assert len(corpus.open()) == 21
    for text_ in '{"000.tar": 10}', "[1", '{"000.tar": 1, "001.tar": -1, "002.tar": true}':
        sizes.write_text(text_)
        assert len(corpus.open()) == 21


def test_token_files_are_not_asked_one_by_one_for_their_indexes(corpus):
    for at in range(20):
        tokens([at]).tofile(corpus.folder / f"{at:03}.bin")
    write_megatron(corpus.folder / "007.bin", np.full((2, 1000), 7), dtype=np.int32)
    for pattern in "", "/*.bin":
        corpus.count()
        with pytest.raises(ValueError, match=r"007\.bin says that it holds int32"):
            jl.read_tokens(corpus.url + pattern, 1000, dtype="uint16", storage_options=corpus.proxy.options)
        assert not [request for request in corpus.proxy.requests if "HEAD" in request and ".idx" in request]
        listings = [
            request for request in corpus.proxy.requests if "list-type" in request and "max-keys=1" not in request
        ]
        assert len(listings) == 1 + bool(pattern)


@pytest.mark.parametrize("kind", ["tar", "jsonl", "json", "txt", "tfrecord"])
def test_zstd_reads_as_the_plain_file_does(kind, tmp_path):
    WRITERS[kind](path := tmp_path / f"a.{kind}", range(5))
    expected = rows(READERS[kind](tmp_path))
    path.with_suffix(f".{kind}.zst").write_bytes(zstandard.compress(path.read_bytes()))
    path.unlink()
    assert rows(READERS[kind](tmp_path)) == expected


def test_conformance_with_a_published_index(corpus):
    corpus.write("bin", range(2)).publish()
    jl.testing.check_source(corpus.open().shuffle(block=3, stripes=2, batch_size=4), steps=3)
