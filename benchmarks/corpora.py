"""Large remote corpora, counted at an S3 server on loopback: what hosts fetch, and what starting costs."""

from __future__ import annotations

import contextlib
import io
import json
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jax_loader as jl
from benchmarks import measures
from benchmarks.harness import Setting, alone
from benchmarks.job import by_rows, job_of
from benchmarks.results import Figure, Result
from jax_loader._cli.main import main
from tests import s3
from tests.formats.shard_files import write_tar
from tests.formats.test_tokens import write_megatron

_HOSTS, _BATCH, _BLOCK, _WIDTH = 8, 512, 50, 4000
_MIX, _ROWS, _LENGTH = ("web", "code"), 64, 256
_SUFFIXES = {"tar": "tar", "Parquet": "parquet", "JSON Lines": "jsonl", "tokens": "bin"}
_running: tuple[jl.Loader, jl.LoaderState]  # In a host.


def _write(folder: Path, kind: str, shards: int, records: int, width: int) -> int:
    """Links to one shard, since what is counted does not depend on the contents. Gives their size together."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir(parents=True)
    rng, first = np.random.default_rng(0), folder / f"00000.{_SUFFIXES[kind]}"
    texts = [rng.bytes(width // 2).hex() for _ in range(records)]
    if kind == "tar":
        write_tar(first, {f"{at}.txt": text.encode() for at, text in enumerate(texts)})
    elif kind == "Parquet":
        pq.write_table(pa.table({"txt": texts}), first, row_group_size=_BLOCK, write_statistics=False)
    elif kind == "JSON Lines":
        first.write_text("".join(json.dumps({"txt": text}) + "\n" for text in texts))
    else:
        write_megatron(first, rng.integers(0, 50_000, (records, width // 2), np.uint16))
    for file in list(folder.iterdir()):
        for shard in range(1, shards):
            os.link(file, file.with_stem(f"{shard:05}"))
    return sum(file.stat().st_size for file in folder.iterdir())


def _publish(url: str, options: dict[str, Any], *flags: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if main(["index", url, "--storage-options", json.dumps(options), *flags]):
            raise RuntimeError(f"{url} was not indexed")


def _size(record: dict[str, Any]) -> dict[str, int]:
    return {"size": len(next(iter(record.values())))}


def _opened(kind: str, url: str, options: dict[str, Any], **order: int) -> jl.Source:
    readers = {"tar": jl.read_webdataset, "Parquet": jl.read_parquet, "JSON Lines": jl.read_manifest}
    read = readers.get(kind, partial(jl.read_tokens, length=None))
    return read(url, storage_options=options).shuffle(block=_BLOCK, **order).map(_size)


def _first_batch(kind: str, url: str, options: dict[str, Any]) -> None:
    global _running
    source = _opened(kind, url, options, stripes=_HOSTS, batch_size=_BATCH)
    loader = source.compiled(_BATCH, sharding=by_rows(), last_batch="pad")
    _running = loader, loader.step(loader.init())[1]


def _rest_of_the_epoch() -> None:
    with _running[0] as loader:
        for _ in loader.epoch(_running[1]):
            pass


def host_shares(at: Setting) -> Result:
    root, figures = at.scratch / "shares", []
    sizes = {kind: _write(root / "data" / suffix, kind, 1000, 200, _WIDTH) for kind, suffix in _SUFFIXES.items()}
    for suffix in _SUFFIXES.values():
        with s3.serve(root, live=False) as server:  # It lists its files once, so each index needs a new one.
            alone(partial(_publish, f"s3://data/{suffix}", server.options))
    with s3.serve(root, live=False) as server, s3.Proxy(server.port) as proxy, job_of(_HOSTS, at.scratch) as everywhere:
        for kind, suffix in _SUFFIXES.items():
            proxy.sent, proxy.requests = 0, []
            everywhere(_first_batch, kind, f"s3://data/{suffix}", proxy.options)
            before = 100 * proxy.sent / sizes[kind]
            everywhere(_rest_of_the_epoch)
            figures += [
                Figure(f"{kind}: fetched before the first batch", before, at_most=2, unit="%"),
                Figure(f"{kind}: fetched in an epoch / the data", proxy.sent / sizes[kind], at_most=1.3),
                Figure(f"{kind}: requests for each block", len(proxy.requests) * _BLOCK / (1000 * 200), unit=""),
            ]
    return Result(figures)


def _write_compressed(folder: Path, shards: int, rng: np.random.Generator) -> tuple[int, int]:
    """Links to 25 shards of about 0.4 MB, whose documents differ in number and length. Gives the bytes and tokens."""
    import zstandard

    folder.mkdir(parents=True)
    tokens = []
    for shard in range(25):
        lengths = rng.lognormal(4, 0.8, rng.integers(60, 100)).astype(int) + 1
        records = ({"tokens": rng.integers(1, 50_000, it).tolist(), "html": rng.bytes(5000).hex()} for it in lengths)
        lines = "".join(json.dumps(record) + "\n" for record in records)
        (folder / f"{shard:05}.jsonl.zst").write_bytes(zstandard.compress(lines.encode()))
        tokens.append(int(lengths.sum()))
    for shard in range(25, shards):
        os.link(folder / f"{shard % 25:05}.jsonl.zst", folder / f"{shard:05}.jsonl.zst")
    return sum(file.stat().st_size for file in folder.iterdir()), sum(tokens) * shards // 25


def _first_packed_batch(options: dict[str, Any]) -> None:
    global _running
    jl.limits.unpacked_cache_bytes = 32 << 20
    sources = {
        name: jl.read_manifest(f"s3://data/{name}", index="s3://indexes", storage_options=options) for name in _MIX
    }
    mixture = jl.mix({name: it.shuffle(block="auto", batch_size=_ROWS) for name, it in sources.items()})
    loader = mixture.select("tokens").pack(_LENGTH, window=64).compiled(_ROWS, sharding=by_rows(), prefetch=0)
    _running = loader, loader.step(loader.init())[1]


def _further_steps(steps: int) -> float:
    """Gives the epochs that the sources have come, on average."""
    loader, state = _running
    with loader:
        for _ in range(steps):
            state = loader.step(state)[1]
        return statistics.mean(own.epochs for own in loader.progress(state).values())


def compressed_shards(at: Setting) -> Result:
    root, rng = at.scratch / "compressed", np.random.default_rng(0)
    size, tokens = np.sum([_write_compressed(root / "data" / name, 500, rng) for name in _MIX], 0).tolist()
    (root / "indexes").mkdir()
    with s3.serve(root, live=False) as server:
        for name in _MIX:
            alone(partial(_publish, f"s3://data/{name}", server.options, "--index", "s3://indexes"))
    with s3.serve(root, live=False) as server, s3.Proxy(server.port) as proxy:
        alone(partial(_from_an_empty_cache, at.scratch, proxy.options))
        one, proxy.sent = 100 * proxy.sent / size, 0
        with job_of(_HOSTS, at.scratch) as everywhere:
            everywhere(_first_packed_batch, proxy.options)
            before = 100 * proxy.sent / size
            epochs = everywhere(_further_steps, tokens // (_ROWS * _LENGTH))[0]
    return Result(
        [
            Figure("Fetched before the first batch, by one host alone", one, at_most=2, unit="%"),
            Figure("Fetched before the first batch, by each of 8 hosts", before / _HOSTS, at_most=2, unit="%"),
            Figure("Fetched before the first batch, by all 8 together", before, at_most=2, unit="%"),
            Figure("Fetched in an epoch by all 8 / the data", proxy.sent / size / epochs, at_most=1.3),
        ]
    )


def _from_an_empty_cache(scratch: Path, options: dict[str, Any]) -> None:
    os.environ["JAX_LOADER_CACHE"] = tempfile.mkdtemp(dir=scratch)
    _first_packed_batch(options)


def _starting(kind: str, url: str, options: dict[str, Any], scratch: Path) -> tuple[float, float]:
    """From a new cache folder to a first batch: the seconds, and the peak of resident megabytes gained."""
    os.environ["JAX_LOADER_CACHE"] = tempfile.mkdtemp(dir=scratch)
    import pyarrow.parquet  # noqa: F401
    import s3fs  # noqa: F401

    jax.device_put(0)  # Imports and JAX's start-up would flatter the ratios.
    gained, began = measures.peak_from_now(), time.perf_counter()
    loader = _opened(kind, url, options).compiled(64, prefetch=0)
    loader.step(loader.init())
    return time.perf_counter() - began, gained() / 1e6


def many_shards(at: Setting) -> Result:
    root, figures, counts = at.scratch / "many", [], (1000, 10_000)
    for kind, suffix in _SUFFIXES.items():
        for count in counts:
            _write(root / "data" / f"{suffix}-{count}", kind, count, _BLOCK, 200)
            with s3.serve(root, live=False) as server:
                alone(partial(_publish, f"s3://data/{suffix}-{count}", server.options))
    with s3.serve(root, live=False) as server, s3.Proxy(server.port, 0.03) as proxy:

        def costs(kind: str, count: int) -> tuple[float, ...]:
            proxy.sent, proxy.requests = 0, []
            found = alone(partial(_starting, kind, f"s3://data/{_SUFFIXES[kind]}-{count}", proxy.options, at.scratch))
            return *found, len(proxy.requests), proxy.sent / 1e6

        for kind in _SUFFIXES:
            runs = np.array([[costs(kind, count) for count in counts] for _ in range(4)])[1:]  # The first is listed.
            for column, what in enumerate(("time", "memory")):
                growth = runs[:, 1, column] / runs[:, 0, column]
                figures.append(Figure.of(f"{kind}: {what}, 10⁴ shards / 10³", growth, at_most=10))
            more = runs[:, 1] - runs[:, 0]
            units = {"time": " s", "memory": " MB", "requests": "", "download": " MB"}
            figures += [
                Figure(f"{kind}: {what} for 1,000 more shards", statistics.median(own) / 9, unit=unit)
                for (what, unit), own in zip(units.items(), more.T, strict=True)
            ]
    return Result(figures)


SUITES = {suite.__name__: suite for suite in (host_shares, compressed_shards, many_shards)}
