"""Python's share of feeding eight GPUs from one process, with CPU devices standing in for them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import resource
import threading
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import jax_loader as jl
from benchmarks import shards
from jax_loader._native.library import library
from jax_loader._transform import c_api, keying
from jax_loader._transform.graph import Graph
from jax_loader._transform.runner import Runner
from jax_loader._transform.tracing import trace

LANES, ROWS = 8, 256
_STEPS = 10  # In a round.


def _python_seconds() -> float:
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0)) for thread in threading.enumerate())


class _WithoutTheGil:
    """Adds up the CPU time of calls that release the GIL: those through `ctypes`, and DALI's own for a run."""

    seconds = 0.0

    def watch(self, loaded: Any, *names: str) -> None:
        for name in names:
            setattr(loaded, name, functools.partial(self._timed, getattr(loaded, name)))

    def _timed(self, function: Any, *arguments: Any) -> Any:
        began, result = time.thread_time(), function(*arguments)
        self.seconds += time.thread_time() - began
        return result


def _undecoded(fields: dict[str, Any]) -> dict[str, Any]:
    from nvidia.dali import fn

    draws = {"crop": fn.random.uniform(), "flip": fn.random.coin_flip()}
    return {"image": fields["image"].shape(), **draws, "label": fields["label"]}


def _screening(*arguments: Any, **options: Any) -> Graph:
    """The photos are screened as for a decoder. Decoding them is the GPUs' work, and is left out."""
    graph = trace(*arguments, **options)
    return dataclasses.replace(graph, images=frozenset(graph.feeds))


def _linked_shards(photos: Path, scratch: Path, count: int) -> jl.Source:
    """Links, so that the page cache holds them all. Each is still opened and mapped as a file of its own."""
    if not (folder := scratch / f"{count} shards").exists():
        folder.mkdir()
        for number, shard in zip(range(count), itertools.cycle(shards.written(photos, scratch, "tar").iterdir())):
            (folder / f"{number}.tar").hardlink_to(shard)
    return jl.read_webdataset(folder).rename({"jpg": "image", "cls": "label"}).shuffle()


def microseconds_a_photo(
    photos: Path, scratch: Path, rounds: int, shard_count: int = 8, open_files: int = jl.limits.open_files
) -> tuple[list[float], list[float]]:
    """The CPU time of all Python's threads, and that less the calls which are known to release the GIL.

    The second still includes system calls and page faults, which mostly run without it. DALI's threads take none.
    """
    jax.config.update("jax_num_cpu_devices", LANES)
    released = _WithoutTheGil()
    released.watch(library(), "read_jpeg_headers")
    released.watch(c_api._libdali(), "daliTensorListAttachSamples", "daliPipelineFeedInput", "daliTensorListDecRef")
    released.watch(keying, "start_run", "finish_run")
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "data"), jax.P("data"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    jl.limits.open_files = open_files
    source = _linked_shards(photos, scratch, shard_count)
    with (
        mock.patch("jax_loader._plan.layout._is_nvidia", lambda device: True),
        mock.patch(
            "jax_loader._transform.graph_executor.Runner",
            lambda graph, rows, threads, _: Runner(graph, rows, threads, None),
        ),
        mock.patch("jax_loader._transform.compiling.trace", _screening),
        source.compiled(LANES * ROWS, transform=_undecoded, sharding=sharding, prefetch=0) as loader,
    ):
        # One lane at a time, so that no thread is slowed by waiting for a core or the GIL.
        loader._compiled.opened().delivery._lanes.count = 1
        steps = loader.iterate(loader.init(), _STEPS * (rounds + 2))
        marks = [(total := _python_seconds(), total - released.seconds) for _ in steps][_STEPS::_STEPS]
    total, held = np.diff(marks, axis=0).T * 1e6 / (_STEPS * LANES * ROWS)
    return total.tolist(), held.tolist()
