"""Coverage-guided fuzzing of the shard and storage parsers. It needs `pip install atheris`.

    python fuzz/shards.py TARGET [-max_total_time=60]

Any error but the parser's documented one is a finding, as is a hang or an allocation past 1 GiB.
"""

import bz2
import contextlib
import gzip
import io
import lzma
import tarfile
import zlib
from pathlib import Path

import atheris
import numpy as np
from runner import SCRATCH, fuzz

with atheris.instrument_imports(include=["jax_loader._formats", "jax_loader._storage"], enable_loader_override=False):
    from jax_loader._base.errors import BadRecord, LoaderError
    from jax_loader._base.limits import limits
    from jax_loader._formats.records import array_record_file as array_record_file
    from jax_loader._formats.records import example, example_proto, tfrecord
    from jax_loader._formats.webdataset.members import index_tar
    from jax_loader._formats.webdataset.values import decoding
    from jax_loader._storage import index as index_file
    from jax_loader._storage import unpack
    from jax_loader._storage.files import Window

TFRECORDS = Path(__file__).parents[1] / "tests/formats/data/tfrecord"
FIELDS = ["cls", "txt", "json", "npy", "json.gz"]


def window(data):
    return Window(lambda start, stop: data[start:stop], len(data), local=True)


def tar(data):
    mended = bytearray(data)  # Checksums would keep the fuzzer out of everything behind them.
    for at in range(0, len(data) - 511, 512):
        if data[at + 257 : at + 262] == b"ustar":
            mended[at + 148 : at + 156] = b"%06o\0 " % (sum(data[at : at + 148] + data[at + 156 : at + 512]) + 256)
    with contextlib.suppress(LoaderError):
        found = index_tar(window(bytes(mended)), "x")
        assert ((found["starts"] >= 0) & (found["starts"] <= found["stops"]) & (found["stops"] <= len(data))).all()
        list(found["keys"]), list(found["fields"])


def tar_seeds():
    for format in tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT:
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as archive:
            for name, link in ("a.jpg", ""), ("é/" * 50 + "a.cls", ""), ("b.jpg", "a.jpg"):
                info = tarfile.TarInfo(name)
                info.size, info.type, info.linkname = (0, tarfile.LNKTYPE, link) if link else (1, tarfile.REGTYPE, "")
                archive.addfile(info, io.BytesIO(b"1"))
        yield file.getvalue()[:4608]


def member(data):
    with contextlib.suppress(ValueError):
        decoding(FIELDS[sum(data[:1]) % len(FIELDS)])[1](memoryview(data)[1:])


def member_seeds():
    np.save(file := io.BytesIO(), np.ones((2, 3), ">f2"))
    for kind, data in enumerate([b"7", b"\xff\xfea\0", b'{"a": ["\\""]}', file.getvalue(), gzip.compress(b"[1]")]):
        yield bytes([kind]) + data


def records(data):
    with contextlib.suppress(LoaderError):
        found = tfrecord.index_tfrecord(window(data), "x", raw=False)
        assert (found["starts"] + found["sizes"] <= len(data)).all()


def records_seeds():
    return (path.read_bytes() for path in TFRECORDS.glob("[xs]*"))


def examples(data):
    parts, survey = data.split(b"|||"), example.Survey("x")
    for part in parts[:-1] or parts:
        survey.add(part)
    with contextlib.suppress(BadRecord):
        example.example_columns(parts, example.schema_of([survey.to_json()]))


def views(data):
    """Lifting values out of a record changes nothing that protobuf alone would give."""

    def parsed(large):
        example_proto.LARGE = large
        with contextlib.suppress(BadRecord):
            opened = {name: example_proto.contents(it) for name, it in example_proto.parse_example(data)[0].items()}
            return {
                name: (kind, [bytes(value) if kind == "bytes" else repr(value) for value in values])
                for name, (kind, values) in opened.items()
            }

    assert parsed(0) == parsed(1 << 30)


def views_seeds():
    return (record for records in examples_seeds() for record in records.split(b"|||"))


def examples_seeds():
    for data in records_seeds():
        found = tfrecord.index_tfrecord(window(data), "x", raw=True)
        yield b"|||".join(data[at : at + size] for at, size in zip(found["starts"], found["sizes"], strict=True))


def array_record(data):
    """The input is the file's start and, in its last 128 bytes, the start of its last block."""
    whole = data[:-128].ljust(1 << 17, b"\0") + data[-128:].ljust(1 << 16, b"\0")
    with contextlib.suppress(LoaderError):
        footer = array_record_file.footer_offset(lambda start, stop: whole[start:stop], len(whole), "x")
        for chunk in array_record_file.chunks(window(whole), footer, "x"):
            assert chunk.start < chunk.stop <= footer
            np.array(chunk, np.int64)
            end = array_record_file.last_bytes(whole[chunk.start : chunk.stop], chunk.start, chunk.decoded_bytes)
            assert len(end) <= chunk.decoded_bytes


def array_record_seeds():
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(SCRATCH / "seed"), "group_size:2")
    for record in b"a", b"", b"ccc":
        writer.write(record)
    writer.close()
    data = (SCRATCH / "seed").read_bytes()
    yield data[:400] + data[-(1 << 16) :][:128]


def compressed(data):
    if codec := unpack._codec(data[:512], lambda head: False):
        with contextlib.suppress(LoaderError):
            for _, piece in zip(range(50), unpack._pieces(io.BytesIO(data), codec, "x"), strict=False):
                assert len(piece) <= unpack._PIECE


def compressed_seeds():
    return (module.compress(b"abc" * 50) * 2 for module in (gzip, zlib, bz2, lzma))


def index(data):
    (SCRATCH / "index").write_bytes(data[:8] + zlib.crc32(data[16:]).to_bytes(4, "little") + data[12:])
    index_file.map_arrays(SCRATCH / "index", "stamp")


def index_seeds():
    index_file.write_arrays(SCRATCH / "seed", "stamp", {"a": [np.arange(3)], "b": [np.ones((1, 2), np.uint8)]})
    yield (SCRATCH / "seed").read_bytes()


if __name__ == "__main__":
    limits.record_bytes = 1 << 24
    fuzz(globals(), (tar, member, records, examples, views, array_record, compressed, index))
