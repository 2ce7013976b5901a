"""Processes on this machine that form one JAX job, as hosts would."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax


@contextlib.contextmanager
def job_of(hosts: int, scratch: Path) -> Iterator[Callable[..., list[Any]]]:
    """Yields `everywhere(fn, *arguments)`, which gives each host's result."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        spawning = multiprocessing.get_context("spawn")
        given = [(address, hosts, host, tempfile.mkdtemp(dir=scratch)) for host in range(hosts)]
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawning, _join, own)) for own in given]

        def everywhere(*call: Any) -> list[Any]:
            return [future.result() for future in [pool.submit(*call) for pool in pools]]

        yield everywhere
        everywhere(jax.distributed.shutdown)


def by_rows() -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))


def _join(address: str, hosts: int, host: int, cache: str) -> None:
    os.environ["JAX_LOADER_CACHE"] = cache  # No host shares what it has learnt.
    jax.config.update("jax_platforms", "cpu")
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, hosts, host, **options)
