"""A clean exit with work in flight, and no hang after a fork."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
import time
import weakref
from typing import Any

from jax_loader._base.errors import LoaderError
from jax_loader._transform.runner import wait_for_runs

_WAIT_AT_EXIT = 1.0  # For users' code. DALI's runs are awaited in full.
# The prefetcher of an abandoned loader stays in here until its threads have ended.
_prefetchers: weakref.WeakSet[Any] = weakref.WeakSet()
_started = False
_forked = False
_exiting = False


def watch(prefetcher: Any) -> None:
    global _started
    _started = True
    _prefetchers.add(prefetcher)
    # Exit handlers run last in, first out, and ours must run before DALI's and JAX's.
    atexit.unregister(_stop_all)
    atexit.register(_stop_all)


def refuse_if_forked() -> None:
    if _forked:
        raise LoaderError(
            "This process was forked after a loader had started, and JAX's and DALI's threads do not survive a fork. "
            'Use multiprocessing.get_context("spawn"): sources, loaders and states all pickle'
        )


def is_forked() -> bool:
    return _forked


def end_thread_if_exiting() -> None:
    """Lets a user's daemon thread that is still stepping end without a traceback."""
    if _exiting and threading.current_thread() is not threading.main_thread():
        raise SystemExit


def _stop_all() -> None:
    global _exiting
    if _forked:
        return
    _exiting, prefetchers = True, list(_prefetchers)
    for prefetcher in prefetchers:
        prefetcher.close()
    wait_for_runs()
    deadline = time.monotonic() + _WAIT_AT_EXIT
    for prefetcher in prefetchers:
        prefetcher.close(max(0.01, deadline - time.monotonic()))


def _in_forked_child() -> None:
    global _forked
    _forked = _started
    if _forked and (dali := sys.modules.get("nvidia.dali.pipeline")):
        # Destroying an inherited pipeline waits for threads that are gone, so the child never destroys one.
        atexit.unregister(dali._shutdown_pipelines)
        for reference in list(dali.Pipeline._pipes):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(reference()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
