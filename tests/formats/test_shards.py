"""What holds for every shard format, on disk and on S3."""

import os
import pickle
import threading

import numpy as np
import pytest

import jax_loader as jl
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._formats.records.array_record import ArrayRecordReader, read_array_record
from jax_loader._formats.records.tfrecord import TFRecordReader, read_tfrecord
from jax_loader._formats.webdataset.reader import WebDatasetReader, read_webdataset
from jax_loader._storage import blocks, files
from jax_loader._storage.files import Window
from tests.formats.shard_files import example, flip_byte, records, write_array_record, write_tar, write_tfrecord

RECORDS = [{"jpg": np.random.default_rng(i).bytes(3000), "cls": i} for i in range(48)]


def write(reader, folder, expected=RECORDS):
    for number, part in enumerate([expected[:20], expected[20:]]):
        path = folder / f"shard-{number}"
        if reader is WebDatasetReader:
            write_tar(path, [(f"{r['cls']}.{k}", b"%d" % v if k == "cls" else v) for r in part for k, v in r.items()])
        elif reader is TFRecordReader:
            write_tfrecord(path, [example(**record) for record in part])
        else:
            options = "group_size:1" + ",uncompressed" * (reader is UncompressedReader)
            write_array_record(path, [example(**record) for record in part], options)
    return folder


class UncompressedReader(ArrayRecordReader):
    """Stands for shards that are written uncompressed, whose records take another path."""


@pytest.fixture(params=[WebDatasetReader, TFRecordReader, ArrayRecordReader, UncompressedReader])
def reader(request):
    return request.param


@pytest.fixture
def remote(reader, bucket, proxy):
    write(reader, bucket.folder)
    return lambda: reader(bucket.url, storage_options=proxy.options)


def test_reopening_scans_nothing_until_the_data_changes(reader, tmp_path, monkeypatch):
    reader(write(reader, tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(Window, "at", None)
        assert records(pickle.loads(pickle.dumps(reader(tmp_path)))) == RECORDS
    assert records(reader(write(reader, tmp_path, RECORDS[::-1]))) == RECORDS[::-1]


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 100), os.unlink])
def test_a_shard_that_changes_during_a_run_is_an_error(reader, tmp_path, change):
    opened = reader(write(reader, tmp_path))
    held = opened.read(np.array([47]), ("jpg",))
    change(tmp_path / "shard-1")
    with pytest.raises(LoaderError, match=r"shard-1 has (changed|vanished)"):
        records(opened, [47])
    assert held["jpg"] == [RECORDS[47]["jpg"]]
    assert records(opened, [0]) == RECORDS[:1]


def test_connections_dropped_mid_shard_change_nothing(reader, remote, bucket, proxy, no_pauses):
    proxy.drops, proxy.drop_after = 2, 30_000
    opened = remote()
    assert proxy.drops == 0
    assert opened.identity() == reader(bucket.folder).identity()
    proxy.drops = 2
    assert records(opened) == RECORDS
    assert proxy.drops == 0
    proxy.drops = 1000
    with pytest.raises(LoaderError, match="failed 6 times"):
        records(opened)


def test_a_lasting_failure_is_not_the_end_of_a_shard(remote, proxy, no_pauses):
    proxy.drops, proxy.drop_after = 1000, 30_000
    with pytest.raises(LoaderError, match="failed 6 times"):
        remote()
    proxy.drops = 0
    assert len(remote()) == 48


def test_a_batch_is_one_round_trip(remote, proxy, monkeypatch):
    monkeypatch.setattr(files, "_GAP", 2000)
    opened, indices = remote(), range(0, 48, 3)
    records(opened)
    proxy.requests.clear()
    proxy.gate = threading.Barrier(16, timeout=20)
    assert records(opened, indices) == RECORDS[::3]
    assert len(proxy.requests) == 16
    assert not proxy.gate.broken


def test_expected_blocks_are_fetched_whole(remote, proxy, monkeypatch):
    monkeypatch.setattr(blocks, "_PAGE_BYTES", 40_000)
    opened = pickle.loads(pickle.dumps(remote().expect_blocks(17)))
    for block in np.split(np.arange(48), [17, 34]):
        records(opened, block[::2])
        proxy.requests.clear()
        assert records(opened, block[::-1]) == [RECORDS[index] for index in block[::-1]]
        assert not proxy.requests


@pytest.mark.parametrize("reader", [TFRecordReader, ArrayRecordReader, UncompressedReader])
def test_a_bad_neighbour_in_a_block_does_no_harm(reader, remote, bucket):
    path = bucket.folder / "shard-0"
    flip_byte(path, path.read_bytes().index(RECORDS[1]["jpg"][1000:1020]))
    opened = remote().expect_blocks(8)
    assert records(opened, [0, 2]) == [RECORDS[0], RECORDS[2]]
    with pytest.raises(BadRecord):
        records(opened, [1])


SOURCES = {WebDatasetReader: read_webdataset, TFRecordReader: read_tfrecord, ArrayRecordReader: read_array_record}
SOURCES[UncompressedReader] = read_array_record


def test_conformance(reader, tmp_path):
    jl.testing.check_source(SOURCES[reader](write(reader, tmp_path, RECORDS[:22])).shuffle())


def test_conformance_on_s3_in_blocks(reader, bucket):
    write(reader, bucket.folder, RECORDS[:22])
    jl.testing.check_source(SOURCES[reader](bucket.url, storage_options=bucket.options).shuffle(block=5), steps=3)


def test_a_bad_record_is_named(tmp_path):
    source = read_webdataset(write_tar(tmp_path / "x.tar", {"a.cls": b"1", "v1/b.cls": b"cat", "c.txt": b""}))
    with source.select("cls").compiled(1) as loader:
        first = loader.init()
        assert loader.step(first)[0]["cls"].tolist() == [1]
        with pytest.raises(jl.RecordError, match=r"x\.tar:v1/b.*\.cls member.*not a whole number"):
            loader.step(loader.seek(first, step=1))
        with pytest.raises(jl.RecordError, match=r"x\.tar:c.*cls"):
            loader.step(loader.seek(first, step=2))
