"""For every reader, 64 records that all hold a 1, but for one that holds a 7. Moving it changes no file's size."""

import json
import os
import struct
import wave
from collections.abc import Callable
from typing import NamedTuple

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xarray
import zarr

import jax_loader as jl
from tests.formats.shard_files import example, write_array_record, write_tfrecord
from tests.frozen.release_1 import write_tar
from tests.support import encoded

COUNT = 64
PICTURES = {n: encoded(np.full((2, 2, 3), n, np.uint8), "BMP") for n in (1, 7)}
SEVEN = PICTURES[7]


class Dataset(NamedTuple):
    write: Callable
    read: Callable
    is_seven: Callable = lambda record: int(record["x"]) == 7
    renamed: tuple[str, str] | None = None  # A new name that changes the order.


def written(dataset, folder, seven):
    """With every time fixed, as builds and archives leave them."""
    folder.mkdir(exist_ok=True)
    dataset.write(folder, [7 if at == seven else 1 for at in range(COUNT)])
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))
    return folder


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def sharded(name, write, read, *is_seven):
    def both(folder, xs):
        for number in range(2):
            write(put(folder / name.format(number), b""), xs[32 * number :][:32])

    return Dataset(both, read, *is_seven)._replace(renamed=(name.format(0), name.format(2)))


def lines(values):
    return "".join(f"{value}\n" for value in values)


def parquet(path, **columns):
    pq.write_table(pa.table(columns), put(path, b""), compression="none", use_dictionary=False)


def arrow(path, xs):
    with pa.ipc.new_stream(str(path), (table := pa.table({"x": xs})).schema) as writer:
        writer.write_table(table)


def photos(folder, xs, name="{:02}.bmp"):
    return [put(folder / name.format(at), PICTURES[x]).name for at, x in enumerate(xs)]


def sounds(folder, xs):
    for at, x in enumerate(xs):
        with wave.open(str(put(folder / f"a/{at:02}.wav", b"")), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(bytes([x] * 16))


def coco(folder, xs):
    images = [{"id": at, "file_name": it, "width": 2, "height": 2} for at, it in enumerate(photos(folder / "i", xs))]
    boxes = [{"id": at, "image_id": at, "category_id": 1, "bbox": [0, 0, 1, 1]} for at in range(COUNT)]
    put(folder / "a.json", json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "a"}]}))


def megatron(folder, xs):
    """Only the index changes."""
    put(folder / "a.bin", bytes(2 * sum(xs)))
    tables = np.array(xs, "<i4"), 2 * (np.cumsum(xs) - xs).astype("<i8"), np.arange(COUNT + 1, dtype="<i8")
    put(folder / "a.idx", b"".join([struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, COUNT, COUNT + 1), *map(bytes, tables)]))


def hdf5(path, xs):
    with h5py.File(path, "w") as file:
        file["x"] = xs


def zarr_group(folder, xs):
    array = zarr.open_group(folder / "a.zarr", mode="w").create_array(
        "x", shape=(COUNT,), dtype="i4", chunks=(8,), compressors=None, dimension_names=["row"]
    )
    array[:] = xs


def described(folder, xs):
    names = photos(folder / "train", [1] * COUNT)
    put(folder / "train/metadata.csv", lines(["file_name,x", *map("{},{}".format, names, xs)]))


def described_photos(folder, xs):
    put(folder / "train/metadata.csv", lines(["file_name,x", *map("{},0".format, photos(folder / "train", xs))]))


def tfds(folder, xs):
    tensor = {"tensor": {"shape": {}, "dtype": "int64", "encoding": "none"}}
    put(folder / "features.json", json.dumps({"featuresDict": {"features": {"x": tensor}}}))
    splits = [{"name": "train", "shardLengths": [str(COUNT)]}]
    put(folder / "dataset_info.json", json.dumps({"name": "d", "version": "1.0.0", "splits": splits}))
    write_tfrecord(folder / "d-train.tfrecord-00000-of-00001", [example(x=x) for x in xs])


def lerobot(folder, xs, tasks):
    rows = list(range(COUNT))
    parquet(folder / "data/chunk-000/a.parquet", x=xs, episode_index=[0] * COUNT, frame_index=rows, task_index=rows)
    info = {"codebase_version": "v2.0", "fps": 10, "chunks_size": 2, "features": {"x": {"dtype": "int64"}}}
    put(folder / "meta/info.json", json.dumps(info))
    put(folder / "meta/episodes.jsonl", '{"episode_index": 0}\n')
    put(folder / "meta/tasks.jsonl", lines(json.dumps({"task_index": at, "task": str(tasks[at])}) for at in rows))


def npy(folder, xs):
    np.save(folder / "x.npy", xs)


def cache(folder, xs):
    jl.from_arrays({"x": xs}).cache(folder, rebuild=True)


class Rows(jl.Reader):
    def __init__(self, xs):
        self.xs = xs

    def __len__(self):
        return len(self.xs)

    def read(self, indices, wanted):
        return {"x": self.xs[indices]}


def has_the_photo(record):
    return bytes(record["image"]) == SEVEN


DATASETS = {
    "text": sharded("{}.txt", lambda at, xs: put(at, lines(xs)), jl.read_text, lambda it: it["text"] == "7"),
    "csv": sharded("{}.csv", lambda at, xs: put(at, lines(["x,y", *map("{},0".format, xs)])), jl.read_manifest),
    "jsonl": sharded("{}.jsonl", lambda at, xs: put(at, lines(json.dumps({"x": x}) for x in xs)), jl.read_manifest),
    "numpy": sharded("{}.npz", lambda at, xs: np.savez(at, x=xs), jl.read_numpy),
    "parquet": sharded("{}.parquet", lambda at, xs: parquet(at, x=xs), jl.read_parquet),
    "arrow": sharded("{}.arrow", arrow, jl.read_arrow),
    "hdf5": sharded("{}.h5", hdf5, lambda at: jl.read_hdf5(at / "*.h5")),
    "hub": sharded(
        "data/train-{}.parquet", lambda at, xs: parquet(at, x=xs), lambda at: jl.read_huggingface(at, "train")
    ),
    "tfrecord": sharded("{}.tfrecord", lambda at, xs: write_tfrecord(at, [example(x=x) for x in xs]), jl.read_tfrecord),
    "array_record": sharded(
        "{}.array_record",
        lambda at, xs: write_array_record(at, [example(x=x) for x in xs], "group_size:1,uncompressed"),
        jl.read_array_record,
    ),
    "webdataset": sharded(
        "{}.tar",
        lambda at, xs: write_tar(at, {f"{at.stem}{n}.txt": b"7" * x for n, x in enumerate(xs)}),
        jl.read_webdataset,
        lambda it: len(it["txt"]) == 7,
    ),
    "tokens": sharded(
        "{}.bin",
        lambda at, xs: np.array(xs, "<u2").repeat(2).tofile(at),
        lambda at: jl.read_tokens(at, 2, dtype="uint16"),
        lambda it: it["tokens"][0] == 7,
    ),
    "megatron": Dataset(megatron, lambda at: jl.read_tokens(at / "a.bin", None), lambda it: len(it["tokens"]) == 7),
    "images": Dataset(lambda at, xs: photos(at / "a", xs), jl.read_images, has_the_photo, ("a/00.bmp", "a/99.bmp")),
    "audio": Dataset(sounds, jl.read_audio, lambda it: it["audio"][-1] == 7, ("a/00.wav", "a/99.wav")),
    "videos": Dataset(
        lambda at, xs: photos(at / "a", xs, "{:02}.mp4"),
        lambda at: jl.read_videos(at).map(lambda it: {"image": bytes(it["video"])}),
        has_the_photo,
        ("a/00.mp4", "a/99.mp4"),
    ),
    "linked files": Dataset(
        lambda at, xs: put(at / "a.csv", lines(["image", *photos(at, xs)])),
        lambda at: jl.read_manifest(at / "a.csv", files=["image"]),
        has_the_photo,
    ),
    "coco": Dataset(coco, lambda at: jl.read_coco(at / "a.json", at / "i"), has_the_photo),
    "hub folders": Dataset(
        lambda at, xs: (photos(at / "train/a", xs[:32]), photos(at / "train/b", xs[32:])),
        lambda at: jl.read_huggingface(at, "train"),
        has_the_photo,
    ),
    "metadata.csv": Dataset(described, lambda at: jl.read_huggingface(at, "train")),
    "described photos": Dataset(described_photos, lambda at: jl.read_huggingface(at, "train"), has_the_photo),
    "tfds": Dataset(tfds, lambda at: jl.read_tfds(at, "train")),
    "lerobot": Dataset(lambda at, xs: lerobot(at, xs, [1] * COUNT), jl.read_lerobot),
    "lerobot tasks": Dataset(
        lambda at, xs: lerobot(at, [1] * COUNT, xs),
        lambda at: jl.read_lerobot(at, task=True),
        lambda it: it["task"] == "7",
    ),
    "zarr": Dataset(zarr_group, lambda at: jl.read_zarr(at / "a.zarr")),
    "a zarr array": Dataset(zarr_group, lambda at: jl.from_arrays({"x": zarr.open_array(at / "a.zarr/x")})),
    "xarray": Dataset(
        zarr_group, lambda at: jl.from_xarray(xarray.open_zarr(at / "a.zarr", consolidated=False), "row")
    ),
    "arrays": Dataset(npy, lambda at: jl.from_arrays({"x": np.load(at / "x.npy")})),
    "a memory map": Dataset(npy, lambda at: jl.from_arrays({"x": np.load(at / "x.npy", mmap_mode="r")})),
    "sequence": Dataset(npy, lambda at: jl.from_sequence([{"x": x} for x in np.load(at / "x.npy").tolist()])),
    "reader": Dataset(npy, lambda at: jl.from_reader(Rows(np.load(at / "x.npy")))),
    "cache": Dataset(cache, jl.read_cache),
}
