"""What users are told while a loader works: warnings that point at their own line, and progress bars."""

import contextlib
import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any

from jax_loader._base.errors import escaped

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOT_THE_USERS = _PACKAGE, contextlib.__file__, functools.__file__
on_progress: ContextVar[Callable[[float], None] | None] = ContextVar("on_progress", default=None)


def warn(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame, level = frame.f_back, level + 1
    on_our_own_thread = frame is None or frame.f_code.co_filename == threading.__file__
    warnings.warn(escaped(message), stacklevel=2 if on_our_own_thread else level)


def report_progress(share: float) -> None:
    """Says how far a scan on this thread has got through its file."""
    if listener := on_progress.get():
        listener(share)


def progress_bar(label: str, total: int | None, *, unit: str = "record", asked: bool = False, done: int = 0) -> Any:
    """A tqdm bar. Unless the user `asked` for it, it shows only once the work has taken a second."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # In a notebook without ipywidgets, tqdm warns and then falls back to text.
        from tqdm.auto import tqdm

    tqdm.monitor_interval = 0  # Its monitor thread would outlive every loader.
    interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        desc=escaped(label),
        total=total,
        initial=done,
        unit=unit,
        unit_scale=unit == "B",
        delay=0 if asked else 1,
        mininterval=0.1 if interactive else 10,
        dynamic_ncols=True,
    )
