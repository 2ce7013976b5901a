"""Coverage-guided fuzzing of `restore`, the cache's reader and the image headers. It needs `pip install atheris`.

    python fuzz/loader.py TARGET [-max_total_time=60]

Any error but the documented ones is a finding, as is a hang or an allocation past 1 GiB.
"""

import contextlib
import io
import itertools
import os
import shutil
import zipfile

import atheris
import numpy as np
from PIL import Image
from runner import SCRATCH, fuzz

with atheris.instrument_imports(include=["jax_loader"], enable_loader_override=False):
    import jax_loader as jl
    from jax_loader._base.errors import BadRecord
    from jax_loader._images.recoding import for_decoder
    from jax_loader._state import table

os.environ["JAX_LOADER_CACHE"] = str(SCRATCH / "indexes")
STAMPS = itertools.count()
DOCUMENTS = jl.from_sequence([{"tokens": np.arange(length)} for length in (3, 0, 9, 5)])
COUNTER = jl.from_step(lambda key: 0, lambda at: ({"tokens": np.full(2, at % 9)}, at + 1), length=7)
MIXTURE = jl.mix({"a": DOCUMENTS.shuffle(), "b": COUNTER}).filter(lambda record: len(record["tokens"]) != 3)
LOADERS = [
    source.compiled(2, prefetch=0, threads=1)
    for source in (
        DOCUMENTS.shuffle().pad(9),
        DOCUMENTS.pack(9, strategy="best_fit"),
        MIXTURE.take(5).pack(4, window=3),
    )
]


def state(data):
    """The first word chooses the loader and the rows. The checksum is mended, or nothing behind it would run."""
    words = np.frombuffer(data.ljust(32, b"\0")[: max(32, len(data) // 4 * 4)], np.uint32).copy()
    loader, rows = LOADERS[words[0] % 256 % len(LOADERS)], min(int(words[0]) >> 8, (len(words) - 8) // table.ROW_WORDS)
    leaves = table.Leaves(words[1:8], words[8 : 8 + 16 * rows].reshape(-1, 16), words[8 + 16 * rows :])
    leaves.header[table.CHECKSUM] = table.checksum(leaves)
    with contextlib.suppress(jl.LoaderError):
        loader.step(loader.restore(leaves._asdict()))


def state_seeds():
    for number, loader in enumerate(LOADERS):
        leaves = loader.step(loader.init())[1]._leaves
        yield np.uint32(number + (len(leaves.nodes) << 8)).tobytes() + b"".join(leaf.tobytes() for leaf in leaves)


def image(data):
    with contextlib.suppress(BadRecord):
        for_decoder(data)


def image_seeds():
    jl.limits.image_pixels = 1 << 20
    for kind in "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000":
        Image.new("RGB", (9, 9), "red").save(file := io.BytesIO(), kind)
        yield from (file.getvalue(), file.getvalue()[:-2])


def cache(data):
    """The data is the shard's header."""
    shard = shutil.copy(SCRATCH / "original.npz", SCRATCH / "cache/shard-00000.npz")
    os.utime(shard, ns=(0, next(STAMPS)))  # Two inputs within a tick of the clock must not share an index.
    with zipfile.ZipFile(shard, "a") as archive:
        archive.writestr("header.json", data)  # Of two members with one name, the later counts.
    with contextlib.suppress(jl.LoaderError):
        source = jl.read_cache(SCRATCH / "cache")
        loader = source.compiled(1)
        list(source), loader.origins(loader.init())


def cache_seeds():
    records = [
        {"n": at, "text": "a" * at, "tokens": np.arange(at), "grid": np.eye(2), "json": {"a": at}} for at in range(3)
    ]
    jl.from_sequence(records).cache(SCRATCH / "cache")
    (SCRATCH / "cache/shard-00000.npz").rename(SCRATCH / "original.npz")
    with zipfile.ZipFile(SCRATCH / "original.npz") as archive:
        yield archive.read("header.json")


if __name__ == "__main__":
    fuzz(globals(), (state, image, cache))
