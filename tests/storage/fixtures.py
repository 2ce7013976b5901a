"""Fixtures for tests of storage and formats."""

import atexit
import contextlib
import dataclasses
import functools
import tempfile

import pytest

from jax_loader._base import retry
from jax_loader._base.limits import limits
from tests import s3

_RUNNING = contextlib.ExitStack()  # A global, or a forked child would collect it and delete the server's folder.


@functools.cache
def _server():
    atexit.register(_RUNNING.close)
    return _RUNNING.enter_context(s3.serve(_RUNNING.enter_context(tempfile.TemporaryDirectory())))


@dataclasses.dataclass
class Bucket:
    folder: object  # Files written here appear in the bucket.
    url: str
    options: dict


@pytest.fixture
def bucket():
    server = _server()
    folder = server.root / f"bucket-{len(list(server.root.iterdir()))}"
    folder.mkdir()
    return Bucket(folder, server.url(folder), server.options)


@pytest.fixture
def proxy(bucket):
    with s3.Proxy(_server().port) as proxy:
        yield proxy


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("own-cache")
    monkeypatch.setenv("JAX_LOADER_CACHE", str(folder))
    return folder


@pytest.fixture
def limit(monkeypatch):
    return functools.partial(monkeypatch.setattr, limits)


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0,) * len(retry.PAUSES))
