"""Workers on this machine: new interpreters, which neither fork JAX's threads nor run the user's script again.

The process pools of loky and `multiprocessing` do not serve. They need semaphores in `/dev/shm`, wait at exit for
running tasks, and break as a whole when one process dies.
"""

import contextlib
import functools
import gc
import marshal
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax_loader._base.errors import LoaderError
from jax_loader._base.pool.backend import POLL, Backend, Worker, WorkerLost
from jax_loader._base.pool.messages import Frames, copied
from jax_loader._base.pool.server import Server
from jax_loader._base.pool.shared_memory import SharedMemory
from jax_loader._base.processes import CPU_ONLY, usable_cores

# A worker that holds the GIL cannot watch its parent. So a small process leads the worker's process group, and kills
# the group, with whatever the worker has started, when the parent is gone. A fork of the parent keeps the pipe open.
_WATCHDOG = """\
import os, select
parent = os.getppid()
while os.getppid() == parent and not select.select([0], [], [], 0.5)[0]: pass
os.killpg(0, 9)"""
_WORKER = f"""\
import marshal, sys
sys.path[:], sys.argv[:], descriptors = marshal.load(sys.stdin.buffer)
import {__name__} as worker
worker.serve(*descriptors)"""
_WAIT_FOR_DEATH = 2.0  # Seconds. A process that waits for a dead disk cannot even be killed.
try:
    _IMPORTED_IN = os.getcwd()  # What "" in `sys.path` meant before any `os.chdir`.
except FileNotFoundError:
    _IMPORTED_IN = ""


@dataclass(frozen=True)
class Processes(Backend):
    count: int

    def threads(self) -> int:
        return max(1, usable_cores() // self.count)

    def launcher(self, source: Frames) -> Callable[[], Worker]:
        (shared := SharedMemory()).write(source)  # All workers map it, so they share its large arrays.
        return functools.partial(_Process, shared)


class _Process:
    """Messages go by shared memory, and a byte on a socket says that one is there.

    The worker is outside the terminal's process group, so Ctrl-C is the parent's alone to handle.
    """

    def __init__(self, source: SharedMemory) -> None:
        self._mailbox, self._ready = SharedMemory(), False
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(POLL)
        self._processes: list[subprocess.Popen[bytes]] = []
        with theirs:
            try:
                self._start((theirs.fileno(), source.fd, self._mailbox.fd))
            except OSError as error:
                self.kill()
                raise LoaderError(f"Cannot start a worker with the Python at {sys.executable!r}: {error}") from error

    def _start(self, descriptors: tuple[int, ...]) -> None:
        def start(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
            return subprocess.Popen(command, stdin=subprocess.PIPE, **options)

        python = sys.executable or ""
        self._processes.append(watchdog := start([python, "-I", "-S", "-c", _WATCHDOG], process_group=0))
        command = [python, "-X", "faulthandler", "-c", _WORKER]
        worker = start(command, process_group=watchdog.pid, pass_fds=descriptors, env=os.environ | CPU_ONLY)
        self._processes.append(worker)
        path = [str(entry) or _IMPORTED_IN for entry in sys.path]
        assert worker.stdin
        with contextlib.suppress(BrokenPipeError), worker.stdin:
            worker.stdin.write(marshal.dumps((path, list(map(str, sys.argv)), descriptors)))

    def call(self, request: Frames, check: Callable[[], None]) -> Frames:
        self._mailbox.write(request)
        worker = self._processes[-1]
        with contextlib.suppress(ConnectionError):
            self._socket.send(b"?", getattr(socket, "MSG_NOSIGNAL", 0))
        while worker.poll() is None:
            try:
                if self._socket.recv(1):
                    self._ready = True
                    return copied(self._mailbox.read())
            except TimeoutError:
                check()
                continue
            except ConnectionError:
                pass
            with contextlib.suppress(subprocess.TimeoutExpired):  # The socket closes just before the process ends.
                worker.wait(POLL)
            check()
        if worker.returncode < 0:
            names = {int(known): known.name for known in signal.Signals}
            raise WorkerLost(f"it ended with {names.get(-worker.returncode, f'signal {-worker.returncode}')}")
        if not self._ready:
            raise LoaderError(f"A worker exited with status {worker.returncode} as it started. See what it printed")
        raise WorkerLost(f"it ended with status {worker.returncode}")

    def kill(self) -> None:
        self._socket.close()
        for watchdog in self._processes[:1]:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(watchdog.pid, signal.SIGKILL)
        for process in self._processes:
            process.kill()  # In case it has left the group.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_WAIT_FOR_DEATH)
            if process.stdin:
                process.stdin.close()


def serve(channel: int, source: int, mailbox: int) -> None:
    """The worker's main function."""
    for descriptor in (channel, source, mailbox):
        os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It may print, though it is not in the foreground.
    if sys.stdout:
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # It ends by being killed.
    server, messages = Server(SharedMemory(source).read()), SharedMemory(mailbox)
    gc.freeze()
    with contextlib.suppress(ConnectionError):
        while os.read(channel, 1):
            reply = server(copied(messages.read()))
            try:
                messages.write(reply)
            except LoaderError as error:
                messages.write(server.failure(error))
            del reply
            os.write(channel, b"!")
