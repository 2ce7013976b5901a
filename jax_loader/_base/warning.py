"""Warnings that point at the user's own line."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import warnings
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOT_THE_USERS = _PACKAGE, contextlib.__file__, functools.__file__
_warned: ContextVar[dict[Hashable, object]] = ContextVar("warned")


def warn(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame, level = frame.f_back, level + 1
    on_our_own_thread = frame is None or frame.f_code.co_filename == threading.__file__
    warnings.warn(message, stacklevel=2 if on_our_own_thread else level)


def warn_once(topic: Hashable, message: str) -> None:
    """Warns once for each topic and loader."""
    warned, token = _warned.get(None), object()
    if warned is None or warned.setdefault(topic, token) is token:
        warn(message)


@contextlib.contextmanager
def remembering_warnings(warned: dict[Hashable, object]) -> Iterator[None]:
    """Makes `warn_once` on this thread use one loader's record of topics."""
    token = _warned.set(warned)
    try:
        yield
    finally:
        _warned.reset(token)
