"""JAX's settings for each thread. Its transfer guard is for stray transfers, and a loader's are all meant."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
R = TypeVar("R")

_GUARDS = (jax.transfer_guard_host_to_device, jax.transfer_guard_device_to_device, jax.transfer_guard_device_to_host)
_UNCHANGED = contextlib.nullcontext()


def loading(x64: bool) -> contextlib.AbstractContextManager[Any]:
    """Lifts the guard and sets the 64-bit mode, for this thread."""
    return _changed(x64) if _is_guarded() or jax.enable_x64.value != x64 else _UNCHANGED


def may_transfer(fn: Callable[P, R]) -> Callable[P, R]:
    """Lifts the guard for the calling thread while `fn` runs."""

    @functools.wraps(fn)
    def unguarded(*args: P.args, **kwargs: P.kwargs) -> R:
        if not _is_guarded():
            return fn(*args, **kwargs)
        with jax.transfer_guard("allow"):
            return fn(*args, **kwargs)

    return unguarded


def _is_guarded() -> bool:
    return bool(_GUARDS[0].value or _GUARDS[1].value or _GUARDS[2].value)


@contextlib.contextmanager
def _changed(x64: bool) -> Iterator[None]:
    with jax.transfer_guard("allow"), jax.enable_x64(x64):
        yield
