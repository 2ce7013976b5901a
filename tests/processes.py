"""Real processes, alone or joined by `jax.distributed` on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PATIENCE = 240  # Only a failing test waits this long.


class Process:
    def __init__(self, arguments, devices=1, cwd=ROOT):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, *map(str, arguments)]
        self.popen = subprocess.Popen(command, stdout=self._log, stderr=self._log, env=environment, cwd=cwd)

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.popen.poll() is None or condition(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.02)

    def finish(self):
        assert self.popen.wait(PATIENCE) == 0, self.output
        return self.output

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.popen.kill()
        self.popen.wait()
        self._log.close()


def output_of(*arguments, **options):
    with Process(arguments, **options) as process:
        return process.finish()


@contextlib.contextmanager
def job(count, *arguments, devices=1):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        joining = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", count, "--process-id"]
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Process([*arguments, *joining, at], devices)) for at in range(count)]
