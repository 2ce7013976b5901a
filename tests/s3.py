"""A real S3 server on loopback, and a proxy that slows or cuts its connections. The benchmarks use them too."""

import asyncio
import contextlib
import functools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import filelock

KEY, SECRET = "dummy-access-key", "dummy-secret-key"


@functools.cache
def find_rclone():
    """The one on the path, or else conda-forge's build, installed once into this Python environment."""
    if found := shutil.which("rclone"):
        return found
    home = Path(sys.prefix, "rclone")
    with filelock.FileLock(home.with_suffix(".lock")):
        if not (home / "installed").exists():
            asyncio.run(_install("rclone", home))
            (home / "installed").touch()
    return str(home / "bin" / "rclone")


async def _install(package, home):
    import rattler

    found = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(found, home, show_progress=False)


def options(port):
    """`storage_options` for a server or proxy on this loopback port."""
    endpoint = f"http://127.0.0.1:{port}"
    return {"key": KEY, "secret": SECRET, "endpoint_url": endpoint, "client_kwargs": {"region_name": "us-east-1"}}


@dataclass(frozen=True)
class Server:
    """Each folder of `root` is a bucket: `root / "a" / "b.tar"` is `s3://a/b.tar`."""

    root: Path
    port: int

    @property
    def options(self):
        return options(self.port)

    def url(self, path):
        return f"s3://{Path(path).relative_to(self.root).as_posix()}"


@contextlib.contextmanager
def serve(root, *, live=True):
    """Serves the folder with rclone. Pass `live=False` if its files will not change: requests are then much cheaper."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [find_rclone(), "serve", "s3", str(root), f"--addr=127.0.0.1:{port}", f"--auth-key={KEY},{SECRET}"]
    # rclone would hash a whole shard for each range request.
    command += ["--etag-hash=", "--config=", "--copy-links", "--buffer-size=0", "--poll-interval=0"]
    command += ["--dir-cache-time=1ms"] * live  # With 0, a timer of rclone's spins for ever after an upload.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "RCLONE_"))}
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process:
        try:
            deadline = time.monotonic() + 60
            while not _listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"rclone did not start: {log.read().decode()}")
                time.sleep(0.02)
            yield Server(Path(root), port)
        finally:
            process.kill()


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Proxy:
    """Relays HTTP to a loopback port on threads of this process. Use it in a `with` block.

    Attributes:
        latency: Seconds added to each request.
        requests: The request lines seen so far.
        sent: The bytes of all replies so far, with their headers.
        drops: How many more replies to cut off once `drop_after` bytes of them have passed.
        gate: A `threading.Barrier` that each request waits at, to show that they are in flight together.
    """

    def __init__(self, upstream, latency=0.0):
        self.latency = latency
        self.requests, self.sent = [], 0
        self.drops, self.drop_after = 0, 2000
        self.gate = None
        self._upstream = upstream
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        self.options = options(self.port)
        self._lock = threading.Lock()
        self._sockets, self._threads = [], []
        self._acceptor = threading.Thread(target=self._accept, daemon=True)

    def __enter__(self):
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._acceptor.join()
        _hang_up(*self._sockets)
        for thread in self._threads:
            thread.join()
        for one in (self._listener, *self._sockets):
            one.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._sockets.append(client := self._listener.accept()[0])
                self._sockets.append(server := socket.create_connection(("127.0.0.1", self._upstream)))
                replied = [0]
                for relay, source, target in (self._ask, client, server), (self._reply, server, client):
                    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    thread = threading.Thread(target=_relay, args=(relay, source, target, replied), daemon=True)
                    self._threads.append(thread)
                    thread.start()

    def _ask(self, data, target, replied):
        if data.startswith((b"GET ", b"HEAD ")):
            self.requests.append(data.partition(b"\r\n")[0].decode())
            replied[0] = 0
            if gate := self.gate:
                gate.wait()
            time.sleep(self.latency)
        target.sendall(data)

    def _reply(self, data, target, replied):
        with self._lock:
            room = self.drop_after - replied[0]
            drop = self.drops > 0 and len(data) > room
            self.drops -= drop
            self.sent += len(data)
        replied[0] += len(data)
        target.sendall(data[: max(room, 0)] if drop else data)
        if drop:
            raise ConnectionAbortedError


def _relay(forward, source, target, replied):
    with contextlib.suppress(OSError, threading.BrokenBarrierError):
        while data := source.recv(1 << 18):
            forward(data, target, replied)
    _hang_up(source, target)


def _hang_up(*sockets):
    for one in sockets:
        with contextlib.suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)
