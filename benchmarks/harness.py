"""Runs contenders in turns, each in a process of its own that is stopped while another is timed."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeAlias

# Called once to set up. Each item of the iterator is the number of records in one batch that it has just made.
Contender: TypeAlias = Callable[[], Iterator[int]]
_WARM_UP = 0.5  # Of each round, so that no queue that filled beforehand is counted.
_FAILED = "A contender failed. Its traceback is above"
_TURN = 0.1  # Seconds. A shared machine's speed holds for this long, and refilling a CPU's caches takes far less.


class NotRun(Exception):
    pass


def race(contenders: Mapping[str, Contender], rounds: int, seconds: float) -> dict[str, list[float] | str]:
    """Each contender's rate in each round, or why it did not run."""
    results: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        running = {}
        for name, contender in contenders.items():
            child = stack.enter_context(_Child(_serve, contender))
            try:
                child.ask(seconds / 2)
                running[name], results[name] = child, []
            except NotRun as reason:
                results[name] = str(reason)
        for number in range(rounds):
            for name in list(running)[:: -1 if number % 2 else 1]:
                results[name].append(running[name].ask(seconds))
    return results


def interleaved(contenders: Mapping[str, Contender], rounds: int, seconds: float) -> dict[str, list[float] | str]:
    """As `race`, but each round is cut into short turns, so that a drift in the machine's speed meets all alike.

    Only for work that the CPU bounds: a wait for a network or a GPU would pass while others are timed.
    """
    results: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        running = {}
        for name, contender in contenders.items():
            records = multiprocessing.get_context("spawn").RawValue("q")
            child = stack.enter_context(_Child(partial(_count, records), contender))
            try:
                child.ask(seconds)
                running[name], results[name] = (child, records), []
            except NotRun as reason:
                results[name] = str(reason)
        for _ in range(rounds):
            before, spent = {name: records.value for name, (_, records) in running.items()}, dict.fromkeys(running, 0.0)
            for turn in range(math.ceil(seconds / _TURN)):
                for name in list(running)[:: -1 if turn % 2 else 1]:
                    spent[name] += running[name][0].run_for(_TURN)
            for name, (_, records) in running.items():
                results[name].append((records.value - before[name]) / spent[name])
    return results


def alone(measure: Callable[[], Any]) -> Any:
    """The result of `measure()` in a new process."""
    with _Child(_answer, measure) as child:
        return child.ask(0)


class _Child:
    def __init__(self, target: Callable[..., None], work: Callable[[], Any]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_main, args=(target, work, theirs))
        self._process.start()
        theirs.close()
        self._groups = {self._process.pid or 0}

    def ask(self, seconds: float) -> Any:
        self._signal(signal.SIGCONT)
        self._pipe.send(seconds)
        try:
            answer = self._pipe.recv()
        except EOFError:
            raise RuntimeError(_FAILED) from None
        self._find_groups()
        self._signal(signal.SIGSTOP)
        if isinstance(answer, NotRun):
            raise answer
        return answer

    def run_for(self, seconds: float) -> float:
        """How long it really ran."""
        self._signal(signal.SIGCONT)
        began = time.perf_counter()
        if self._pipe.poll(seconds):
            raise RuntimeError(_FAILED)
        self._signal(signal.SIGSTOP)
        return time.perf_counter() - began

    def _signal(self, number: int) -> None:
        for group in self._groups:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, number)

    def _find_groups(self) -> None:
        """Our workers have process groups of their own, and must not work on while a peer is timed."""
        own = self._process.pid or 0
        self._groups = {own}
        for pid in map(int, filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ())):
            with contextlib.suppress(OSError):
                if os.getsid(pid) == own:
                    self._groups.add(os.getpgid(pid))

    def __enter__(self) -> _Child:
        return self

    def __exit__(self, *_: object) -> None:
        self._signal(signal.SIGKILL)
        self._process.kill()
        self._process.join()


def _main(target: Callable[..., None], work: Callable[[], Any], pipe: Connection) -> None:
    os.setsid()  # A peer's own workers then stop and start with it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Contenders share the GPU.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        target(work, pipe)
    except ModuleNotFoundError as error:
        pipe.send(NotRun(f"{error.name} is not installed"))
    except NotRun as reason:
        pipe.send(reason)


def _answer(measure: Callable[[], Any], pipe: Connection) -> None:
    pipe.recv()
    pipe.send(measure())


def _serve(contender: Contender, pipe: Connection) -> None:
    batches = None
    while seconds := pipe.recv():
        if batches is None:
            next(batches := contender())
        _rate(batches, seconds * _WARM_UP)
        pipe.send(_rate(batches, seconds))


def _count(records: Any, contender: Contender, pipe: Connection) -> None:
    next(batches := contender())
    pipe.send(_rate(batches, pipe.recv()))
    with pipe:  # Closing it tells of a failure.
        for made in batches:
            records.value += made


def _rate(batches: Iterator[int], seconds: float) -> float:
    began, records = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        records += next(batches)
    return records / elapsed


@dataclass(frozen=True)
class Setting:
    photos: Path
    small_photos: Path
    scratch: Path
    rounds: int
    seconds: float

    def race(self, contenders: Mapping[str, Contender], *, close: bool = False) -> dict[str, list[float] | str]:
        """A `close` race, with ratios near their targets, gets three times the rounds."""
        return race(contenders, self.rounds * (3 if close else 1), self.seconds)

    def interleaved(self, contenders: Mapping[str, Contender], length: float = 3) -> dict[str, list[float] | str]:
        """Only whole batches are counted, so its rounds are `length` times as long."""
        return interleaved(contenders, self.rounds, self.seconds * length)
