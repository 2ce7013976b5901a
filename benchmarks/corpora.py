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


def _publish(url: str, options: dict[str, Any]) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if main(["index", url, "--storage-options", json.dumps(options)]):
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


SUITES = {suite.__name__: suite for suite in (host_shares, many_shards)}
