import bz2
import gzip
import lzma
import os
import pickle
import resource
import shutil
import zlib

import numpy as np
import pytest
import zstandard

from jax_loader._base.errors import LoaderError
from jax_loader._storage import unpack
from jax_loader._storage.listing import find_files
from jax_loader._storage.unpack import Unpacked

DATA = b"PLAIN" + np.random.default_rng(0).integers(0, 4, 30_000, np.uint8).tobytes()
CODECS = [
    gzip.compress,
    zlib.compress,
    bz2.compress,
    lzma.compress,
    zstandard.ZstdCompressor(write_checksum=True).compress,
]


def is_plain(head):
    return head.startswith(b"PLAIN")


@pytest.fixture
def shards(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(unpack, "_PIECE", 1000)

    def make(*contents):
        for number, data in enumerate(contents):
            (tmp_path / f"{number}.bin").write_bytes(data)
        return Unpacked(find_files(tmp_path), is_plain)

    return make


def copies(cache):
    return [path for path in (cache / "unpacked").iterdir() if path.suffix != ".lock"]


def test_compression_is_known_by_content(shards, cache):
    joined = [pack(DATA[:999]) + pack(DATA[999:]) + bytes(8) for pack in CODECS]
    unpacked = pickle.loads(pickle.dumps(shards(DATA, *(pack(DATA) for pack in CODECS), *joined)))
    assert [unpacked.open(number).read() for number in range(11)] == [DATA] * 11
    starts = np.arange(11) * 1000
    assert unpacked.read_ranges(np.arange(11)[::-1], starts, starts + 50) == [DATA[at : at + 50] for at in starts]
    assert len(copies(cache)) == 10


def test_a_shard_is_unpacked_once(shards, tmp_path, monkeypatch):
    shards(gzip.compress(DATA)).read(0)
    monkeypatch.setattr(unpack, "_pieces", None)
    assert Unpacked(find_files(tmp_path), is_plain).read(0) == DATA


def test_text_that_starts_like_zlib_is_plain(tmp_path, cache):
    (tmp_path / "x").write_bytes(b"x^2 + 1")
    assert Unpacked(find_files(tmp_path)).read(0) == b"x^2 + 1"


def test_the_cache_is_bounded_and_says_when_it_thrashes(shards, cache, limit):
    limit("unpacked_cache_bytes", 2 * len(DATA))
    unpacked = shards(*[gzip.compress(DATA)] * 3)
    with pytest.warns(UserWarning, match=r"shuffle\(block=") as caught:
        for number in range(30):
            assert unpacked.read(number % 3) == DATA
            assert len(copies(cache)) <= 2
    assert len(caught) == 1


@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 5), lambda path: shutil.rmtree(path.parent)])
def test_a_damaged_or_deleted_copy_is_made_again(shards, cache, harm):
    unpacked = shards(gzip.compress(DATA))
    unpacked.read(0)
    harm(copies(cache)[0])
    assert unpacked.read(0) == DATA


def test_a_changed_original_is_an_error(shards, tmp_path):
    unpacked = shards(gzip.compress(DATA))
    unpacked.read(0)
    (tmp_path / "0.bin").write_bytes(gzip.compress(b"other"))
    with pytest.raises(LoaderError, match=r"0\.bin has changed"):
        unpacked.read(0)


@pytest.mark.parametrize("pack", CODECS)
def test_bad_streams_leave_nothing(shards, cache, pack):
    good = pack(DATA)
    unpacked = shards(good[:-3], good[:2000] + bytes(50) + good[2050:])
    with pytest.raises(LoaderError, match=rf"0\.bin is truncated.*offset {len(good) - 3:,}"):
        unpacked.read(0)
    with pytest.raises(LoaderError, match=r"1\.bin is (damaged|truncated)"):
        unpacked.read(1)
    assert not copies(cache)


def test_a_bomb_is_stopped_at_the_limit(shards, cache, limit):
    limit("unpacked_shard_bytes", 5000)
    with pytest.raises(LoaderError, match=r"is 6,000, past.*jl\.limits\.unpacked_shard_bytes"):
        shards(gzip.compress(bytes(10_000_000))).size(0)
    assert not copies(cache)


def test_a_full_disk_leaves_nothing(shards, cache):
    unpacked, before = shards(gzip.compress(bytes(3_000_000))), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(LoaderError, match=r"Cannot unpack.*JAX_LOADER_CACHE"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, before[1]))
        try:
            unpacked.size(0)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not copies(cache)
    assert unpacked.size(0) == 3_000_000


@pytest.mark.parametrize("pack", CODECS)
def test_a_damaged_second_stream_is_not_taken_for_the_end(shards, pack):
    second = bytearray(pack(DATA[999:]))
    second[1] ^= 0xFF
    with pytest.raises(LoaderError, match=r"is damaged|is truncated"):
        shards(pack(DATA[:999]) + second).read(0)
