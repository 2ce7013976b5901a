"""Sources that fail on purpose, and ways to watch threads and processes."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np

import jax_loader as jl

PATIENCE = 60  # Only a failing test waits this long.


def labelled(count=24):
    return jl.from_arrays({"x": np.arange(1, count + 1), "label": np.arange(1, count + 1) * 10})


def failing_on(bad):
    def parse_record(record):
        if record["x"] in bad:
            raise ValueError(f"cannot parse {record['x']}")
        return record

    return parse_record


def cropped(s):
    """Fails inside DALI on a row shorter than four values, and draws a random number for every row."""
    from nvidia.dali import fn

    window = fn.slice(s["signal"], start=[0], shape=[4], axes=[0], out_of_bounds_policy="error")
    return {"x": s["x"], "label": s["label"], "signal": window + fn.random.uniform(range=(0, 1))}


def signals(bad=(), count=24):
    """Records for `cropped`. Those whose `x` is in `bad` are too short for it."""
    rows = [
        {"x": x, "label": 10 * x, "signal": np.full(2 if x in bad else 5, x, np.float32)} for x in range(1, count + 1)
    ]
    return jl.from_sequence(rows)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


@contextlib.contextmanager
def without_collector():
    """Shows that something is freed at once, and not whenever the cycle collector next runs."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def loader_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("jax_loader")}


def native_threads():
    return set(os.listdir("/proc/self/task"))


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


def python(script, *arguments):
    """Runs a script to its end in a new interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    return subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE, cwd=root, check=False)
