"""Processes that scan files. `multiprocessing` would fork JAX's threads, or run the user's script again."""

from __future__ import annotations

import dataclasses
import os
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Generic, Self, TypeVar

from jax_loader._base.limits import limits
from jax_loader._base.locks import Lock
from jax_loader._storage.files import FileSet
from jax_loader._storage.scan_progress import listening

T = TypeVar("T")

# The package's `__init__` is passed over. It imports JAX, which takes ten times as long as all that a scan needs.
_PROGRAM = """
import sys, types
descriptor, folder, *sys.path = sys.argv[1:]
sys.modules["jax_loader"] = package = types.ModuleType("jax_loader")
package.__path__ = [folder]
from jax_loader._storage.scan_process import serve
serve(int(descriptor))
"""
_PACKAGE = Path(__file__).resolve().parents[1]


class ScanFailed(Exception):
    """The scan raised, or its process could not start or was killed."""


class ScanProcesses(Generic[T]):
    """A process for each thread that asks at once. They start when needed, and end with the `with` block."""

    def __init__(self, scan: Callable[[FileSet, int], T], files: FileSet) -> None:
        self.closed = False
        self._work = scan, files, dataclasses.asdict(limits)
        self._started: list[subprocess.Popen[bytes]] = []
        self._idle: list[Connection] = []
        self._lock = Lock()

    def scan(self, number: int, reach: Callable[[float], None]) -> T:
        try:
            pipe = self._take()
            pipe.send(number)
            while isinstance(answer := pipe.recv(), float):
                reach(answer)
        except Exception as error:
            raise ScanFailed from error
        self._idle.append(pipe)
        return answer[0]  # type: ignore[no-any-return]

    def _take(self) -> Connection:
        with self._lock:
            if self._idle:
                return self._idle.pop()
            # In a frozen or embedded program, the executable is that program.
            if self.closed or not Path(sys.executable).name.startswith("python"):
                raise ScanFailed
            ours, theirs = Pipe()
            with theirs:
                arguments = [str(theirs.fileno()), str(_PACKAGE), *map(str, sys.path)]
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _PROGRAM, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Or NumPy starts a thread for each core.
                )
                self._started.append(process)
        ours.send(self._work)
        return ours

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.closed = True
        with self._lock:
            self._idle.clear()
            for process in self._started:
                process.kill()
            for process in self._started:
                process.wait()


def serve(descriptor: int) -> None:
    """Any error ends the process. So does the loss of its parent, at the next report."""
    pipe = Connection(descriptor)
    scan, files, settings = pipe.recv()
    for name, value in settings.items():
        setattr(limits, name, value)
    with listening(lambda share: pipe.send(float(share))):
        while True:
            pipe.send([scan(files, pipe.recv())])
