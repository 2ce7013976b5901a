"""The worker's side: it loads a function once, and answers each request with its value or its error."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax_loader._base.errors import LoaderError
from jax_loader._base.limits import Limits, limits
from jax_loader._base.meter import Meter
from jax_loader._base.pool.messages import Frames, dumps, loads


class WorkerTraceback(Exception):
    """The cause of an error from a worker, with its traceback there as text."""


class Failure(NamedTuple):
    error: BaseException
    cause: BaseException | None
    text: str

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        cause = error.__cause__ and _portable(error.__cause__)
        return cls(_portable(error), cause, "".join(traceback.format_exception(error)))

    def rebuilt(self) -> BaseException:
        self.error.__cause__ = self.cause
        (self.cause or self.error).__cause__ = WorkerTraceback("\n" + self.text.rstrip())
        return self.error


class Warned(NamedTuple):
    text: str
    category: type[Warning]
    file: str
    line: int

    def repeat(self, registry: dict[Any, Any]) -> None:
        warnings.warn_explicit(*self, registry=registry)


class Reply(NamedTuple):
    value: Any  # Or a `Failure`.
    warnings: list[Warned]
    totals: dict[str, tuple[int, float]]


class Server:
    """`source` is a pickled `load`, and `load(meter)` gives the function. A request is its pickled argument."""

    def __init__(self, source: Frames) -> None:
        self._source, self._meter = source, Meter()

    @functools.cached_property
    def _function(self) -> Callable[[Any], Any]:
        try:
            with warnings.catch_warnings(action="ignore"):  # The training process has given the same ones.
                return loads(self._source)(self._meter)
        except Exception as error:
            raise LoaderError(
                f"A worker cannot load the source: {type(error).__name__}: {error}. It must be able to import the "
                "modules that the source uses, and to read its files at the same paths"
            ) from error

    def __call__(self, request: Frames) -> Frames:
        """`request` is from `with_limits`. One with no argument only asks whether the worker is ready."""
        with self._recording_warnings() as warned:
            try:
                _adopt(loads(request[:1]))
                function = self._function  # First, since the argument may refer to what it holds.
                value = function(loads(request[1:])) if request[1:] else None
                return dumps(Reply(value, warned, self._meter.take()))
            except BaseException as error:
                return self.failure(error, warned)

    def failure(self, error: BaseException, warned: Sequence[Warned] = ()) -> Frames:
        return dumps(Reply(Failure.of(error), list(warned), self._meter.take()))

    @contextlib.contextmanager
    def _recording_warnings(self) -> Iterator[list[Warned]]:
        warned: list[Warned] = []

        def record(message: Warning | str, category: type[Warning], file: str, line: int, *_: Any) -> None:
            warned.append(Warned(str(message), category, file, line))

        with warnings.catch_warnings(action="default"):
            warnings.showwarning = record  # type: ignore[assignment]
            yield warned


def with_limits(request: Frames) -> Frames:
    """The request, after this process's limits as they are now."""
    return [*dumps(limits), *request]


def _adopt(theirs: Limits) -> None:
    for field in dataclasses.fields(theirs):
        setattr(limits, field.name, getattr(theirs, field.name))


def _portable(error: BaseException) -> BaseException:
    """Many exceptions pickle, but cannot be unpickled."""
    try:
        return loads(dumps(error))
    except Exception:
        return LoaderError(f"{type(error).__name__}: {error}")
