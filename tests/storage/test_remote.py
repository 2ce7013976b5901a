import functools
import http.server
import os
import pickle
import socket
import threading
import traceback

import numpy as np
import pytest

from jax_loader._base.errors import LoaderError
from jax_loader._storage.listing import find_files
from tests import s3

DATA = np.random.default_rng(0).bytes(2_000_000)


def ranges(files, *triples):
    return [bytes(data) for data in files.read_ranges(*np.array(triples).T)]


def report(caught):
    """All that a log could show of an error, but for the test's own source."""
    return "".join(traceback.format_exception(caught.type, caught.value, None)) + repr(caught.value.__context__)


@pytest.fixture
def files(bucket, proxy):
    (bucket.folder / "a é+%20.bin").write_bytes(DATA)
    files = find_files(bucket.url, proxy.options)
    proxy.requests.clear()
    return files


def test_near_ranges_share_a_request(files, proxy):
    wanted = [(0, 4000, 6000), (0, 1_900_000, 2_000_000), (0, 0, 10), (0, 7, 7)]
    assert ranges(files, *wanted) == [DATA[start:stop] for _, start, stop in wanted]
    assert len(proxy.requests) == 2


def test_a_batch_is_one_round_trip(bucket, proxy):
    for number in range(64):
        (bucket.folder / f"{number:02}").write_bytes(b"%d" % number)
    files = find_files(bucket.url, proxy.options)
    proxy.requests.clear()
    proxy.gate = threading.Barrier(64, timeout=20)
    assert files.read_files(np.arange(64)) == [b"%d" % number for number in range(64)]
    assert len(proxy.requests) == 64
    assert not proxy.gate.broken


def test_dropped_connections_change_nothing(files, proxy, no_pauses):
    proxy.drops = 3
    assert ranges(files, (0, 0, 500_000), (0, 1_000_000, 2_000_000)) == [DATA[:500_000], DATA[1_000_000:]]
    assert proxy.drops == 0


def test_a_failure_that_lasts_is_raised_and_can_pass(files, proxy, no_pauses):
    proxy.drops = 1000
    with pytest.raises(LoaderError, match=r"failed 6 times.*s3://.*\.bin"):
        files.read(0)
    proxy.drops = 0
    assert files.read(0) == DATA


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: os.truncate(path, 10), "has changed from 2,000,000 to 10 bytes"),
        (lambda path: (path.write_bytes(DATA[::-1]), os.utime(path, (99, 99))), "has changed since"),
        (lambda path: path.unlink(), "has vanished"),
    ],
)
def test_a_changed_object_is_an_error(files, bucket, change, message):
    change(next(bucket.folder.iterdir()))
    with pytest.raises(LoaderError, match=message):
        files.read(0, 100, 200)


def test_wrong_keys_fail_at_once_and_stay_secret(bucket, proxy):
    options = {**proxy.options, "secret": "wrong-secret"}
    with pytest.raises(LoaderError, match="credentials") as caught:
        find_files(f"{bucket.url}/x", options)
    assert "wrong-secret" not in report(caught)
    assert s3.KEY not in report(caught)
    assert len(proxy.requests) < 4


def test_a_server_that_is_down_is_not_a_missing_file(no_pauses):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        with pytest.raises(LoaderError, match="failed 6 times"):
            find_files(f"http://127.0.0.1:{unserved.getsockname()[1]}/x.tar")


@pytest.fixture
def web(tmp_path):
    """Python's own web server, which ignores ranges."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if server.status or not self.path.endswith("?token=hunter2"):
                return self.send_error(server.status or 403)
            return super().send_head()

        def log_message(self, *_):
            pass

    (tmp_path / "x-0.bin").write_bytes(DATA[:1000])
    (tmp_path / "x-1.bin").write_bytes(DATA[1000:3000])
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        server.status = None
        server.url = f"http://me:swordfish@127.0.0.1:{server.server_port}/x-{{0..1}}.bin?token=hunter2"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_signed_urls(web, tmp_path, no_pauses):
    files = pickle.loads(pickle.dumps(find_files(web.url)))
    assert files.identity(2) == find_files(tmp_path).identity(2)
    assert ranges(files, (1, 5, 9), (0, 1, 3)) == [DATA[1005:1009], DATA[1:3]]
    shown = f"{files!r} {files.location} {files.path(0)} {list(files.names)}"
    for web.status, message in (503, "failed 6 times"), (403, "credentials"), (404, "vanished"):
        with pytest.raises(LoaderError, match=message) as caught:
            files.read(0)
        shown += report(caught)
    assert "hunter2" not in shown
    assert "swordfish" not in shown


def test_short_reads_are_retried_and_echoed_secrets_hidden(monkeypatch, no_pauses):
    from fsspec.implementations.memory import MemoryFileSystem

    MemoryFileSystem().pipe("/short/x", b"0123456789")
    files = find_files("memory://short", {"token": "hunter2"})
    answers = iter([b"23", b"2345"])
    monkeypatch.setattr(MemoryFileSystem, "cat_file", lambda *_, **__: next(answers))
    assert files.read(0, 2, 6) == b"2345"

    def echo(*_, **__):
        raise OSError("rejected hunter2")

    monkeypatch.setattr(MemoryFileSystem, "cat_file", echo)
    with pytest.raises(LoaderError, match=r"rejected \*\*\*") as caught:
        files.read(0)
    assert "hunter2" not in report(caught)
