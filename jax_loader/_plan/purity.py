"""Tries a user's function at first use, since one that draws from a global generator gives two batches for a state."""

import contextlib
import inspect
import random
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from jax_loader._base.columns import kind_of
from jax_loader._base.errors import LoaderError
from jax_loader._plan.rows import Origins
from jax_loader._plan.scope import Scope
from jax_loader._plan.user_code import for_each

T = TypeVar("T")
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_FEWEST_TRIALS, _MOST_TRIALS, _TRIAL_SECONDS = 8, 1000, 0.5


class Generators:
    """The generators that a function may share between calls: Python's, NumPy's, PyTorch's, and any that it names."""

    def __init__(self, fn: Any) -> None:
        named = list(getattr(getattr(fn, "__self__", fn), "__dict__", {}).values())
        with contextlib.suppress(TypeError, ValueError):  # It is not a Python function, or a cell is not bound yet.
            found = inspect.getclosurevars(fn)
            named += [*found.nonlocals.values(), *found.globals.values()]
        self._own = [it for it in named if isinstance(it, _GENERATORS)]

    def states(self) -> list[Any]:
        torch = getattr(sys.modules.get("torch"), "get_rng_state", None)
        return [*map(_state, [random, np.random, *self._own]), torch and torch().numpy().tobytes()]


def _state(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    state = generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state
    return [_comparable(value) for value in state.values()]


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return [_comparable(inner) for inner in value.values()]
    return value.tobytes() if isinstance(value, np.ndarray) else value


def for_each_pure(
    scope: Scope,
    node_id: str,
    fn: Any,
    count: int,
    call: Callable[[int], T],
    what: str,
    origin: Callable[[int], Origins],
    *,
    reads: bool = False,
) -> list[T]:
    """`for_each`, which refuses `fn` if a row of its first batch gives two results.

    One that `reads` its records is called again only if a generator has moved. A function may draw without effect, as
    for a random pause. It is then tried many times, and once more in each later batch.
    """
    tried = scope.runtime.tried
    if tried is None or node_id in tried or not count:
        return for_each(scope, count, call, what, origin)
    before = (generators := Generators(fn)).states()
    results = for_each(scope, count, call, what, origin)
    draws, watched = generators.states() != before, node_id + " draws"

    def again(row: int) -> None:
        if not _same(for_each(scope, 1, lambda _: call(row), what, lambda _: origin(row))[0], results[row]):
            raise impure(
                what, f"{'draws from a shared random generator, and ' * draws}gave two results for {origin(row)}"
            )

    if watched in tried:
        again(0)
    elif draws:
        deadline = time.perf_counter() + _TRIAL_SECONDS
        for turn in range(_MOST_TRIALS):
            again(turn % count)
            if turn >= _FEWEST_TRIALS and time.perf_counter() > deadline:
                break
    elif not reads:
        for row in sorted({0, count - 1}):
            again(row)
    tried.add(watched if draws else node_id)
    return results


def impure(what: str, cause: str) -> LoaderError:
    return LoaderError(
        f"{what} {cause}, so one state would give different batches. Draw from the generator that "
        ".random_map(lambda record, rng: ...) passes in. To give up exact resumption, use compiled(deterministic=False)"
    )


def _same(first: Any, second: Any) -> bool:
    """Objects that are neither data nor containers cannot be compared, and count as equal."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_same(first[name], second[name]) for name in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if (kind := kind_of(first)) != kind_of(second):
        return False
    if kind in ("text", "bytes") and not isinstance(first, np.ndarray):
        return bool(first == second)
    if kind != "object":
        with contextlib.suppress(TypeError, RuntimeError):  # A tensor that NumPy cannot take as it is.
            one, other = np.asarray(first), np.asarray(second)
            return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())
    return True
