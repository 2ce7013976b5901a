import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._formats.records import tfrecord as checksums
from jax_loader._formats.records.tfrecord import TFRecordReader
from tests.formats.shard_files import assert_examples_match, example, flip_byte, records, write_tfrecord

DATA = Path(__file__).parents[1] / "data" / "tfrecord"


@pytest.mark.parametrize("name", ["x.tfrecord-*", "gzip.tfrecord", "zlib.tfrecord", "*gzip.tfrecord"])
def test_shards_written_by_tensorflow(name):
    assert records(TFRecordReader(DATA / name)) == [
        {
            "id": i,
            "negative": -(2**40) - i,
            "pair": [i, i / 2],
            "name": b"record %d" % i,
            "boxes": [0.25, 0.5] if i == 6 else [i],
            "tags": [b"t"] * (i % 3),
            "tip": i if i % 2 else None,
            "never": None,
        }
        | ({"rare": 7} if i == 5 else {})
        for i in range(7)
    ]


def test_a_record_is_the_same_in_any_batch():
    reader = TFRecordReader(DATA / "x.tfrecord-*")
    together = reader.read(np.arange(7), None)
    for index in range(7):
        for name, (alone,) in reader.read(np.array([index]), None).items():
            assert repr(alone) == repr(together[name][index])
    assert (together["id"].dtype, together["pair"].dtype) == (np.int64, np.float32)
    assert [reader.fields()[name] for name in ("boxes", "name", "tags")] == ["number", "bytes", "object"]
    assert reader.key(5) == "x.tfrecord-00002-of-00003:1"


def test_sequence_examples():
    reader = TFRecordReader(DATA / "sequence.tfrecord")
    assert records(reader, [2]) == [
        {"id": 2, "sequence/id": [2, 2], "frames": [[0, 2], [1, 2]], "words": [b"w0", b"w1"], "ragged": [[], [0]]}
    ]
    assert reader.read(np.array([0]), ("frames",))["frames"][0].shape == (0, 2)


def test_unpacked_lists(tmp_path):
    def nest(number, payload):
        return bytes([number << 3 | 2, len(payload)]) + payload

    ints = nest(3, b"\x08\x05\x08" + b"\xff" * 9 + b"\x01")
    floats = nest(2, b"\x0d\0\0\xc0\x3f\x0d\0\0\0\xc0")
    record = nest(1, nest(1, nest(1, b"i") + nest(2, ints)) + nest(1, nest(1, b"f") + nest(2, floats)))
    reader = TFRecordReader(write_tfrecord(tmp_path / "x", [record]))
    assert records(reader) == [{"i": [5, -1], "f": [1.5, -2]}]
    assert_examples_match(reader, [record])


def test_raw_records_and_a_length_that_looks_like_gzip(tmp_path):
    stored = [bytes(0x088B1F), b"", b"not an example"]
    path = write_tfrecord(tmp_path / "x", stored)
    assert path.read_bytes().startswith(b"\x1f\x8b\x08")
    assert records(TFRecordReader(path, raw=True)) == [{"record": record} for record in stored]
    with pytest.raises(LoaderError, match="raw=True"):
        TFRecordReader(path)


def test_bad_records_spoil_only_themselves(tmp_path, limit):
    limit("record_bytes", 1000)
    stored = [example(x=0), example(x=1), b"\xff junk", example(x=b"3"), example(x=bytes(2000)), example(x=5)]
    flip_byte(path := write_tfrecord(tmp_path / "x", stored), 2 * len(stored[0]) + 27)
    reader = TFRecordReader(path)
    assert records(reader, [0, 5]) == [{"x": 0}, {"x": 5}]
    messages = ["checksum, at offset 30", "not a valid tf.Example", "'x' holds bytes, where.*int64", "record_bytes"]
    for index, message in enumerate(messages, 1):
        with pytest.raises(BadRecord, match=message):
            records(reader, [0, index])


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: os.truncate(path, 59), "truncated.*offset 59, inside record 1, which starts at offset 30"),
        (lambda path: os.truncate(path, 33), "truncated.*starts at offset 30"),
        (lambda path: flip_byte(path, 30), "damaged.*record 1, at offset 30"),
        (lambda path: path.write_text("<html>Not found</html>"), "not a TFRecord file"),
    ],
)
def test_bad_shards(tmp_path, harm, message):
    harm(write_tfrecord(tmp_path / "x.tfrecord", [example(x=0), example(x=1)]))
    with pytest.raises(LoaderError, match=rf"x\.tfrecord is {message}"):
        TFRecordReader(tmp_path)


def test_a_folder_may_hold_other_files(tmp_path):
    shutil.copy(DATA / "gzip.tfrecord", tmp_path / "train-00000-of-00001")
    for name in "dataset_info.json", "train-00000-of-00001.idx", "LICENSE", "label_map.pbtxt", "_SUCCESS":
        (tmp_path / name).write_text("something else")
    assert len(TFRecordReader(tmp_path)) == 7


def test_a_missing_extra_is_named(monkeypatch):
    checksums.crc32c.cache_clear()
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[tfrecord\]"'):
        TFRecordReader(DATA / "gzip.tfrecord")


@pytest.mark.parametrize("folder", ["raccoon", "mnist", "taxi_gzip", "c4", "torchdata", "grain"])
def test_real_shards_match_another_reader(shared, folder):
    from tfrecord.reader import tfrecord_iterator

    paths = sorted((shared / "tfrecord" / folder).glob("*record*"))
    compression = "gzip" if "gzip" in folder else None
    stored = [bytes(record) for path in paths for record in tfrecord_iterator(str(path), compression_type=compression)]
    if folder == "grain":
        assert records(TFRecordReader(paths, raw=True)) == [{"record": record} for record in stored]
    else:
        assert_examples_match(TFRecordReader(shared / "tfrecord" / folder), stored)
