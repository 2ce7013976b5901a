import contextlib
import functools
import gzip
import json
import operator
import os
import shutil
import signal
import sys
import time
import types

import numpy as np
import psutil
import pytest

import jax_loader as jl
from jax_loader._base.errors import LoaderError
from jax_loader._base.pool.local import Processes
from jax_loader._base.pool.mapping import map_on
from jax_loader._storage import scanning
from jax_loader._storage.listing import find_files
from jax_loader._storage.scanning import scan_each
from tests.formats.shard_files import example, write_array_record, write_tar, write_tfrecord
from tests.processes import PATIENCE, Process
from tests.storage import scans


@pytest.fixture
def files(tmp_path):
    for name in "abcde":
        (tmp_path / name).write_text(str(os.getpid()))
    return find_files(tmp_path)


@pytest.fixture(autouse=True)
def two_cores_and_nothing_left_running(monkeypatch):
    monkeypatch.setattr(scanning, "usable_cores", lambda: 2)
    before = psutil.Process().children()
    yield
    assert set(psutil.Process().children()) <= set(before)


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(scanning, "_TRIAL_BYTES", 0)


def test_a_quick_scan_stays_on_threads(files, monkeypatch):
    monkeypatch.setattr(time, "thread_time", lambda: 0)
    assert scan_each(scans.is_moved, files) == [False] * 5


def test_a_slow_scan_moves_to_processes_that_have_our_limits(files, limit, monkeypatch):
    monkeypatch.setattr(time, "thread_time", functools.partial(next, iter(range(0, 1000, 10))))
    limit("json_depth", 7)
    assert scan_each(scans.describe, files) == [(number, number > 0, 7) for number in range(5)]


def test_an_error_is_raised_in_full(files, eager):
    with pytest.raises(LoaderError, match="file 2 is bad") as raised:
        scan_each(scans.failing, files)
    assert str(raised.value.__cause__) == "the cause"
    assert raised.value.__context__ is None


def test_a_failure_with_many_tasks_waiting_leaves_no_process():
    results = map_on(
        Processes(1), operator.call, [os.getpid, *(functools.partial(time.sleep, n) for n in (-1, 60, 60))]
    )
    pid = next(results)
    with pytest.raises(ValueError, match="non-negative"):
        next(results)
    assert pid != os.getpid() and not psutil.pid_exists(pid)


def test_a_task_that_kills_every_worker_is_an_error(monkeypatch):
    monkeypatch.setattr("jax_loader._base.pool.mapping.TRIES", 2)
    with pytest.raises(LoaderError, match=r"killed 2 workers in a row.*status 7"):
        list(map_on(Processes(1), os._exit, [7]))


def test_threads_take_over_from_a_killed_process(files, eager):
    assert scan_each(scans.killed, files) == list(range(5))


@pytest.mark.parametrize("executable", [None, "", "/nowhere/python", shutil.which("true")])
def test_threads_do_it_where_python_cannot_be_started(files, eager, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    assert scan_each(scans.is_moved, files) == [False] * 5


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_processes_end_with_their_parent(tmp_path, how):
    script = f"""
import os, pathlib, signal, threading, time
from jax_loader._storage import listing, scanning
from tests.storage import scans
signal.signal(signal.SIGINT, signal.default_int_handler)
scanning._TRIAL_BYTES, scanning.usable_cores = 0, lambda: 2
for name in "ab":
    pathlib.Path({str(tmp_path)!r}, name).write_text(str(os.getpid()))
try:
    scanning.scan_each(scans.endless, listing.find_files({str(tmp_path)!r}))
except KeyboardInterrupt:
    while threading.active_count() > 1:
        time.sleep(0.01)
"""
    with Process(["-c", script]) as parent:
        parent.wait_until(lambda: sum(bool(path.read_text()) for path in tmp_path.glob("*.pid")) == 2)
        children = [psutil.Process(int(path.read_text())) for path in tmp_path.glob("*.pid")]
        parent.popen.send_signal(how)
        assert parent.popen.wait(PATIENCE) == (0 if how == signal.SIGINT else -how), parent.output
    deadline = time.monotonic() + PATIENCE
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            while child.status() != psutil.STATUS_ZOMBIE:  # An orphan stays one where nothing reaps it.
                assert time.monotonic() < deadline
                time.sleep(0.01)


def write_gzip(path, numbers):
    path.write_bytes(gzip.compress(write_tfrecord(path, [example(x=n) for n in numbers]).read_bytes()))


FORMATS = {
    "tar": (jl.read_webdataset, lambda path, numbers: write_tar(path, {f"{n}.cls": b"%d" % n for n in numbers})),
    "tfrecord": (jl.read_tfrecord, write_gzip),
    "array_record": (
        jl.read_array_record,
        lambda path, numbers: write_array_record(path, [example(x=n) for n in numbers], "group_size:1,uncompressed"),
    ),
    "jsonl": (
        jl.read_manifest,
        lambda path, numbers: path.write_text("".join(json.dumps({"x": [n] * n}) + "\n" for n in numbers)),
    ),
    "csv": (jl.read_manifest, lambda path, numbers: path.write_text("x,y\n" + "".join(f"{n},a{n}\n" for n in numbers))),
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_processes_build_the_same_index(suffix, tmp_path, cache, request, monkeypatch):
    read, write = FORMATS[suffix]
    for number in range(3):
        write(tmp_path / f"{number}.{suffix}", range(number * 5, number * 5 + 5))

    def indexes():
        shutil.rmtree(cache)
        assert len(read(tmp_path)) == 15
        return {path.name: path.read_bytes() for path in cache.rglob("*.index")}

    on_threads = indexes()
    request.getfixturevalue("eager")
    left_for_threads = []
    monkeypatch.setattr(scanning, "run_all", lambda scan, numbers, lanes: left_for_threads.append(numbers))
    assert indexes() == on_threads
    assert left_for_threads and not any(left_for_threads)


def test_the_bar_moves_within_one_file(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text((json.dumps({"x": "a" * 1000}) + "\n") * 20_000)
    steps = []
    bar = types.SimpleNamespace(update=lambda more=0: steps.append(more))
    monkeypatch.setattr(scanning, "progress_bar", lambda *_, **__: contextlib.nullcontext(bar))
    jl.read_manifest(tmp_path)
    size = (tmp_path / "a.jsonl").stat().st_size
    assert sum(steps) == size
    assert max(steps) < size / 4


def test_one_large_file_is_scanned_by_several_processes(tmp_path, eager, monkeypatch):
    written = [{"x": [n] * (n % 7), "name": "a" * n, **({"late": 0.5} if n == 90 else {})} for n in range(100)]
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, written)))
    monkeypatch.setattr(scanning, "_SPAN_BYTES", 1024)
    monkeypatch.setattr(scanning, "run_all", lambda scan, jobs, lanes: jobs and pytest.fail("threads scanned"))
    source = jl.read_manifest(tmp_path, label="name")
    assert [{**record, "x": record["x"].tolist()} for record in source] == [
        {**record, "name": n - 1 if n else None} for n, record in enumerate(written)
    ]
    assert source._node.reader.lengths(np.arange(100), "x").tolist() == [n % 7 for n in range(100)]
    assert source._node.reader.key(99).endswith("line 199")
