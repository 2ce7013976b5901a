"""Real workers, and a cheaper kind for tests of many graphs."""

import dataclasses
import os
import time
import uuid
from concurrent.futures import wait

import numpy as np
import psutil

from jax_loader._base.pool.backend import POLL, Backend
from jax_loader._base.pool.messages import copied
from jax_loader._base.pool.server import Server
from tests.processes import PATIENCE
from tests.support import assert_same

_servers = {}


@dataclasses.dataclass
class Reused(Backend):
    """Every loader's workers are one process that has started already. It notes the size of each request."""

    pool: object
    count: int = 3
    sent: list = dataclasses.field(default_factory=list)

    def threads(self):
        return 1

    def launcher(self, source):
        self.key, self.source = uuid.uuid4(), source
        return lambda: self

    def call(self, request, check):
        self.sent.append(sum(map(len, request)))
        reply = self.pool.submit(_serve, self.key, self.source, request)
        while not wait([reply], POLL).done:
            check()
        return copied(reply.result())

    def kill(self):
        pass


def _serve(key, source, request):
    if key not in _servers:
        _servers.clear()
        _servers[key] = Server(source)
    return _servers[key](request)


def batches(source, size, steps, **options):
    with source.compiled(size, **options) as loader:
        return [batch for batch, _ in loader.iterate(loader.init(7), steps)]


def assert_same_batches(found, expected):
    """But for the field of `with_pid`."""
    for pair in zip(found, expected, strict=True):
        assert_same(*({name: np.asarray(it) for name, it in batch.items() if name != "pid"} for batch in pair))


def with_pid(record):
    return {**record, "pid": os.getpid()}


def pids_of(loader, state, count):
    """Steps until `count` workers have made a row. Gives their ids, and the state then."""
    pids, deadline = set(), time.monotonic() + PATIENCE
    while len(pids) < count:
        batch, state = loader.step(state)
        pids |= set(batch["pid"].tolist())
        assert time.monotonic() < deadline
    return sorted(pids), state


def assert_all_end(pids):
    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while left := list(filter(running, pids)):
        assert time.monotonic() < deadline, left
        time.sleep(0.02)
