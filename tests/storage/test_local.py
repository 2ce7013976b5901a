import errno
import os
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._storage import memory_maps as mapping
from jax_loader._storage.listing import find_files
from jax_loader._storage.memory_maps import open_files

DATA = np.random.default_rng(0).bytes(300_000)


def ranges(files, *triples):
    return files.read_ranges(*np.array(triples).T)


@pytest.fixture
def files(tmp_path):
    for number in range(6):
        (tmp_path / f"{number}.bin").write_bytes(DATA[number:])
    yield find_files(tmp_path)
    open_files.release_all()


@pytest.fixture
def leases(files):
    mapped = mapping.MappedFile(files.file(0))
    mapped.release()
    if not mapped.leased:
        pytest.skip("this file system grants no leases, so nothing is mapped")


@pytest.mark.parametrize("way", ["mapped", "no lease", "some leases", "too many files"])
def test_ranges(files, way, limit, monkeypatch):
    if way == "no lease":
        monkeypatch.setattr(mapping, "_lease", lambda descriptor: False)
    if way == "some leases":
        lease = mapping._lease
        monkeypatch.setattr(mapping, "_lease", lambda it: os.fstat(it).st_size != len(DATA) - 1 and lease(it))
    limit("open_files", 2 if way == "too many files" else 256)
    wanted = [(3, 10, 20), (0, 5, 5), (3, 15, 200_000), (1, 299_990, 299_999), (3, 10, 20)]
    assert [bytes(data) for data in ranges(files, *wanted)] == [DATA[n + a : n + b] for n, a, b in wanted]
    for odd in 0, 1:
        spans = [(3, 8 + odd, 48 + odd), (0, 4, 4), (1, 299_992, 299_996)]
        arrays = files.read_arrays(*np.array(spans).T, np.dtype(">u4"))
        assert [(array.dtype, array.tobytes()) for array in arrays] == [
            (">u4", DATA[n + a : n + b]) for n, a, b in spans
        ]
    with pytest.raises(LoaderError, match=r"1\.bin has no bytes"):
        ranges(files, (1, 0, 300_000))


def test_ranges_are_not_copied(files, leases):
    first, second = (np.frombuffer(ranges(files, (0, 100, 200))[0], np.uint8) for _ in range(2))
    assert np.shares_memory(first, second)
    assert not first.flags.writeable


def test_many_whole_files_keep_their_order(files):
    numbers = np.arange(70) % 6
    assert files.read_files(numbers) == [DATA[number:] for number in numbers]


def test_file_object(files):
    file = files.open(2)
    file.seek(-4, os.SEEK_END)
    assert (file.read(100), file.read(), file.tell()) == (DATA[-4:], b"", len(DATA) - 2)
    assert files.open(0, 4096).readline() == DATA[: DATA.index(b"\n") + 1]


def whole_mapping(files):
    with files.mapped(0) as view:
        return view[0]


@pytest.mark.parametrize(
    "read", [lambda f: ranges(f, (0, 0, 9)), lambda f: f.read_files(np.array([0])), lambda f: f.read(0), whole_mapping]
)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: os.truncate(path, 10), "has changed from 300,000 to 10 bytes"),
        (lambda path: (path.write_bytes(DATA[::-1]), os.utime(path, (1, 1))), "has changed since"),
        (lambda path: path.unlink(), "has vanished"),
    ],
)
def test_a_changed_file_is_an_error(files, tmp_path, read, change, message):
    read(files)
    change(tmp_path / "0.bin")
    with pytest.raises(LoaderError, match=rf"0\.bin {message}"):
        read(files)


@pytest.mark.parametrize("read", ["read_ranges(*span)", "read_arrays(*span, np.dtype('u2'))"])
def test_views_on_loan_outlive_a_truncation(files, tmp_path, read):
    script = f"""
import os, sys, numpy as np
from jax_loader._storage.listing import find_files
path = {str(tmp_path / "0.bin")!r}
span = np.array([[1, 0, 2], [0, 70_002, 100], [1000, 300_000, 900]])
_, view, _ = find_files(os.path.dirname(path)).{read}
array = np.frombuffer(view, np.uint8)
del view
os.truncate(path, 0)
sys.stdout.buffer.write(array.tobytes())
"""
    assert subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True).stdout == DATA[70_002:]


def test_views_of_one_read_outlive_the_closing_and_truncation_of_all_its_files(files, tmp_path, leases):
    views = ranges(files, *((number, 40_000 * number, 40_000 * number + 9000) for number in (4, 0, 5, 2)))
    open_files.release_all()
    for path in tmp_path.glob("*.bin"):
        os.truncate(path, 0)
    assert views == [DATA[40_001 * number :][:9000] for number in (4, 0, 5, 2)]


def test_open_files_are_bounded_and_let_go(tmp_path, files, limit):
    def held():
        return [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]

    limit("open_files", 3)
    views = [ranges(files.subset([number]), (0, 0, 9))[0] for number in range(6)]
    assert len(held()) == 3
    assert views == [DATA[number : number + 9] for number in range(6)]
    watchers = [thread for thread in threading.enumerate() if thread.name == "jax_loader-files"]
    del views
    watchers[-1].join(30)
    assert not held()
    assert not [one for one in psutil.Process().memory_maps() if one.path.startswith(str(tmp_path))]


def test_a_failing_disk_is_retried_and_then_reported(files, monkeypatch, no_pauses):
    failures, pread = [None] * 3, os.preadv

    def flaky(descriptor, views, offset):
        if failures:
            failures.pop()
            raise OSError(errno.EIO, "Input/output error")
        return pread(descriptor, [views[0][:1000]], offset)

    monkeypatch.setattr(os, "preadv", flaky)
    assert files.read(0, 0, 5000) == DATA[:5000]
    failures += [None] * 99
    with pytest.raises(LoaderError, match=r"0\.bin failed 6 times.*Input/output"):
        files.read(0)


def test_a_file_past_the_limit_is_a_bad_record(files, limit):
    limit("record_bytes", 1000)
    with pytest.raises(BadRecord, match=r"jl\.limits\.record_bytes"):
        files.read_files(np.array([0]))
