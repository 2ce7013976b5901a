"""JAX's settings for each thread."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
R = TypeVar("R")
_GUARDS = (jax.transfer_guard_host_to_device, jax.transfer_guard_device_to_device, jax.transfer_guard_device_to_host)
_UNCHANGED = contextlib.nullcontext()


def jax_settings(x64: bool | None = None, *, off_mesh: bool = False) -> contextlib.AbstractContextManager[Any]:
    """Sets this thread up for a loader's work. The transfer guard is lifted, since all its transfers are meant.

    Args:
        x64: The 64-bit mode, which a `with jax.enable_x64()` passes to no other thread.
        off_mesh: Leaves the active mesh, under which JAX refuses work on single devices.
    """
    changes: list[Callable[[], Any]] = []
    if _GUARDS[0].value or _GUARDS[1].value or _GUARDS[2].value:
        changes.append(functools.partial(jax.transfer_guard, "allow"))
    if x64 is not None and jax.enable_x64.value != x64:
        changes.append(functools.partial(jax.enable_x64, x64))
    if off_mesh and not jax.sharding.get_abstract_mesh().empty:
        changes.append(functools.partial(jax.set_mesh, None))
    return _entered(changes) if changes else _UNCHANGED


@contextlib.contextmanager
def _entered(changes: Sequence[Callable[[], Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(change())
        yield


def may_transfer(fn: Callable[P, R]) -> Callable[P, R]:
    """Runs `fn` under `jax_settings()`."""

    @functools.wraps(fn)
    def unguarded(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax_settings():
            return fn(*args, **kwargs)

    return unguarded
