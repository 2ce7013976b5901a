import signal

import pytest

from jax_loader._base import retry


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0,) * len(retry.PAUSES))


@pytest.fixture
def ctrl_c():
    """A shell that starts the tests in the background leaves SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
