"""Real Tunix and MaxText trainers, killed and resumed, beside unbroken runs."""

from __future__ import annotations

import importlib.metadata
import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import NotRun, Setting
from benchmarks.results import Figure, Result
from tests import processes

_JOB = "-m", "benchmarks.trainer_jobs"


class Case(NamedTuple):
    name: str
    kind: str  # In `trainer_jobs.JOBS`.
    kill_at: int  # The process gets SIGKILL as it takes this batch.
    batches_per_step: float = 1
    devices: int = 1
    resumed_on: int = 1  # Processes, which share those devices.
    evaluations: int = 2  # The fewest times that the trainer must read the whole evaluation set.


_CHECKS = "Final parameters differ", "Batches that differ", "Batches made twice", "Reads of the evaluation set"
TUNIX = (
    Case("`PeftTrainer`, packed, two devices, two batches an update", "sft", 17, 2, devices=2),
    Case("The same, resumed on two processes", "sft", 17, 2, devices=2, resumed_on=2),
    Case("`DPOTrainer`", "dpo", 9),
    Case("`GRPOLearner`", "grpo", 9),
    Case("`GRPOLearner`, micro-batches, resumed within a batch", "grpo_mini_batches", 3, 1 / 2),
    Case("`GRPOLearner`, three iterations", "grpo_iterations", 4, 1 / 3),
    Case("Agentic `GRPOLearner`", "grpo_agentic", 9, evaluations=1),  # It reads that set once, and keeps it.
)
MAXTEXT = (
    Case("Two devices", "maxtext", 9, devices=2),
    Case("Resumed on two processes", "maxtext", 9, devices=2, resumed_on=2),
)


def _run(case: Case, folder: Path, name: str, *, kill_at: int | None = None, count: int = 1) -> dict[str, list[Any]]:
    """What the job noted, by subject."""
    log = folder.with_name(f"{folder.name}-{name}.jsonl")
    arguments = *_JOB, case.kind, folder, log, *(("--kill-at", kill_at) if kill_at else ())
    if log.exists():  # Two cases share an unbroken run.
        pass
    elif count > 1:
        with processes.job(count, *arguments, devices=case.devices // count) as running:
            for process in running:
                process.finish()
    else:
        with processes.Process(arguments, devices=case.devices) as process:
            if (process.popen.wait() != 0) != bool(kill_at):
                raise RuntimeError(process.output)
    notes = defaultdict(list)
    for what, value in map(json.loads, log.read_text().splitlines()):
        notes[what].append(value)
    return notes


def figures(case: Case, scratch: Path) -> tuple[int, list[Figure]]:
    """The step at which the run resumed, and a figure for each of `_CHECKS`."""
    unbroken = _run(case, scratch / case.kind, "unbroken")
    folder = scratch / f"{case.kind}-on-{case.resumed_on}"
    killed = _run(case, folder, "killed", kill_at=case.kill_at)
    resumed = _run(case, folder, "resumed", count=case.resumed_on)
    [start], [last] = resumed["start"], unbroken["last"]
    if not start or len(killed["trained"]) != case.kill_at - 1 or last in [*unbroken["first"], *resumed["first"]]:
        raise RuntimeError(f"{case.name} shows nothing: it did not train, was not killed, or did not resume")
    saved = killed["trained"][: int(start * case.batches_per_step)]
    twice = sum(count - 1 for count in Counter(saved + resumed["made"]).values())
    joined, whole = saved + resumed["trained"], unbroken["trained"]
    other = sum(a != b for a, b in zip(joined, whole, strict=False)) + abs(len(joined) - len(whole))
    evaluations = min(Counter(unbroken["evaluated"]).values(), default=0)
    values = int(resumed["last"] != [last]), other, twice, evaluations
    targets = [{"at_most": 0}] * 3 + [{"at_least": case.evaluations}]
    checks = zip(_CHECKS, values, targets, strict=True)
    return start, [Figure(f"{case.name}: {what.lower()}", value, unit="", **target) for what, value, target in checks]


def _suite(package: str, cases: tuple[Case, ...], at: Setting) -> Result:
    try:
        versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in (package, "jax", "flax"))
    except importlib.metadata.PackageNotFoundError:
        raise NotRun(f"{package} is not installed") from None
    found = {case.name: figures(case, at.scratch) for case in cases}
    rows = [["", "Resumed at step", *_CHECKS], ["---", *["---:"] * (1 + len(_CHECKS))]]
    rows += [[name, str(start), *(str(figure.value) for figure in own)] for name, (start, own) in found.items()]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return Result([figure for _, own in found.values() for figure in own], table=f"With {versions}.\n\n{table}")


def tunix(at: Setting) -> Result:
    return _suite("google-tunix", TUNIX, at)


def maxtext(at: Setting) -> Result:
    return _suite("maxtext", MAXTEXT, at)


SUITES = {"tunix": tunix, "maxtext": maxtext}
