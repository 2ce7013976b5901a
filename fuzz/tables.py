"""Coverage-guided fuzzing of the readers of tables, arrays, text, tokens and COCO.

    pip install atheris
    python fuzz/tables.py TARGET -max_total_time=60

A target fails on any error that is not one of ours, on a hang, or on using more than 2 GiB.
"""

import contextlib
import io
import itertools
import json
import os
import struct
import sys
import tempfile
from pathlib import Path

import atheris
import jax  # noqa: F401  Imported first, so that it is not instrumented.
import numpy as np
import pyarrow as pa

with atheris.instrument_imports(include=["jax_loader"]):
    from jax_loader._base.errors import LoaderError, RecordError
    from jax_loader._base.limits import limits
    from jax_loader._formats.arrow.ipc import read_arrow
    from jax_loader._formats.coco import read_coco
    from jax_loader._formats.manifest.reader import read_manifest
    from jax_loader._formats.numpy import read_numpy
    from jax_loader._formats.text import read_text
    from jax_loader._formats.tokens.reader import read_tokens


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def arrow_stream():
    words = pa.array(["a", None, "b"]).dictionary_encode()
    table = pa.table({"ids": [[1], None, [2, 3]], "word": words, "s": [{"t": "x", "f": True}] * 3})
    with pa.ipc.new_stream(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return file.getvalue()


COCO = {
    "categories": [{"id": 3, "name": "cat"}],
    "images": [{"id": 1, "file_name": "photo", "width": 10, "height": 10}],
    "annotations": [{"image_id": 1, "category_id": 3, "iscrowd": 0, "bbox": [1, 2.5, 3, 4]}],
}
JSON_LINES = b'{"label": "a", "x": [[1, 2.5], []], "o": {"n": null}}\n{"label": 1, "x": [], "o": {"n": true}}\n'
MEGATRON = b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 3, 1, 0, 6, 0, 1, 2)
ARRAYS = [
    saved(np.save, np.zeros((2, 3), ">u2")),
    saved(np.save, np.zeros(2, [("a", "U2"), ("b", "f4", 2)])),
    saved(np.savez, x=np.zeros((2, 2), order="F")),
    saved(np.savez_compressed, x=[1, 2]),
]
# The file's name, how to open it, and the inputs to start from.
TARGETS = {
    "csv": ("a.csv", read_manifest, [b'T\n\nx;y;z\n1,5;"a""b";true\n1.234;;NA\n', b"# x,y\n1e5,-3\nTotal,007\n"]),
    "jsonl": ("a.jsonl", read_manifest, [JSON_LINES]),
    "labels": ("a.txt", lambda path: read_manifest(path, label="label"), [JSON_LINES, b"label\tn\nCat\t1\n"]),
    "text": ("a.txt", lambda path: read_text(path, skip_blank=True), [b"a\r\n\nb", "a\nb".encode("utf-16")]),
    "coco": ("a.json", lambda path: read_coco(path, path.parent, crowd=True), [json.dumps(COCO).encode()]),
    "numpy": ("a.npz", read_numpy, ARRAYS),
    "tokens": ("flat.bin", lambda path: read_tokens(path, 2), [ARRAYS[0], struct.pack("<3i1016x", 20240520, 1, 2)]),
    "megatron": ("pair.idx", lambda path: read_tokens(path, None), [MEGATRON]),
    "arrow": ("a.arrow", read_arrow, [arrow_stream()]),
}


def check(read, path):
    try:
        source = read(path)
    except (LoaderError, FileNotFoundError):
        return
    except ValueError as error:
        if type(error) is ValueError and (path.name in str(error) or ".map" in str(error)):  # One of our refusals.
            return
        raise
    with contextlib.suppress(LoaderError):
        for index in {*range(min(len(source), 4)), *range(len(source))[-1:]}:
            with contextlib.suppress(RecordError):
                source[index]


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"Name a target: {', '.join(TARGETS)}")
    name, read, seeds = TARGETS[sys.argv[1]]
    folder = Path(tempfile.mkdtemp(prefix="fuzz-tables-"))
    os.environ["JAX_LOADER_CACHE"] = str(folder / "cache")
    limits.unpacked_shard_bytes = limits.unpacked_cache_bytes = 1 << 24
    (folder / "photo").write_bytes(b"photo")
    (folder / "pair.bin").write_bytes(bytes(8))
    (folder / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (folder / "corpus" / str(number)).write_bytes(seed)
    stamps = itertools.count()

    def run(data):
        (path := folder / name).unlink(missing_ok=True)
        path.write_bytes(data)
        os.utime(path, ns=(0, next(stamps)))  # Two inputs within a tick of the clock must not share an index.
        check(read, path)

    options = ["-timeout=10", "-rss_limit_mb=2048", f"-artifact_prefix={folder}/", *sys.argv[2:]]
    atheris.Setup([sys.argv[0], *options, str(folder / "corpus")], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
