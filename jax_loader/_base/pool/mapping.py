"""`map` in other processes."""

import functools
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from jax_loader._base.errors import LoaderError
from jax_loader._base.meter import Meter
from jax_loader._base.pool.backend import Backend, WorkerLost
from jax_loader._base.pool.messages import dumps
from jax_loader._base.pool.pool import TRIES, Pool
from jax_loader._base.pool.roster import Task

T = TypeVar("T")
R = TypeVar("R")
_WAIT_ON_CLOSE = 5.0


def map_on(backend: Backend, fn: Callable[[T], R], items: Sequence[T]) -> Generator[R, None, None]:
    """`map(fn, items)` in workers, which have this process's limits, use no accelerator, and end with the generator.

    `fn` is sent once. The item of a worker that dies is tried again. Items may differ in cost, so none is timed out.
    """
    if not items:
        return
    launch = backend.launcher(dumps(functools.partial(_loaded, fn)))
    pool = Pool(launch, min(backend.count, len(items)), Meter(), watch_stalls=False)
    try:
        tasks = [Task(dumps(item), (number,)) for number, item in enumerate(items)]
        for task in tasks:
            pool.submit(task)
        for task in tasks:
            for tries in range(1, TRIES + 1):
                try:
                    value = pool.result(task)
                    break
                except WorkerLost as loss:
                    if tries == TRIES:
                        raise LoaderError(
                            f"One task killed {TRIES} workers in a row. Of the last, {loss}. It may need too much "
                            "memory: use fewer workers, or none"
                        ) from None
                    pool.submit(task := Task(task.request, task.rank, suspect=True))
            yield value
    finally:
        pool.close(_WAIT_ON_CLOSE)


def _loaded(fn: Callable[[T], R], meter: Meter) -> Callable[[T], R]:
    return fn
