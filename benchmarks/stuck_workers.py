"""How soon stuck workers are gone when training ends, and what hangs cost."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax_loader as jl
from benchmarks.harness import Setting, alone
from benchmarks.results import Figure, Result

_GIVE_UP = 30.0
_HANGS = 10
_COUNTS = (1, 2, 3)


def _hang(language: str) -> None:
    ctypes.PyDLL(None).sleep(9999) if language == "C" else time.sleep(9999)  # `PyDLL` keeps the GIL.


def _stuck(folder: Path, language: str, record: dict[str, Any]) -> dict[str, Any]:
    if record["x"] >= 6:
        (folder / str(os.getpid())).touch()
        _hang(language)
    return record


def _train(folder: Path, language: str, count: int, ending: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    loader = jl.from_arrays({"x": list(range(99))}).map(partial(_stuck, folder, language)).compiled(6, workers=count)
    _, state = loader.step(loader.init())
    while len(os.listdir(folder)) < count:
        time.sleep(0.01)
    print("stuck", flush=True)
    sys.stdin.readline() if ending == "exit" else loader.step(state)


def seconds_to_end(language: str, count: int, ending: str) -> float:
    """Until the training process and all its descendants are gone."""
    import psutil

    def runs(process: Any) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return bool(process.status() != psutil.STATUS_ZOMBIE)
        return False

    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __name__, folder, language, str(count), ending]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, process_group=0, **pipes) as script:
            assert script.stdin and script.stdout and script.stdout.readline() == b"stuck\n"
            processes = [parent := psutil.Process(script.pid), *parent.children(recursive=True)]
            began = time.monotonic()
            if ending == "exit":
                script.stdin.close()
            else:
                os.killpg(script.pid, signal.SIGINT) if ending == "Ctrl-C" else script.kill()
            while any(map(runs, processes)) and time.monotonic() < began + _GIVE_UP:
                time.sleep(0.01)
            seconds = time.monotonic() - began
            for process in filter(runs, processes):
                process.kill()
    return seconds


def _hangs_once(folder: Path, record: dict[str, Any]) -> dict[str, Any]:
    if record["x"] % 24 == 23 and not (marker := folder / str(record["x"])).exists():
        marker.touch()
        _hang("C" if record["x"] % 48 == 23 else "Python")
    return record


def with_hangs(count: int) -> tuple[float, int]:
    """The seconds that an epoch takes, and its wrong rows."""
    with tempfile.TemporaryDirectory() as folder:
        source, began = jl.from_arrays({"x": list(range(24 * _HANGS))}), time.monotonic()
        with source.map(partial(_hangs_once, Path(folder))).compiled(6, workers=count) as loader:
            rows = [x for batch, _ in loader.epoch(loader.init()) for x in batch["x"].tolist()]
        assert len(os.listdir(folder)) == _HANGS
    return time.monotonic() - began, sum(a != b for a, b in itertools.zip_longest(rows, range(24 * _HANGS)))


def stuck_workers(at: Setting) -> Result:
    figures = []
    with ThreadPoolExecutor() as pool:  # The runs with hangs mostly wait, so they share the machine.
        hangs = {count: pool.submit(alone, partial(with_hangs, count)) for count in _COUNTS}
        for ending in "exit", "Ctrl-C", "SIGKILL":
            slowest = max(seconds_to_end(language, count, ending) for language in ("Python", "C") for count in _COUNTS)
            figures.append(Figure(f"From {ending} until no process is left, at most", slowest, at_most=5, unit=" s"))
    for count, run in hangs.items():
        seconds, wrong = run.result()
        what = f"`workers={count}`, ten hangs in {seconds:.0f} s: wrong rows"
        figures.append(Figure(what, wrong, at_most=0, unit=""))
    return Result(figures)


if __name__ == "__main__":
    _train(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4])
