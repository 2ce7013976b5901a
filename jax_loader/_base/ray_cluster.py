"""Joins the user's Ray cluster, or starts one that talks to nothing beyond this machine.

All use of Ray's private API is in `offline`.
"""

import atexit
import contextlib
import functools
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from jax_loader._base.checks import require
from jax_loader._base.errors import LoaderError
from jax_loader._base.processes import CPU_ONLY, usable_cores
from jax_loader._base.threads import Lock

LOOPBACK = "127.0.0.1"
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

    from ray._private import accelerators, node, ray_constants, utils

    # Where clusters are enabled, Ray swaps a loopback address for the one from which it can reach 8.8.8.8.
    environment = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage reports off, this server asks three clouds' metadata services where it is.
        mock.patch.object(node.Node, "start_api_server"),
        mock.patch.object(utils, "set_sigterm_handler"),  # Training scripts save a checkpoint in theirs.
    ):
        # Ray probes for any accelerator whose count is not given, and asks Google's metadata service about a TPU.
        counts = dict.fromkeys(accelerators.get_all_accelerator_resource_names() - {"GPU"}, 0)
        yield {"include_dashboard": False, "num_gpus": 0, "resources": counts}


def ray_map(fn: Any, items: Any) -> Iterator[Any]:
    from jax_loader._base.pool.mapping import map_on
    from jax_loader._base.pool.ray import whole_cluster

    return map_on(whole_cluster(), fn, items)
