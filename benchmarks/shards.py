"""The benchmark's photos in each format, written by that format's own library, and our sources of them."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax_loader as jl
from benchmarks.work import listing

RECORDS, PER_SHARD, BLOCK = 4096, 512, 64
_CACHE_SHARE = 1 / 3  # Of the data, so that blocks are really fetched again in each epoch.


def _records(folder: Path, shard: int) -> Iterator[tuple[bytes, int]]:
    files, labels = listing(folder)
    for number in range(shard * PER_SHARD, (shard + 1) * PER_SHARD):
        yield Path(files[number % len(files)]).read_bytes(), labels[number % len(files)]


def _write_tar(path: Path, records: Iterator[tuple[bytes, int]]) -> None:
    with tarfile.open(path, "w") as tar:
        for number, (image, label) in enumerate(records):
            for name, data in (f"{number}.jpg", image), (f"{number}.cls", b"%d" % label):
                member = tarfile.TarInfo(name)
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def _write_tfrecord(path: Path, records: Iterator[tuple[bytes, int]]) -> None:
    from tfrecord import TFRecordWriter

    writer = TFRecordWriter(str(path))
    for image, label in records:
        writer.write({"image": (image, "byte"), "label": (label, "int")})
    writer.close()


def _write_array_record(path: Path, records: Iterator[tuple[bytes, int]]) -> None:
    from array_record.python.array_record_module import ArrayRecordWriter
    from tfrecord import TFRecordWriter

    writer = ArrayRecordWriter(str(path), "group_size:1,uncompressed")
    for image, label in records:
        writer.write(TFRecordWriter.serialize_tf_example({"image": (image, "byte"), "label": (label, "int")}))
    writer.close()


def _write_parquet(path: Path, records: Iterator[tuple[bytes, int]]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    images, labels = zip(*records, strict=True)
    table = pa.table({"image": images, "label": labels})
    pq.write_table(table, path, row_group_size=BLOCK, use_dictionary=False)


FORMATS = {
    "tar": (_write_tar, jl.read_webdataset),
    "TFRecord": (_write_tfrecord, jl.read_tfrecord),
    "ArrayRecord": (_write_array_record, jl.read_array_record),
    "Parquet": (_write_parquet, jl.read_parquet),
}


def written(folder: Path, scratch: Path, kind: str) -> Path:
    target = scratch / "shards" / kind
    if not target.exists():
        target.mkdir(parents=True)
        for shard in range(RECORDS // PER_SHARD):
            FORMATS[kind][0](target / f"{shard}.{kind.lower()}", _records(folder, shard))
    return target


def from_folder(folder: Path) -> jl.Source:
    return jl.read_images(folder).shuffle()


def cached(folder: Path, scratch: Path, **sides: int) -> jl.Source:
    name = "-".join(f"{side}-{length}" for side, length in sides.items())
    return jl.read_images(folder).cache(scratch / name, **sides) if sides else jl.read_images(folder)


def shuffled(open_source: Callable[[], jl.Source]) -> jl.Source:
    return open_source().shuffle()


def from_cache(folder: Path, scratch: Path) -> jl.Source:
    return cached(folder, scratch, max_side=256).shuffle()


def from_shards(folder: Path, scratch: Path, kind: str, s3: dict[str, Any] | None = None) -> jl.Source:
    """A full shuffle, except where reads come in blocks."""
    local = written(folder, scratch, kind)
    jl.limits.block_cache_bytes = int(_CACHE_SHARE * sum(shard.stat().st_size for shard in local.iterdir()))
    source = FORMATS[kind][1](f"s3://shards/{kind}" if s3 else local, storage_options=s3)
    source = source.rename({"jpg": "image", "cls": "label"}) if kind == "tar" else source
    return source.shuffle(block=BLOCK if s3 or kind == "Parquet" else None)


def first_tar(folder: Path, scratch: Path) -> Path:
    return min(written(folder, scratch, "tar").iterdir())


def images_from_tar(folder: Path, scratch: Path) -> jl.Source:
    return jl.read_webdataset(first_tar(folder, scratch)).rename({"jpg": "image", "cls": "label"}).shuffle()


def cached_as_files(folder: Path, scratch: Path) -> Path:
    """The very JPEGs that the cache holds, for a peer to read."""
    for number, record in enumerate(from_cache(folder, scratch)):
        (target := scratch / "small" / str(record.get("label", 0))).mkdir(parents=True, exist_ok=True)
        (target / f"{number}.jpg").write_bytes(record["image"])
    return scratch / "small"
