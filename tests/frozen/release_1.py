"""Every reader's order and every preset's draws.

`python -m tests.frozen.release_1` wrote `release_1/` with the first release on the path.
"""

import datetime
import io
import json
import os
import shutil
import struct
import tarfile
import tempfile
import warnings
from pathlib import Path

import fsspec
import jax
import numpy as np
from PIL import Image

import jax_loader as jl
from jax_loader._state import table

STORED = Path(__file__).with_suffix("")
SEED = 2**40 + 7
AUGMENTS = ("rand_augment", "trivial_augment", "color_jitter", "grayscale", "blur", "erase")


def in_memory(folder):
    """An index goes by its data's path and modification times. In fsspec's memory, both can be fixed."""
    memory = fsspec.filesystem("memory")
    for file in filter(Path.is_file, folder.rglob("*")):
        name = f"/release_1/{folder.name}/{file.relative_to(folder).as_posix()}"
        memory.pipe(name, file.read_bytes())
        memory.store[name].created = memory.store[name].modified = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)
    return f"memory://release_1/{folder.name}"


def numbers(count, start=0):
    return jl.from_arrays({"x": np.arange(start, start + count)})


def sizes(record):
    return {name: len(value) if isinstance(value, str | bytes) else np.sum(value) for name, value in record.items()}


def all_but_fives(record):
    return {"x": record["x"] + 0 // int(record["x"] % 5)}


def letters(text):
    return list(text.encode())


def tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(STORED / "data/tokenizer.json"))


def readers(at):
    """Each takes no argument, so that a test opens only what it needs."""
    return {
        "images": lambda: jl.read_images(f"{at}/images"),
        "audio": lambda: jl.read_audio(f"{at}/audio"),
        "webdataset": lambda: jl.read_webdataset(f"{at}/webdataset"),
        "tfrecord": lambda: jl.read_tfrecord(f"{at}/tfrecord"),
        "raw tfrecord": lambda: jl.read_tfrecord(f"{at}/tfrecord", raw=True),
        "array_record": lambda: jl.read_array_record(f"{at}/array_record"),
        "parquet": lambda: jl.read_parquet(f"{at}/parquet"),
        "arrow": lambda: jl.read_arrow(f"{at}/arrow"),
        "csv": lambda: jl.read_manifest(f"{at}/table.csv", files=["image"], label="kind"),
        "json lines": lambda: jl.read_manifest(f"{at}/table.jsonl", label="kind"),
        "numpy": lambda: jl.read_numpy(f"{at}/numpy"),
        "text": lambda: jl.read_text(f"{at}/text", skip_blank=True),
        "token windows": lambda: jl.read_tokens(f"{at}/flat.bin", 5, dtype="uint16", overlap=1),
        "megatron": lambda: jl.read_tokens(f"{at}/megatron.bin", None),
        "coco": lambda: jl.read_coco(f"{at}/coco.json", f"{at}/images"),
    }


def loaders(at):
    read = readers(at)

    def lines():
        return read["text"]().shuffle().tokenize(letters, bos=1, eos=2)

    def mixture(weights=None):
        return jl.mix({"a": numbers(9).shuffle(), "b": numbers(4, 50)}, weights)

    def stream():
        return jl.from_iterable(lambda seed: [{"x": seed % 100 + at} for at in range(7)])

    def noisy(batch, key):
        return batch | {"bits": jax.random.bits(key, (4,))}

    def chunks():
        return jl.from_step(lambda key: 0, lambda at: ({"x": at + np.arange(3)}, at + 3), chunk=3, length=10)

    policies = {
        policy: lambda policy=policy: numbers(11).shuffle().compiled(4, last_batch=policy)
        for policy in ("pad", "drop", "partial")
    }
    errors = {
        policy: lambda policy=policy: numbers(23).map(all_but_fives).shuffle().compiled(4, on_error=policy)
        for policy in ("mask", "replace")
    }
    sources = {
        **{name: lambda opened=opened: opened().shuffle().map(sizes) for name, opened in read.items()},
        "sequence": lambda: jl.from_sequence([(at, at * at) for at in range(13)]).shuffle(),
        "renamed": lambda: numbers(13).rename({"x": "y"}).select("y")[::-2].shuffle(),
        "take": lambda: numbers(30).shuffle().take(7),
        "take of a mix": lambda: mixture().take(7),
        "take of a counted stream": lambda: chunks().take(7),
        "schedule": lambda: mixture({0: {"a": 1, "b": 0}, 22: {"a": 1, "b": 3}}),
        "concat of streams": lambda: jl.concat([stream(), numbers(3)]),
        "zip of streams": lambda: jl.zip({"a": stream(), "b": numbers(7).shuffle()}),
        "filtered stream": lambda: stream().filter(lambda record: record["x"] % 3),
        "chunks": chunks,
        "in memory": lambda: numbers(13).cache(memory=10**6).shuffle(),
        "tokenizer": lambda: read["text"]().shuffle().tokenize(tokenizer()).pad(6, truncate=True),
        "grouped text": lambda: lines().pad(24, buckets=[8, 16], group=8),
        "packed text": lambda: lines().pack(16, window=4),
        "packed documents": lambda: read["megatron"]().shuffle().pack(6),
        **{
            f"best_fit, {rule}": lambda rule=rule: lines().pack(
                12, strategy="best_fit", overlong=rule, window=8, keep_ends=False
            )
            for rule in ("truncate", "split", "drop")
        },
    }
    return {
        **{name: lambda source=source: source().compiled(4) for name, source in sources.items()},
        **policies,
        **errors,
        "jax_transform": lambda: numbers(11).compiled(4, jax_transform=noisy),
    }


def run(loader):
    """The state at step 5, and the batches and origins that follow it."""
    with loader, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Masked a bad|Replaced a bad|from_iterable")
        state = loader.seek(loader.init(SEED), step=5)
        origins = [origin and np.ravel(origin)[0].index for origin in loader.origins(state)]
        batches = [{name: array.tolist() for name, array in batch.items()} for batch, _ in loader.iterate(state, 3)]
    return {"state": [leaf.tolist() for leaf in in_format_1(state)], "origins": origins, "batches": batches}


def in_format_1(state):
    """The state's arrays, less what later formats add."""
    leaves = jax.tree.leaves(state)
    if leaves[0][1] == 1:
        return leaves
    outlines, place, step, _ = state._known
    return table.encode(
        outlines, place._replace(cursors=tuple(map(_earlier, outlines, place.cursors))), step, version=1
    )


def _earlier(outline, cursor):
    extra = cursor.extra[:8] if outline.order[0] == "pack" else cursor.extra
    return cursor._replace(extra=extra, children=tuple(map(_earlier, outline.children, cursor.children)))


def restored(loader, stored):
    """The batches that follow the state in what `run` gave."""
    with loader, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Masked a bad|Replaced a bad|from_iterable")
        state = loader.restore(dict(zip(("header", "nodes", "payload"), stored["state"], strict=True)))
        assert state == loader.seek(loader.init(SEED), step=5)
        return [{name: array.tolist() for name, array in batch.items()} for batch, _ in loader.iterate(state, 3)]


def presets(at):
    """Each gives a source and the arguments of `compiled`."""
    vision, read = jl.vision, readers(at)

    def masked(record):
        return record | {"mask": np.arange(48, dtype=np.uint8).reshape(6, 8).repeat(8, 0).repeat(8, 1)}

    def decoded(record):
        return record | {"image": np.asarray(Image.open(io.BytesIO(record["image"])))}

    def clips():
        return jl.from_sequence([{"video": (STORED / "data/clip.webm").read_bytes()}] * 3)

    def case(source, transform, **more):
        return lambda: (source(), {"transform": transform, **more})

    photos, raw = read["images"], {"dtype": "uint8"}
    return {
        "train": case(photos, vision.train(24, **raw)),
        "train, normalised": case(photos, vision.train(12)),
        "train, bicubic": case(photos, vision.train((16, 20), interpolation="bicubic", scale=(0.5, 1), **raw)),
        "train, arrays": case(lambda: photos().map(decoded), vision.train(16, **raw)),
        "eval": case(photos, vision.eval(16, **raw)),
        **{f"train, {name}": case(photos, vision.train(24, augment=name, **raw)) for name in AUGMENTS},
        "train, several": case(photos, vision.train(24, augment=["color_jitter", "erase"], **raw)),
        "views": case(photos, vision.views(16, **raw)),
        "mixup": case(photos, vision.train(12, **raw), jax_transform=vision.mixup(2)),
        "cutmix": case(photos, vision.train(12, **raw), jax_transform=vision.cutmix(2)),
        **{
            f"{name}, train={train}": case(source, preset(train))
            for train in (True, False)
            for name, (source, preset) in {
                "detection": (read["coco"], lambda train: vision.detection(16, train=train, max_boxes=3, **raw)),
                "segmentation": (
                    lambda: photos().map(masked),
                    lambda train: vision.segmentation(16, train=train, **raw),
                ),
                "video": (clips, lambda train: vision.video(2, 12, stride=2, train=train, **raw)),
                "log_mel": (read["audio"], lambda train: jl.audio.log_mel(6, mels=8, train=train)),
            }.items()
        },
    }


def drawn(case):
    source, options = case()
    with source.shuffle().compiled(16, **options) as loader:
        batch, _ = loader.step(loader.seek(loader.init(SEED), step=5))
    return {name: np.asarray(array) for name, array in batch.items()}


def misread(at):
    """Files that the first release read wrongly. Their indexes are stored, and must never serve that reading."""
    return {
        "colons": lambda: jl.read_manifest(f"{at}/colons.csv"),
        "prose": lambda: jl.read_manifest(f"{at}/prose.csv"),
        "quotes": lambda: jl.read_manifest(f"{at}/quotes.tsv", label="tag"),
        "link at the end": lambda: jl.read_webdataset(f"{at}/last.tar"),
        "link in the middle": lambda: jl.read_webdataset(f"{at}/middle.tar"),
        "ids": lambda: jl.read_coco(f"{at}/ids.json", at).select("image_id"),
        "empty shard": lambda: jl.read_parquet(f"{at}/parquet"),
    }


def write_tar(path, members):
    """A `str` is the target of a symbolic link."""
    with tarfile.open(path, "w:gz") as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname = tarfile.SYMTYPE, content
                tar.addfile(info)
            else:
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))


def write_media(at):
    import av
    import soundfile

    def picture(number):
        coarse = np.random.default_rng(number).integers(0, 256, (4, 5, 3), np.uint8)
        return Image.fromarray(coarse).resize((64, 48), Image.Resampling.BICUBIC)

    names = [f"{'ab'[number % 2]}/{number}.jpg" for number in range(7)]
    for number, name in enumerate(names):
        for medium in "images", "audio":
            (at / medium / name).parent.mkdir(parents=True, exist_ok=True)
        picture(number).save(at / "images" / name, quality=90)
        time = np.arange(1500 + 100 * number) / 8000
        chirp = np.sin(9000 * (number + 1) * time**2) / 2 + np.random.default_rng(number).normal(0, 0.02, len(time))
        soundfile.write((at / "audio" / name).with_suffix(".wav"), chirp, 8000)
    with av.open(str(at / "clip.webm"), "w") as container:
        stream = container.add_stream("libvpx-vp9", 10, width=64, height=48)
        for number in range(9):
            container.mux(stream.encode(av.VideoFrame.from_image(picture(number))))
        container.mux(stream.encode())
    images = [{"id": 10 - row, "file_name": name, "width": 64, "height": 48} for row, name in enumerate(names)]
    boxes = [{"image_id": 4 + n % 7, "category_id": 1 + n % 2, "bbox": [3 * n, 2 * n, 20, 15]} for n in range(12)]
    categories = [{"id": 2, "name": "ant"}, {"id": 1, "name": "bee"}]
    (at / "coco.json").write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
    rows = [f"images/{name};{'yxz'[row % 3]};{row},5" for row, name in enumerate(names)]
    (at / "table.csv").write_text("\n".join(["My photos", "", "Image;Kind;Weight", *rows, ""]), encoding="utf-8-sig")


def write_shards(at):
    import pyarrow as pa
    import pyarrow.parquet as pq

    from tests.formats.shard_files import example, write_array_record, write_tfrecord

    for folder in "webdataset", "tfrecord", "array_record", "parquet", "arrow", "numpy", "text":
        (at / folder).mkdir()
    for part, rows in ("9", range(6)), ("10", range(6, 13)):  # By name, the second comes first.
        write_tar(at / f"webdataset/{part}.tar", {f"{n}.{kind}": b"%d" % n**3 for n in rows for kind in ("cls", "txt")})
        records = [example(x=n, data=b"-" * n) for n in rows]
        write_tfrecord(at / f"tfrecord/{part}.tfrecord", records)
        write_array_record(at / f"array_record/{part}.array_record", records, "group_size:2")
        table = pa.table({"x": list(rows), "ids": [list(range(n % 4 + 1)) for n in rows]})
        pq.write_table(table, at / f"parquet/{part}.parquet", row_group_size=4)
        with pa.ipc.new_stream(str(at / f"arrow/{part}.arrow"), table.schema) as writer:
            writer.write_table(table, 4)
        np.savez(at / f"numpy/{part}.npz", x=np.array(rows), y=np.outer(rows, [1, 2]))
        (at / f"text/{part}.txt").write_text("".join("a b " * (n % 5) + f"c{n}\n\n" for n in rows))
    lines = [json.dumps({"kind": "yxz"[n % 3], "a": {"b": n}, "ids": [n] * (n % 3 + 1)}) for n in range(13)]
    (at / "table.jsonl").write_text("\n".join(lines))
    np.arange(60, dtype="<u2").tofile(at / "flat.bin")
    lengths = np.array([3, 7, 1, 9, 4, 6, 2, 8], "<i4")
    np.arange(lengths.sum(), dtype="<u2").tofile(at / "megatron.bin")
    tables = lengths, 2 * (lengths.cumsum() - lengths).astype("<i8"), np.arange(9, dtype="<i8")
    (at / "megatron.idx").write_bytes(b"".join([struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, 8, 9), *map(bytes, tables)]))
    model = {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2}, "unk_token": "?"}
    unused = dict.fromkeys(["truncation", "padding", "normalizer", "post_processor", "decoder"])
    settings = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (at / "tokenizer.json").write_text(json.dumps(settings | unused))


def write_misread(at):
    import pyarrow as pa
    import pyarrow.parquet as pq

    (at / "parquet").mkdir(parents=True)
    (at / "colons.csv").write_text("Question:,Answer:\nwho,me\nwhere,here\n")
    (at / "prose.csv").write_text("text\nhello; world\ngood; day\n")
    (at / "quotes.tsv").write_text('token\ttag\nHe\tO\n"\tP\nParis\tL\n"\tP\nsaid\tO\n')
    write_tar(at / "last.tar", {"a.txt": b"A", "b.txt": "a.txt"})
    write_tar(at / "middle.tar", {"a.txt": b"A", "b.txt": "c.txt", "c.txt": b"C"})
    images = [{"id": id_, "file_name": "prose.csv", "width": 1, "height": 1} for id_ in ("a7", "007")]
    (at / "ids.json").write_text(json.dumps({"images": images}))
    pq.write_table(pa.table({"id": pa.array([], pa.float64())}), at / "parquet/0.parquet")
    pq.write_table(pa.table({"id": [16777217, 2]}), at / "parquet/1.parquet")


def store():
    (STORED / "data").mkdir(parents=True)
    write_media(STORED / "data")
    write_shards(STORED / "data")
    write_misread(STORED / "misread")
    os.environ["JAX_LOADER_CACHE"] = cache = tempfile.mkdtemp()
    at = in_memory(STORED / "data")
    lines = [f"{json.dumps(name)}: {json.dumps(run(loader()))}" for name, loader in loaders(at).items()]
    (STORED / "runs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    arrays = {f"{name}|{field}": array for name, case in presets(at).items() for field, array in drawn(case).items()}
    np.savez_compressed(STORED / "draws.npz", **arrays)
    for opened in misread(in_memory(STORED / "misread")).values():
        opened()
    shutil.copytree(Path(cache, "indexes"), STORED / "indexes", ignore=shutil.ignore_patterns("*.lock"))


if __name__ == "__main__":
    store()
