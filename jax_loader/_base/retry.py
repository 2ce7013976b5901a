"""Retries for I/O failures that may pass."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from jax_loader._base.errors import LoaderError

T = TypeVar("T")

PAUSES = (0.05, 0.2, 0.8, 2.0, 5.0)
_PASSING = frozenset(
    getattr(errno, name)
    for name in "EIO ESTALE EAGAIN EBUSY EINTR EMFILE ENFILE ENOMEM ENETDOWN ENETUNREACH EHOSTUNREACH EREMOTEIO".split()  # noqa: SIM905
    if hasattr(errno, name)
)


def may_pass(error: BaseException) -> bool:
    """Whether the fault lies with a disk or a network. Decoders raise `OSError` too, but with no `errno`."""
    return isinstance(error, ConnectionError | TimeoutError) or (isinstance(error, OSError) and error.errno in _PASSING)


def retrying(action: Callable[[], T], what: str, passing: Callable[[BaseException], bool] = may_pass) -> T:
    """Runs `action`, again after each failure that may pass. One that lasts becomes a `LoaderError`."""
    pauses = iter(PAUSES)
    while True:
        try:
            return action()
        except Exception as error:
            if not passing(error):
                raise
            pause = next(pauses, None)
            if pause is None:
                raise LoaderError(
                    f"{what} failed {len(PAUSES) + 1} times: {type(error).__name__}: {error}. "
                    "Check the disk or the connection; the same state can then be stepped again"
                ) from error
            time.sleep(pause)
