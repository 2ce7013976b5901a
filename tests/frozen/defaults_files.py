"""Files that the second release read otherwise than today's defaults do. It wrote the JSON beside this module.

Never write that again: `python -m tests.frozen.defaults_files` is kept only to show how it was made.
"""

import io
import json
import struct
import tarfile
import tempfile
import warnings
import zlib
from pathlib import Path

import jax
import numpy as np

import jax_loader as jl

STORED = Path(__file__).with_suffix(".json")


def turned_png():
    """Two pixels wide and one high, with orientation 6. Its bytes depend on no library's version."""
    exif = b"MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x0112, 3, 1, 6, 0, 0)
    chunks = {b"IHDR": struct.pack(">IIBBBBB", 2, 1, 8, 0, 0, 0, 0), b"eXIf": exif}
    chunks |= {b"IDAT": zlib.compress(b"\0\xff\0", 0), b"IEND": b""}
    parts = (len(it).to_bytes(4) + name + it + zlib.crc32(name + it).to_bytes(4) for name, it in chunks.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def tar_with_a_link():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for name in "abc":
            (member := tarfile.TarInfo(f"{name}.txt")).size = 1
            tar.addfile(member, io.BytesIO(name.encode()))
        link = tarfile.TarInfo("d.txt")
        link.type, link.linkname = tarfile.SYMTYPE, "../blobs/d.txt"
        tar.addfile(link)
    return data.getvalue()


def coco(names, file_name):
    return json.dumps(
        {
            "categories": [{"id": ord(name[0]), "name": name} for name in names],
            "images": [{"id": at, "file_name": file_name, "width": 2, "height": 1} for at in range(3)],
            "annotations": [{"image_id": at, "category_id": ord("f"), "bbox": [0, 0, 1, 1]} for at in range(3)],
        }
    )


FILES = {
    "wrapper/splits/train.txt": "a\nb\nc\n",
    "wrapper/splits/test.txt": "d\ne\n",
    "numbered/data/x-0-of-3.txt": "a\nb\n",
    "numbered/data/x-2-of-3.txt": "e\nf\n",
    "noted/README.txt": "about\n",
    "noted/a.txt": "a\nb\n",
    "suffixes/a.jsonl": '{"x": 1}\n{"x": 2}\n{"x": 3}\n',
    "suffixes/b.json": '{"x": 4}\n',
    "tars/0.tar": tar_with_a_link(),
    "tars/1.tar": "",
    **{f"photos/{name}/0.png": name for name in ("train/cat", "train/dog", "train/fox", "val/cat", "val/fox")},
    **{f"digits/{name}/0.png": name for name in ("0", "2", "10")},
    "tables/train.csv": "label\ncat\ndog\nfox\n",
    "tables/val.csv": "label\nfox\ncat\nfox\n",
    "integers.csv": "label\n0\n2\n5\n",
    "quotes.csv": 'token,tag\nHe,O\n",P\nParis,L\n",P\nsaid,O\n',
    "title.csv": "Made by:,me\nx,y\n1,2\n3,4\n5,6\n",
    "ids.csv": "id\n9007199254740993\n0.5\n7\n",
    "coco/turned.png": turned_png(),
    "coco/plain.png": "plain",
    "coco/turned.json": coco(["fox"], "turned.png"),
    "coco/train.json": coco(["cat", "dog", "fox"], "plain.png"),
    "coco/val.json": coco(["cat", "fox"], "plain.png"),
}


def write(folder):
    for name, content in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def calls(at):
    """By name: the reader, its path and its other arguments."""
    return {
        "splits": (jl.read_text, at / "wrapper/splits", {}),
        "wrapped splits": (jl.read_text, at / "wrapper", {}),
        "splits of photos": (jl.read_images, at / "photos", {"classes": []}),
        "missing shard": (jl.read_text, at / "numbered", {}),
        "readme": (jl.read_text, at / "noted", {}),
        "two suffixes": (jl.read_manifest, at / "suffixes", {}),
        "tar": (jl.read_webdataset, at / "tars", {}),
        "sibling folder": (jl.read_images, at / "photos/val", {}),
        "numbered folders": (jl.read_images, at / "digits", {}),
        "sibling table": (jl.read_manifest, at / "tables/val.csv", {"label": "label"}),
        "integer labels": (jl.read_manifest, at / "integers.csv", {"label": "label"}),
        "quotes": (jl.read_manifest, at / "quotes.csv", {}),
        "header": (jl.read_manifest, at / "title.csv", {}),
        "rounding": (jl.read_manifest, at / "ids.csv", {}),
        "exif": (jl.read_coco, at / "coco/turned.json", {"images": at / "coco"}),
        "sibling coco": (jl.read_coco, at / "coco/val.json", {"images": at / "coco"}),
        "training folder": (jl.read_images, at / "photos/train", {}),
        "training table": (jl.read_manifest, at / "tables/train.csv", {"label": "label"}),
        "training coco": (jl.read_coco, at / "coco/train.json", {"images": at / "coco"}),
    }


def checksum(record):
    values = [bytes(it) if isinstance(it, bytes | memoryview) else np.asarray(it).tolist() for it in record.values()]
    return {"sum": np.uint32(zlib.crc32(repr(values).encode()))}


def loader_of(source):
    return source.shuffle().map(checksum).compiled(2, last_batch="fill", prefetch=0)


def batches_from(loader, state):
    return [batch["sum"].tolist() for batch, _ in loader.iterate(state, 3)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    runs = {}
    for case, (read, path, arguments) in calls(write(Path(tempfile.mkdtemp()))).items():
        with loader_of(read(path, **arguments)) as opened:
            start = opened.seek(opened.init(7), step=1)
            runs[case] = {
                "state": [it.tolist() for it in jax.tree.leaves(start)],
                "batches": batches_from(opened, start),
            }
    STORED.write_text(
        "{\n" + ",\n".join(f"{json.dumps(case)}: {json.dumps(run)}" for case, run in runs.items()) + "\n}\n"
    )
