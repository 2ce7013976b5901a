"""gcsfs, huggingface_hub and fsspec's HTTP client, each against a small server on loopback that counts requests."""

import email.utils
import hashlib
import http.server
import json
import pickle
import re
import threading
import urllib.parse

import numpy as np
import pytest

from jax_loader._base.errors import LoaderError
from jax_loader._storage.listing import find_files
from jax_loader._storage.remote import RemoteStore

DATA = np.random.default_rng(0).bytes(12_000_000)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        self.server.requests.append(path := urllib.parse.unquote(url.path))
        reply = self.server.answer(path, dict(urllib.parse.parse_qsl(url.query)))
        status, body, headers = (self.server.status, {"error": {"message": "No"}}, {}) if self.server.status else reply
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
        elif wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            status, body = 206, body[int(wanted[1]) : int(wanted[2]) + 1]
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent += len(body)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.sent, server.status, server.versions = [], 0, None, [DATA]
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def read_scattered(files, server):
    """16 reads of 1 KB, in calls of their own. Gives the requests that they took."""
    server.requests.clear()
    server.sent = 0
    for start in range(0, 16 * 700_000, 700_000):
        assert files.read(0, start, start + 1024) == DATA[start : start + 1024]
    assert server.sent == 16 * 1024
    return len(server.requests)


@pytest.fixture
def on_gcs(server):
    def answer(path, query):
        generation = str(len(server.versions))
        item = {
            "kind": "storage#object",
            "bucket": "b",
            "name": "d/a.bin",
            "size": str(len(DATA)),
            "generation": generation,
        }
        if query.get("alt") == "media":
            return 200, server.versions[-1], {"x-goog-generation": generation}
        if path.endswith("/o"):
            return 200, {"items": [item] * "d/a.bin".startswith(query.get("prefix", ""))}, {}
        return (200, item, {}) if path.endswith("/o/d/a.bin") else (404, {}, {})

    server.answer = answer
    return find_files("gs://b/d", {"token": "anon", "project": "dummy", "endpoint_url": server.url})


def test_gcs_takes_one_request_for_a_read_and_notices_a_new_generation(on_gcs, server):
    assert read_scattered(on_gcs, server) == 16
    server.versions.append(DATA[::-1])
    with pytest.raises(LoaderError, match=r"gs://b/d/a\.bin has changed"):
        on_gcs.read(0, 0, 9)


class Changed:
    """A file system as a later release might have it: without one private name, or with another meaning for it."""

    def __init__(self, fs, name, value):
        self._fs, self._name = fs, name
        vars(self).update({name: value} if value else {})

    def __getattr__(self, name):
        if name == self._name:
            raise AttributeError(name)
        return getattr(self._fs, name)


async def other_arguments():
    pass


async def other_result(*_, **__):
    return 200, {}, b""


def change(monkeypatch, name, value):
    own = RemoteStore.fs.fget
    monkeypatch.setattr(RemoteStore, "fs", property(lambda store: Changed(own(store), name, value)))


@pytest.mark.parametrize("value", [None, other_arguments, other_result])
def test_gcs_is_read_without_its_private_call(value, on_gcs, server, monkeypatch):
    change(monkeypatch, "_call", value)
    assert on_gcs.read(0, 5, 99) == DATA[5:99]
    server.versions.append(DATA[::-1])
    with pytest.raises(LoaderError, match=r"gs://b/d/a\.bin has changed"):
        on_gcs.read(0, 0, 9)


@pytest.mark.parametrize("value", [None, other_arguments, other_result])
def test_s3_is_read_without_its_private_call(value, bucket, monkeypatch):
    (bucket.folder / "a.bin").write_bytes(DATA[:1000])
    files = find_files(bucket.url, bucket.options)
    change(monkeypatch, "_call_s3", value)
    assert files.read(0, 5, 99) == DATA[5:99]
    (bucket.folder / "a.bin").write_bytes(DATA[:999])
    with pytest.raises(LoaderError, match=r"a\.bin has changed"):
        files.read(0, 0, 9)


def test_gcs_is_not_asked_again_after_a_refusal(on_gcs, server):
    server.requests.clear()
    server.status = 403
    with pytest.raises(LoaderError, match=r"Forbidden(?s:.*)credentials"):
        on_gcs.read(0, 0, 9)
    assert len(server.requests) == 1


def test_gcs_has_its_own_retries_and_no_more(on_gcs, server, monkeypatch, no_pauses):
    monkeypatch.setattr("gcsfs.retry.min", lambda *_: 0, raising=False)  # Its pauses.
    server.requests.clear()
    server.status = 503
    with pytest.raises(LoaderError, match="503"):
        on_gcs.read(0, 0, 9)
    assert len(server.requests) == 6


@pytest.mark.parametrize("url", ["hf://datasets/me/set/d", "hf://datasets/me/set@main/d/*.bin", "hf://datasets/me/set"])
def test_the_hub_is_read_at_one_commit_with_no_read_ahead(server, url):
    def answer(path, query):
        named = re.search(r"/(revision|tree|resolve)/([^/]+)/?(.*)", path)
        action, revision, inside = named.groups() if named else ("revision", "main", "")
        commit = len(server.versions) - 1 if revision == "main" else int(revision)
        if action == "revision":
            return 200, {"id": "me/set", "sha": f"{commit:040}"}, {}
        if action == "resolve":
            return 200, server.versions[commit], {}
        file = {
            "type": "file",
            "path": "d/a.bin",
            "size": len(DATA),
            "oid": hashlib.sha1(server.versions[commit]).hexdigest(),
        }
        folder = {"type": "directory", "path": "d", "oid": "0"}
        return 200, [file] if inside else [folder] + [file] * (query.get("recursive", "").lower() == "true"), {}

    server.answer, options = answer, {"endpoint": server.url, "token": False}
    files = find_files(url, options)
    assert files.path(0).startswith(url.partition("/d/")[0]) and files.path(0).endswith("/d/a.bin")
    server.versions.append(DATA[::-1])
    assert read_scattered(files, server) == 16
    assert pickle.loads(pickle.dumps(files)).read(0, 0, 9) == DATA[:9]
    assert find_files(url, options).read(0, 0, 9) == DATA[::-1][:9]


def test_a_web_server_with_no_etag_shows_a_change_by_its_date(server):
    def answer(path, query):
        return 200, server.versions[-1], {"Last-Modified": email.utils.formatdate(len(server.versions), usegmt=True)}

    server.answer = answer
    files = find_files(f"{server.url}/a.bin")
    assert files.read(0, 0, 9) == DATA[:9]
    server.versions.append(DATA[::-1])
    with pytest.raises(LoaderError, match="has changed"):
        files.read(0, 0, 9)
