"""Joins the user's Ray cluster, or starts one that talks to nothing beyond this machine.

All use of Ray's private API is in this file, and a cluster also starts without it.
"""

import atexit
import contextlib
import functools
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

from jax_loader._base.checks import require
from jax_loader._base.errors import LoaderError
from jax_loader._base.processes import CPU_ONLY, usable_cores
from jax_loader._base.reporting import warn
from jax_loader._base.threads import Lock

LOOPBACK = "127.0.0.1"
_PATCHES = {
    # Where clusters are enabled, Ray swaps a loopback address for the one from which it can reach 8.8.8.8.
    "ray._private.ray_constants.ENABLE_RAY_CLUSTER": False,
    # Even with the dashboard and usage reports off, this server asks three clouds' metadata services where it is.
    "ray._private.node.Node.start_api_server": lambda *_, **__: None,
}
_starting = Lock()


def import_ray() -> Any:
    return require("ray", extra="ray", purpose="Running on Ray")


def connected_ray() -> Any:
    """The `ray` module. Unless `ray.init` has been called, a local cluster starts, and ends with this process."""
    ray = import_ray()
    with _starting:
        if not ray.is_initialized():
            address = _local_cluster()
            with offline():
                ray.init(address, _node_ip_address=LOOPBACK, logging_level=logging.WARNING)
    return ray


@functools.cache
def _local_cluster() -> str:
    """Its address. Ray forks to start its servers, so a new interpreter does that, and not one that JAX runs in."""
    command = [sys.executable, "-c", f"import {__name__} as cluster; cluster._run_until_stdin_closes()"]
    environment = os.environ | CPU_ONLY | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    head = subprocess.Popen(command, env=environment, start_new_session=True, **pipes)
    atexit.register(head.communicate)
    atexit.register(import_ray().shutdown)
    for line in head.stdout or ():
        if line.startswith(LOOPBACK):
            return line.strip()
    raise LoaderError("A local Ray cluster did not start. Its error is above. To use your own, call ray.init first")


def _run_until_stdin_closes() -> None:
    with offline() as node:
        quiet = {"logging_level": logging.WARNING, "log_to_driver": False}
        cluster = import_ray().init("local", num_cpus=usable_cores(), _node_ip_address=LOOPBACK, **quiet, **node)
    print(cluster.address_info["gcs_address"], flush=True)
    sys.stdin.read()


@contextlib.contextmanager
def offline() -> Iterator[dict[str, Any]]:
    """Yields arguments for the Ray nodes that start in the block, which then contact no outside address."""
    from unittest import mock

    with contextlib.ExitStack() as stack:
        environment = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        stack.enter_context(mock.patch.dict(os.environ, environment))
        own = signal.getsignal(signal.SIGTERM)  # `ray.init` replaces it, and training scripts save a checkpoint in it.
        if threading.current_thread() is threading.main_thread() and own is not None:
            stack.callback(signal.signal, signal.SIGTERM, own)
        for target, value in _PATCHES.items():
            try:
                stack.enter_context(mock.patch(target, value))
            except (ImportError, AttributeError):
                warn(
                    f"This version of Ray has no {target}, so its local cluster may ask the network for its own "
                    "address or cloud. To choose Ray's settings yourself, call ray.init first"
                )
        yield {"include_dashboard": False, "num_gpus": 0, "resources": dict.fromkeys(_accelerators(), 0)}


def _accelerators() -> set[str]:
    """Ray probes for any accelerator whose count is not given, and asks Google's metadata service about a TPU."""
    try:
        from ray._private.accelerators import get_all_accelerator_resource_names

        return set(get_all_accelerator_resource_names()) - {"GPU"}
    except (ImportError, TypeError):
        return {"TPU"}
