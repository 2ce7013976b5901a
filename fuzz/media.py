"""Damages real media files segment by segment, and loads them in batches with good ones, in child processes.

Each file must be decoded or named. The exit status is 1 if a process dies or hangs, or a good row is lost.
"""

from __future__ import annotations

import argparse
import random
import re
import struct
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

BATCH, DAMAGED = 64, 8  # DALI parses headers on several threads from 32 rows on.
_PATIENCE = 120  # Seconds for one batch.
_IMAGES = {".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".jp2"}
_SOUNDS = {".wav", ".flac", ".ogg", ".aiff"}
_LARGEST = 60_000


def segments(data: bytes) -> list[tuple[int, int]]:
    """The byte ranges of a file's markers, chunks, pages or directory entries."""
    if data[:2] == b"\xff\xd8":
        starts = [found.start() for found in re.finditer(rb"\xff[\xc0-\xfe]", data)]
    elif data[:4] == b"OggS":
        starts = [found.start() for found in re.finditer(b"OggS", data)]
    elif data[:4] == b"\x89PNG":
        starts = list(_chunks(data, 8, lambda at: 12 + int.from_bytes(data[at : at + 4])))
    elif data[:4] in (b"RIFF", b"FORM"):
        order: Any = "little" if data[:4] == b"RIFF" else "big"
        starts = list(_chunks(data, 12, lambda at: 8 + (int.from_bytes(data[at + 4 : at + 8], order) + 1) // 2 * 2))
    elif data[:4] == b"fLaC":
        starts = [*_chunks(data, 4, lambda at: 4 + int.from_bytes(data[at + 1 : at + 4])), 18, 22, 26]
    elif data[:2] in (b"II", b"MM"):
        order = "<" if data[:2] == b"II" else ">"
        (table,) = struct.unpack_from(order + "I", data, 4)
        (entries,) = struct.unpack_from(order + "H", data, table)
        starts = [4, 8, table, *range(table + 2, table + 3 + 12 * entries, 12)]
    else:
        starts = list(range(0, 96, 8))
    edges = sorted({0, *starts, len(data)})
    return [span for span in zip(edges, edges[1:], strict=False) if span[1] <= len(data)]  # noqa: RUF007


def _chunks(data: bytes, at: int, size: Callable[[int], int]) -> Iterator[int]:
    while at < len(data):
        yield at
        at += size(at)


def damaged(data: bytes, rng: random.Random) -> bytes:
    start, stop = rng.choice(segments(data))
    own = bytearray(data[start:stop])
    match rng.randrange(8):
        case 0:
            own.clear()
        case 1:
            own *= 2
        case 2:
            del own[rng.randrange(len(own)) :]
        case 3:
            return data[: rng.randrange(start, stop)] + rng.choice([b"", data[-2:]])
        case 4:
            own[rng.randrange(len(own))] ^= 1 << rng.randrange(8)
        case _:  # Sizes and counts stand near a segment's start.
            at, size = rng.randrange(min(len(own), 40)), rng.choice([1, 1, 2, 4])
            own[at : at + size] = rng.choice(
                [bytes(size), b"\xff" * size, b"\x01".ljust(size, b"\0"), rng.randbytes(size)]
            )
    return data[:start] + own + data[stop:]


def transforms(sound: bool) -> list[Any]:
    """The presets, and decoders as users write them."""
    from nvidia.dali import fn

    import jax_loader as jl

    def own(decode: Callable[[Any], Any]) -> Any:
        return lambda fields: {"shape": decode(fields["file"]).shape()[:1]}

    if sound:
        return [jl.audio.log_mel(8, field="file"), own(lambda file: fn.decoders.audio(file)[0])]
    return [
        jl.vision.train(32, field="file"),
        jl.vision.eval(32, field="file"),
        own(fn.decoders.image),
        own(fn.decoders.image_random_crop),
        own(lambda file: fn.decoders.image_crop(file, crop=(16, 16))),
    ]


def load_batches(folders: list[Path], seed: int, numbers: range) -> None:
    import numpy as np

    import jax_loader as jl

    by_format: dict[str, list[bytes]] = {}
    for file in sorted(file for folder in folders for file in folder.rglob("*")):
        if file.suffix.lower() in _IMAGES | _SOUNDS and file.stat().st_size < _LARGEST:
            by_format.setdefault(file.suffix.lower(), []).append(file.read_bytes())
    good = {
        sound: next(by_format[kind][0] for kind in sorted(by_format) if kind in kinds)
        for sound, kinds in [(True, {".wav"}), (False, {".bmp"})]
    }
    for number in numbers:
        print(f"batch {number}", flush=True)
        rng = random.Random(f"{seed} {number}")
        kind = rng.choice([*sorted(by_format), *filter(by_format.get, [".jpg", ".jpg", ".png", ".tif", ".webp"])])
        files, rows = [good[kind in _SOUNDS]] * BATCH, rng.sample(range(BATCH), DAMAGED)
        for row in rows:
            files[row] = damaged(rng.choice(by_format[kind]), rng)
        source = jl.from_sequence([{"file": data} for data in files])
        options = {
            "transform": rng.choice(transforms(kind in _SOUNDS)),
            "on_error": "mask",
            "prefetch": 0,
            "threads": 4,
        }
        with warnings.catch_warnings(record=True) as caught, source.compiled(BATCH, **options) as loader:
            warnings.simplefilter("always")
            masked = set(np.flatnonzero(~np.asarray(loader.step(loader.init())[0]["valid"])).tolist())
        named = {int(found[1]) for warning in caught if (found := re.search(r"record (\d+) of", str(warning.message)))}
        assert masked == named and masked <= set(rows), (masked, named, rows)
        print(f"named {len(named)}", flush=True)


def run(folders: list[Path], seed: int, files: int, at_once: int = 40) -> tuple[int, list[str]]:
    """How many files were named as bad, and what went wrong."""
    first, batches, named, failures = 0, -(-files // DAMAGED), 0, []
    while first < batches:
        stop = min(first + at_once, batches)
        command = [sys.executable, __file__, *map(str, folders), f"--seed={seed}", "--child", str(first), str(stop)]
        try:
            child = subprocess.run(command, capture_output=True, timeout=_PATIENCE + 2 * at_once, check=False)
            output, failure = child.stdout, child.returncode and f"status {child.returncode}: {child.stderr[-300:]!r}"
        except subprocess.TimeoutExpired as late:
            output, failure = late.stdout or b"", "a hang"
        named += sum(map(int, re.findall(rb"(?m)^named (\d+)", output)))
        reached = int([first, *re.findall(rb"(?m)^batch (\d+)", output)][-1])
        if failure:
            failures.append(f"batch {reached}: {failure}")
        first = reached + 1
    return named, failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="of JPEG, PNG, WebP, TIFF, BMP and WAV files, at least")
    parser.add_argument("--files", type=int, default=5000, help="to damage (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--child", type=int, nargs=2, metavar=("FIRST", "STOP"), help="load these batches here")
    args = parser.parse_args()
    if args.child:
        load_batches(args.folders, args.seed, range(*args.child))
        return 0
    named, failures = run(args.folders, args.seed, args.files)
    print(*failures, f"{args.files:,} damaged files: {named:,} named, {len(failures)} failed batches", sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
