"""Scans files in parallel: on threads, or in processes where Python's own work would take long."""

import contextlib
import contextvars
import functools
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from jax_loader._base.pool.local import Processes
from jax_loader._base.pool.mapping import map_on
from jax_loader._base.processes import usable_cores
from jax_loader._base.reporting import on_progress, progress_bar
from jax_loader._base.threads import run_all, run_io
from jax_loader._storage.files import FileSet

T = TypeVar("T")
Job: TypeAlias = tuple[int, ...]  # A file's number, and for a span of it, its first byte and its end.
Map: TypeAlias = Callable[[Callable[[Any], Any], Sequence[Any]], Generator[Any, None, None]]  # As `map_on`.

MOST_AT_ONCE = 8
_PEEKS_AT_ONCE = 64
_SPAN_BYTES = 16 << 20
_TRIAL_BYTES = 64 << 20  # A larger job takes too long to time by itself.
_WORTH_PROCESSES = 5.0  # Seconds of CPU time. A process takes about one to start.
_MOST_TASKS = 1024
workers: contextvars.ContextVar[Map | None] = contextvars.ContextVar("workers", default=None)


class Spans(NamedTuple):
    """For a format whose files can be scanned from the middle, by `scan(files, number, start, stop)`."""

    is_seekable: Callable[[int], bool]
    join: Callable[[list[Any]], Any]

    def jobs(self, files: FileSet, number: int) -> list[Job]:
        if (size := files.size(number)) <= _SPAN_BYTES or not self.is_seekable(number):
            return [(number,)]
        return [(number, start, min(start + _SPAN_BYTES, size)) for start in range(0, size, _SPAN_BYTES)]


def peek_each(peek: Callable[..., T], files: FileSet, jobs: Sequence[Job]) -> list[T]:
    """As `scan_each`, for work that is a small read or two of each file."""
    if workers.get():
        return scan_each(peek, files, jobs)
    with progress_bar(f"Opening {files.location}", len(jobs), unit="file") as bar:

        def one(job: Job) -> T:
            found = peek(files, *job)
            bar.update()
            return found

        return run_io(one, jobs) if files.local else run_all(one, jobs, _PEEKS_AT_ONCE)


def scan_each(scan: Callable[..., T], files: FileSet, jobs: Sequence[Job] | None = None) -> list[T]:
    """`scan(files, *job)` of each job, or else of each file's number, with a progress bar.

    The smallest job is done first, and its CPU time tells whether the rest are worth processes.
    """
    jobs = [(number,) for number in range(len(files))] if jobs is None else jobs
    spans = {job: range(*job[1:] or [files.size(job[0])]) for job in jobs}
    lanes, total = min(MOST_AT_ONCE, usable_cores() if files.local else MOST_AT_ONCE), sum(map(len, spans.values()))
    found: dict[Job, T] = {}
    reached = dict.fromkeys(jobs, 0)
    with progress_bar(f"Indexing {files.location}", total, unit="B") as bar:

        def advance(job: Job, share: float) -> None:
            done = min(round(share * files.size(job[0])), spans[job].stop) - spans[job].start
            bar.update(more := max(0, done - reached[job]))
            reached[job] += more

        def keep(job: Job, result: T) -> None:
            found[job] = result
            advance(job, 1)

        def scan_here(job: Job) -> None:
            (context := contextvars.copy_context()).run(on_progress.set, functools.partial(advance, job))
            keep(job, context.run(scan, files, *job))

        def scan_with(mapper: Map, tasks: int) -> None:
            left = [job for job in jobs if job not in found]
            share = -(-len(left) // tasks)
            shares = [left[at : at + share] for at in range(0, len(left), share)]
            with contextlib.closing(mapper(functools.partial(_scan_all, scan, files), shares)) as done:
                for own, results in zip(shares, done, strict=True):
                    for job, result in zip(own, results, strict=True):
                        keep(job, result)

        if chosen := workers.get():
            scan_with(chosen, min(_MOST_TASKS, len(jobs) if files.local else -(-len(jobs) // MOST_AT_ONCE)))
            return [found[job] for job in jobs]
        # Another process would lack a file system that was set up in this one.
        slow = files.local and lanes > 1 and len(jobs) > 1
        for trial in sorted(jobs, key=lambda job: len(spans[job]) or total) if slow else ():
            if (size := len(spans[trial])) >= _TRIAL_BYTES:
                break
            began = time.thread_time()
            scan_here(trial)
            times = min((total - size) / max(size, 1), 4 * (len(jobs) - len(found)))
            slow = (time.thread_time() - began) * times >= _WORTH_PROCESSES
            if found[trial] is not None:  # Or else another host had taken it.
                break
        if slow:
            # After any failure, threads scan what is left, and raise the error in full if a file is at fault.
            with contextlib.suppress(Exception):
                scan_with(functools.partial(map_on, Processes(lanes)), 16 * lanes)
        run_all(scan_here, [job for job in jobs if job not in found], lanes)
    return [found[job] for job in jobs]


@contextlib.contextmanager
def on_workers(mapper: Map | None) -> Iterator[None]:
    """Every scan in the block is done by `mapper`, whose failures are raised."""
    token = workers.set(mapper)
    try:
        yield
    finally:
        workers.reset(token)


def _scan_all(scan: Callable[..., T], files: FileSet, jobs: Sequence[Job]) -> list[T]:
    return run_all(lambda job: scan(files, *job), jobs, 1 if files.local else MOST_AT_ONCE)
