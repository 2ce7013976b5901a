"""Workers as actors on a Ray cluster."""

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Any

from jax_loader._base.checks import whole_number
from jax_loader._base.errors import LoaderError
from jax_loader._base.pool.backend import POLL, Backend, Worker, WorkerLost
from jax_loader._base.pool.messages import Frames, copied
from jax_loader._base.pool.server import Server
from jax_loader._base.processes import CPU_ONLY
from jax_loader._base.ray_cluster import connected_ray, import_ray

_MOST = 4096
_NOT_FOR_WORKERS = ("num_gpus", "name", "lifetime", "max_restarts", "max_task_retries", "max_concurrency")


def ray_workers(n: int, **options: Any) -> Backend:
    """For `compiled(workers=...)`: host work runs in `n` actors of a Ray cluster, for each host that has the loader.

    They join the cluster of your `ray.init`. Without one, a local cluster starts. Needs the `ray` extra.

    Args:
        n: How many workers.
        **options: Ray's options for each actor, such as `num_cpus`, `resources` or `runtime_env`. A worker has
            `num_cpus` threads. Without that option it has one, and reserves no CPU.
    """
    if refused := [name for name in _NOT_FOR_WORKERS if options.get(name)]:
        raise ValueError(
            f"ray_workers takes no {refused[0]}: workers use no accelerator, and the loader starts and ends them itself"
        )
    import_ray().remote(_Actor).options(**options)  # Ray checks them.
    return _RayWorkers(whole_number("ray_workers' n", n, 1, _MOST), options)


def whole_cluster() -> Backend:
    """A worker for each CPU of the cluster."""
    return ray_workers(min(max(1, int(connected_ray().cluster_resources().get("CPU", 0))), _MOST), num_cpus=1)


@dataclass(frozen=True)
class _RayWorkers(Backend):
    count: int
    options: Mapping[str, Any]

    def threads(self) -> int:
        return max(1, int(self.options.get("num_cpus") or 1))

    def launcher(self, source: Frames) -> Callable[[], Worker]:
        ray, environment = connected_ray(), dict(self.options.get("runtime_env") or {})
        environment["env_vars"] = CPU_ONLY | environment.get("env_vars", {})
        options = {"scheduling_strategy": "SPREAD", **self.options, "runtime_env": environment}
        return functools.partial(_Handle, ray, _session(ray), ray.remote(_Actor).options(**options), ray.put(source))


class _Actor:
    def __init__(self, source: Frames) -> None:
        self._server = Server(copied(source))  # Ray's own arrays are read-only.

    def serve(self, request: Frames) -> Frames:
        return self._server(copied(request))


class _Handle:
    """After `ray.shutdown()` it leaves Ray alone, since almost any call would start a new cluster."""

    def __init__(self, ray: Any, session: Any, actors: Any, source: Any) -> None:
        self._ray, self._session = ray, session
        self._check_session()
        self._actor = actors.remote(source)

    def call(self, request: Frames, check: Callable[[], None]) -> Frames:
        errors = self._ray.exceptions
        self._check_session()
        try:
            reply = self._actor.serve.remote(request).future()
            while not wait([reply], POLL).done:
                check()
                self._check_session()
            return copied(reply.result())
        except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError, errors.NodeDiedError) as error:
            said = "Ray said: " + " ".join(str(error).split()).rstrip(".")
            if getattr(error, "actor_init_failed", False):
                raise LoaderError(f"A worker cannot start. Is jax_loader installed on every node? {said}") from None
            raise WorkerLost(said) from None

    def kill(self) -> None:
        if _session(self._ray) == self._session:
            self._ray.kill(self._actor)

    def _check_session(self) -> None:
        if _session(self._ray) != self._session:
            raise LoaderError("Ray was shut down under this loader. After loader.close(), it starts new workers")


def _session(ray: Any) -> Any:
    return ray.is_initialized() and ray.get_runtime_context().get_node_id()
