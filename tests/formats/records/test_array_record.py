import multiprocessing
import os
import warnings

import fsspec
import numpy as np
import psutil
import pytest

from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._formats.records.array_record import ArrayRecordReader
from jax_loader._formats.records.array_record_file import Decoder
from tests.formats.shard_files import (
    array_record_library,
    assert_examples_match,
    example,
    flip_byte,
    records,
    write_array_record,
)


@pytest.fixture(params=["local", "remote"])
def read(request, tmp_path):
    def reader(raw=True):
        if request.param == "local":
            return ArrayRecordReader(tmp_path, raw)
        fsspec.filesystem("memory").put(str(tmp_path), "/array_record", recursive=True)
        request.addfinalizer(lambda: fsspec.filesystem("memory").rm("/array_record", recursive=True))
        return ArrayRecordReader("memory://array_record", raw)

    return reader


@pytest.mark.parametrize(
    "options",
    [
        "",
        "group_size:1",
        "group_size:1,uncompressed",
        "group_size:1,uncompressed,transpose:true",
        "group_size:1,uncompressed,pad_to_block_boundary:true",
        "group_size:3,brotli:1",
        "group_size:4,snappy",
        "group_size:5,transpose:true",
        "group_size:2,uncompressed,pad_to_block_boundary:true",
    ],
)
def test_writer_options(tmp_path, read, options):
    rng = np.random.default_rng(0)
    expected = [{"id": i, "data": rng.bytes(size)} for i, size in enumerate([0, 10, 70_000, 300, 140_000, 1, 5] * 2)]
    for name, part in {"a": expected[:11], "b": [], "c": expected[11:]}.items():
        write_array_record(tmp_path / name, [example(**record) for record in part], options)
    order = [*rng.permutation(14), 3, 3]
    assert records(read(raw=False), order) == [expected[index] for index in order]


def test_chunk_headers_at_every_distance_from_a_block_boundary(tmp_path, read):
    stored = [[bytes(size), b"next", b"last"] for size in range(65536 - 160, 65536 - 100)]
    for number, part in enumerate(stored):
        write_array_record(tmp_path / f"{number:02}", part, "group_size:1,uncompressed")
    assert [record["record"] for record in records(read())] == [record for part in stored for record in part]


def test_verbatim_records_are_read_without_the_library_wherever_blocks_cut_them(tmp_path, read, monkeypatch):
    rng = np.random.default_rng(0)
    stored = [[rng.bytes(size), b"next", rng.bytes(140_000)] for size in range(65536 - 220, 65536 - 100)]
    for number, part in enumerate(stored):
        write_array_record(tmp_path / f"{number:03}", [example(x=x) for x in part], "group_size:1,uncompressed")
    reader = read(raw=False)
    monkeypatch.setattr(Decoder, "decode", None)
    assert [record["x"] for record in records(reader)] == [x for part in stored for x in part]


def test_a_verbatim_record_is_checked_at_every_read(tmp_path, limit):
    path = write_array_record(tmp_path / "x", [example(x=b"first"), example(x=b"second")], "group_size:1,uncompressed")
    reader, before = ArrayRecordReader(path), path.stat()
    flip_byte(path, path.read_bytes().index(b"second"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(BadRecord, match=r"offset \d+, fails its checksum"):
        records(reader, [0, 1])
    assert records(reader, [0]) == [{"x": b"first"}]
    limit("record_bytes", 5)
    with pytest.raises(BadRecord, match="record_bytes"):
        records(reader, [0])


def test_chunks_with_more_records_than_bytes(tmp_path, read):
    write_array_record(tmp_path / "x", [b""] * 70_000 + [b"last"], "group_size:65480")
    assert records(read(), [0, 70_000]) == [{"record": b""}, {"record": b"last"}]


def test_a_bad_chunk_spoils_only_itself(tmp_path, read, limit):
    limit("record_bytes", 1000)
    stored = [example(x=value) for value in (b"first", b"second", bytes(2000), b"last")]
    path = write_array_record(tmp_path / "x", stored, "group_size:1,uncompressed")
    flip_byte(path, path.read_bytes().index(b"second"))
    reader = read(raw=False)
    with pytest.raises(BadRecord, match=r"offset \d+, is damaged.*hash mismatch"):
        records(reader, [0, 1])
    with pytest.raises(BadRecord, match=r"jl\.limits\.record_bytes"):
        records(reader, [2])
    assert records(reader, [3, 0]) == [{"x": b"last"}, {"x": b"first"}]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: os.truncate(path, 100_000), "truncated: it stops at offset 100,000"),
        (lambda path: os.truncate(path, 65_536), "truncated: it stops at offset 65,536"),
        (lambda path: flip_byte(path, 76), "no valid chunk at offset 64"),
        (lambda path: flip_byte(path, 89), "is damaged"),
        (lambda path: flip_byte(path, 170), "cannot be read"),
        (lambda path: path.write_text("<html>Not found</html>"), "not an ArrayRecord file"),
    ],
)
def test_bad_shards(tmp_path, read, harm, message):
    harm(write_array_record(tmp_path / "shard", [b"a"], "group_size:1,uncompressed"))
    with pytest.raises(LoaderError, match=f"shard .*{message}"):
        read()


def test_open_files_are_bounded_and_freed(tmp_path, read, limit):
    limit("open_files", 4)
    for number in range(12):
        write_array_record(tmp_path / f"{number:02}", [b"%d" % number])
    reader = read()
    before = psutil.Process().num_fds()
    assert records(reader) == records(reader) == [{"record": b"%d" % number} for number in range(12)]
    assert psutil.Process().num_fds() <= before + 4
    del reader
    assert psutil.Process().num_fds() <= before


def test_a_forked_child_can_read(tmp_path, read):
    write_array_record(tmp_path / "x", [b"a", b"b", b"c"])
    reader = read()
    expected = records(reader)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(records(reader) != expected))
    with warnings.catch_warnings(action="ignore"):
        child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_real_shards_match_the_library(shared):
    def stored(folder):
        readers = map(array_record_library().ArrayRecordReader, map(str, sorted(folder.glob("*.array_record*"))))
        return [record for reader in readers for record in reader.read_all()]

    c4, digits = shared / "arrayrecord/c4", shared / "arrayrecord/digits"
    assert_examples_match(ArrayRecordReader([c4 / "*-train.*", c4 / "*-validation.*"]), stored(c4))
    assert records(ArrayRecordReader(digits, raw=True)) == [{"record": record} for record in stored(digits)]
