"""Long checks of exactness and of resources. The exit status is 1 if one fails.

kills:   SIGKILL at random moments, during saves too, loses and repeats no row.
steps:   memory, threads and open files stay flat over many steps.
loaders: the same over many loaders that are made and dropped.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
import psutil
from PIL import Image

import jax_loader as jl

_BATCH_SIZES = (4, 6, 12)
_ALLOWED_GROWTH = {"MB": 20, "threads": 2, "files": 2}


def source_in(folder: Path) -> jl.Source:
    if not (photos := folder / "photos").exists():
        for number in range(53):
            (photos / str(number % 3)).mkdir(parents=True, exist_ok=True)
            pixels = np.random.default_rng(number).integers(0, 256, (40, 40, 3), np.uint8)
            Image.fromarray(pixels).save(photos / str(number % 3) / f"{number}.jpg")
    files = jl.read_images(photos)
    return jl.mix(
        {"files": files.shuffle(), "shards": files.cache(folder / "cache").shuffle()}, {"files": 2, "shards": 1}
    )


def loader_of(source: jl.Source, size: int) -> jl.Loader:
    return source.compiled(size, transform=jl.vision.train(48, dtype="uint8"))


def chained(digest: bytes, batch: Mapping[str, Any]) -> bytes:
    """Stands for the model: a row that is lost, repeated or changed alters it for ever."""
    for image, label in zip(np.asarray(batch["image"]), np.asarray(batch["label"]), strict=True):
        digest = hashlib.sha256(digest + image.tobytes() + label.tobytes()).digest()
    return digest


def train_until_killed(folder: Path) -> None:
    loader = loader_of(source_in(folder), random.choice(_BATCH_SIZES))
    tree = {"digest": np.zeros(32, np.uint8), "data": loader.init()}
    options = ocp.CheckpointManagerOptions(max_to_keep=3, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(folder / "checkpoints", options=options) as manager:
        if manager.latest_step() is not None:
            tree = manager.restore(None, args=ocp.args.StandardRestore(tree))
        digest = tree["digest"].tobytes()
        loader.step(tree["data"])
        print(tree["data"].offset, digest.hex(), flush=True)
        for batch, state in loader.iterate(tree["data"]):
            digest = chained(digest, batch)
            if not manager.is_saving_in_progress() and random.random() < 0.1:
                manager.save(
                    state.step, args=ocp.args.StandardSave({"digest": np.frombuffer(digest, np.uint8), "data": state})
                )


def kills(folder: Path, count: int) -> bool:
    reference = loader_of(source_in(folder), 2)
    state, digest, during_saves = reference.init(), bytes(32), 0
    for _ in range(count + 1):
        with subprocess.Popen(
            [sys.executable, __file__, "--child", folder], stdout=subprocess.PIPE, text=True
        ) as child:
            line = child.stdout.readline()
            time.sleep(random.uniform(0, 0.7))
            child.kill()
        during_saves += any((folder / "checkpoints").glob("*tmp*"))
        rows, found = line.split()
        while state.offset < int(rows):
            batch, state = reference.step(state)
            digest = chained(digest, batch)
        if (state.offset, digest.hex()) != (int(rows), found):
            print(f"kills: FAILED at row {rows}")
            return False
    print(f"kills: {count} restarts, {during_saves} from a kill during a save; all {state.offset:,} rows match")
    return state.offset > 0


def steps(folder: Path, count: int) -> bool:
    loader = loader_of(source_in(folder), 4)
    return is_flat("steps", loader.iterate(loader.init(), count), count)


def loaders(folder: Path, count: int) -> bool:
    def use_and_drop() -> None:
        loader = loader_of(source_in(folder), 12)
        loader.step(loader.step(loader.init())[1])

    return is_flat("loaders", (use_and_drop() for _ in range(count)), count)


def is_flat(name: str, work: Iterator[Any], count: int) -> bool:
    """Compares the last fifth of the run with the second."""
    process, samples = psutil.Process(), []
    for number, _ in enumerate(work):
        if number % max(1, count // 100) == 0:
            samples.append((process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()))
    fifths = [np.median(part, axis=0) for part in np.array_split(samples, 5)]
    flat = all(fifths[-1] - fifths[1] <= list(_ALLOWED_GROWTH.values()))
    changes = ", ".join(
        f"{a:.0f} to {b:.0f} {unit}" for unit, a, b in zip(_ALLOWED_GROWTH, fifths[1], fifths[-1], strict=True)
    )
    print(f"{name}: {'flat' if flat else 'FAILED'} over {count:,}: {changes}")
    return flat


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    checks = {kills: 100, steps: 100_000, loaders: 500}
    for check, default in checks.items():
        parser.add_argument(f"--{check.__name__}", type=int, default=default, help="0 skips it (default: %(default)s)")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if args.child:
        train_until_killed(args.child)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAX_LOADER_CACHE"] = f"{scratch}/indexes"
        counts = {check: getattr(args, check.__name__) for check in checks}
        passed = [check(Path(scratch), count) for check, count in counts.items() if count]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
