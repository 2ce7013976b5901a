"""JAX's transfer guard is there to catch stray transfers. A loader's are all meant."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

P = ParamSpec("P")
R = TypeVar("R")

_GUARDS = (jax.transfer_guard_host_to_device, jax.transfer_guard_device_to_device, jax.transfer_guard_device_to_host)


def may_transfer(fn: Callable[P, R]) -> Callable[P, R]:
    """Lifts the guard for the calling thread while `fn` runs."""

    @functools.wraps(fn)
    def unguarded(*args: P.args, **kwargs: P.kwargs) -> R:
        if not (_GUARDS[0].value or _GUARDS[1].value or _GUARDS[2].value):
            return fn(*args, **kwargs)
        with jax.transfer_guard("allow"):
            return fn(*args, **kwargs)

    return unguarded
