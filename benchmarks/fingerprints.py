"""What fingerprints and checksums cost, beside another checkout: `python -m benchmarks.fingerprints CHECKOUT`."""

import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import jax_loader as jl

SHARDS = 1_000, 10_000
DOCUMENTS, ROUNDS = 40_000, 7
MOST_TIME, LEAST_RATE = 1.2, 0.9


def _write_shards(folder: Path, count: int) -> None:
    with tarfile.open(fileobj=(shard := io.BytesIO()), mode="w") as archive:
        for number in range(8):
            (member := tarfile.TarInfo(f"{number}.cls")).size = 1
            archive.addfile(member, io.BytesIO(b"1"))
    folder.mkdir()
    for number in range(count):
        (folder / f"{number:05d}.tar").write_bytes(shard.getvalue())


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _measures(data: Path, own: Path) -> dict[str, Callable[[], float]]:
    def loader(count: int) -> jl.Loader:
        return jl.read_webdataset(data / str(count)).shuffle().compiled(256, prefetch=0)

    def restored(count: int) -> None:
        with loader(count) as again:
            again.step(again.restore(states[count]))

    def epoch(source: jl.Source) -> None:
        with source.shuffle().pack(2048).compiled(64) as packed:
            state = packed.init()
            for _ in range(DOCUMENTS * 1000 // 2048 // 64):
                state = packed.step(state)[1]

    lengths = np.random.default_rng(0).integers(1, 2000, DOCUMENTS)
    cached = jl.from_sequence([{"tokens": np.arange(n, dtype=np.int32)} for n in lengths]).cache(own / "cache")
    states = {count: (first := loader(count)).seek(first.init(), step=3) for count in SHARDS}
    return {
        **{f"Opening {n:,} shards": lambda n=n: _seconds(lambda: jl.read_webdataset(data / str(n))) for n in SHARDS},
        **{f"Opening, restore and a batch, {n:,} shards": lambda n=n: _seconds(lambda: restored(n)) for n in SHARDS},
        "A cache of tokens, first epoch": lambda: _seconds(lambda: epoch(jl.read_cache(own / "cache"))),
        "A cache of tokens, later epochs": lambda: _seconds(lambda: epoch(cached)),
    }


def _serve(data: Path, own: Path) -> None:
    measures = _measures(data, own)
    for measure in measures.values():
        measure()
    print(json.dumps(list(measures)), flush=True)
    for name in sys.stdin:
        print(measures[name.strip()](), flush=True)


def compare(other: Path, scratch: Path) -> None:
    def start(name: str, code: Path) -> subprocess.Popen[str]:
        settings = os.environ | {"PYTHONPATH": str(code), "JAX_LOADER_CACHE": str(scratch / name / "stored")}
        command = [sys.executable, "-P", __file__, "--serve", str(scratch), str(scratch / name)]
        return subprocess.Popen(command, env=settings, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(process: subprocess.Popen[str], name: str | None = None) -> str:
        assert process.stdin and process.stdout
        if name:
            print(name, file=process.stdin, flush=True)
        return process.stdout.readline()

    for count in SHARDS:
        _write_shards(scratch / str(count), count)
    with start("ours", Path(__file__).parents[1]) as ours, start("theirs", other) as theirs:
        ask(theirs)
        for name in json.loads(ask(ours)):
            times = [(float(ask(ours, name)), float(ask(theirs, name))) for _ in range(ROUNDS)]
            ratio, (now, then) = statistics.median(a / b for a, b in times), np.median(times, 0)
            bound = 1 / LEAST_RATE if "cache" in name else MOST_TIME
            print(
                f"{name}: {now:.3f} s against {then:.3f} s, {ratio:.2f} times ({'met' if ratio <= bound else 'MISSED'})"
            )


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        _serve(*map(Path, sys.argv[2:]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(Path(sys.argv[1]).resolve(), Path(folder))
