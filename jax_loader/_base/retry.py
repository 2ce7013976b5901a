"""Retries for transient I/O errors."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from jax_loader._base.errors import LoaderError

T = TypeVar("T")

PAUSES = (0.05, 0.2, 0.8, 2.0, 5.0)
_TRANSIENT = frozenset(
    getattr(errno, name)
    for name in "EIO ESTALE EAGAIN EBUSY EINTR EMFILE ENFILE ENOMEM ENETDOWN ENETUNREACH EHOSTUNREACH EREMOTEIO".split()  # noqa: SIM905
    if hasattr(errno, name)
)


def is_transient(error: BaseException) -> bool:
    """Whether the fault lies with a disk or a network. Decoders raise `OSError` too, but with no `errno`."""
    by_number = isinstance(error, OSError) and error.errno in _TRANSIENT
    return by_number or isinstance(error, ConnectionError | TimeoutError)


def retrying(action: Callable[[], T], what: str) -> T:
    """Runs `action`, again after each transient error. One that lasts becomes a `LoaderError`."""
    pauses = iter(PAUSES)
    while True:
        try:
            return action()
        except Exception as error:
            if not is_transient(error):
                raise
            if (pause := next(pauses, None)) is None:
                raise LoaderError(
                    f"{what} failed {len(PAUSES) + 1} times: {type(error).__name__}: {error}. "
                    "Check the disk or the connection; the same state can then be stepped again"
                ) from error
            time.sleep(pause)
