"""Workers on this machine. Each is a loky pool of one process, since a death breaks a whole pool."""

import functools
import gc
import multiprocessing.resource_tracker
import re
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass

import loky

from jax_loader._base.processes import process_pool, usable_cores
from jax_loader._loader import lifetime
from jax_loader._loader.workers.messages import Frames, copied
from jax_loader._loader.workers.pool import Backend, ResultOf, Worker, WorkerLost
from jax_loader._loader.workers.server import Server
from jax_loader._loader.workers.shared_memory import SharedMemory

_serving: tuple[Server, SharedMemory]  # In a worker.


@dataclass(frozen=True)
class Processes(Backend):
    count: int

    def threads(self) -> int:
        return max(1, usable_cores() // self.count)

    def launcher(self, source: Frames) -> Callable[[], Worker]:
        (shared := SharedMemory()).write(source)  # All workers map it, so they share its large arrays.
        return functools.partial(_Process, shared)


class _Process:
    """Requests go by shared memory as replies do: loky hangs if a process dies amid a long message on its pipes."""

    def __init__(self, source: SharedMemory) -> None:
        self._mailbox = SharedMemory()
        self._pool = process_pool(1, _set_up, source, self._mailbox)
        # The process inherits this thread's mask, so Ctrl-C cannot interrupt its imports. Starting a tracker clears it.
        multiprocessing.resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])

    def call(self, request: Frames, result_of: ResultOf) -> Frames:
        self._mailbox.write(request)
        try:
            done = self._pool.submit(_serve)
            lifetime.stop_before_pools_are_joined()
            result_of(done)
        except loky.BrokenProcessPool as error:
            code = re.search(r"exit codes of the workers are \{(.+)\}", str(error))
            raise WorkerLost(f"it ended with {code[1] if code else 'an unknown status'}") from None
        return copied(self._mailbox.read())

    def kill(self) -> None:
        self._pool.shutdown(kill_workers=True)


def _set_up(source: SharedMemory, mailbox: SharedMemory) -> None:
    global _serving
    _serving = Server(source.read()), mailbox
    # loky would take a filling block cache for a leak and restart the process, or collect garbage every second.
    loky.process_executor._MEMORY_LEAK_CHECK_DELAY = sys.maxsize
    gc.freeze()


def _serve() -> None:
    server, mailbox = _serving
    mailbox.write(server(copied(mailbox.read())))
