"""A loader's running totals: where its time goes, and how many of its records were bad."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter, process_time

from jax_loader._base import markup
from jax_loader._base.errors import LoaderError, Origin, RecordError
from jax_loader._base.meter import (
    DROPPED,
    LOSS_TOKENS,
    LOST_TARGETS,
    LOST_WORKERS,
    MASKED_TOKENS,
    SLOTS,
    STEPS,
    TOKENS,
    TRUNCATED,
    Meter,
)
from jax_loader._base.processes import usable_cores
from jax_loader._base.reporting import warn
from jax_loader._base.threads import Lock
from jax_loader._loader.settings import Settings
from jax_loader._plan.batches import Batching
from jax_loader._plan.graph import steps
from jax_loader._plan.indexed import Indexed

_WINDOW = 1000
_FEWEST_JUDGED = 100
_MOST_WARNINGS = 10_000
_ONE_CORE = 0.75, 1.25
_WORTH_WORKERS = 5e-3  # Seconds of waiting for each step.


@dataclass(frozen=True)
class NodeStats:
    """One stage's totals on this host, prefetched batches included.

    Attributes:
        records: Records or rows that it handled.
        seconds: Time spent in it. Stages overlap, so these can add up to more than the time that has passed.
        waiting: Its share, by `seconds`, of the time that `step` kept its caller waiting.
    """

    records: int
    seconds: float
    waiting: float


@dataclass(frozen=True)
class Stats(Mapping[str, NodeStats]):
    """A mapping from node id to `NodeStats`. The ids are those in `repr(source)`, "plan", "transform" and "deliver".

    Attributes:
        steps: Batches delivered.
        elapsed: Seconds from the first `step` to the end of the latest.
        waiting: The part of `elapsed` spent inside `step`.
        bad_records: Delivered rows that were masked or replaced.
        gil_bound: Whether `step` mostly waits for Python code that keeps all threads to one core.
            `compiled(workers=n)` then helps.
    """

    nodes: Mapping[str, NodeStats]
    steps: int
    elapsed: float
    waiting: float
    bad_records: int
    gil_bound: bool = False
    _counts: Mapping[str, int] = field(default_factory=dict, kw_only=True)

    @property
    def fill(self) -> float | None:
        """The share of positions in packed or padded rows that hold a token, or `None` without such rows."""
        return self._share(TOKENS, SLOTS)

    @property
    def loss_share(self) -> float | None:
        """The share of the tokens in packed or padded rows that carry loss, or `None` without a `loss_mask`."""
        return self._share(LOSS_TOKENS, MASKED_TOKENS)

    @property
    def lost_targets(self) -> int:
        """The number of records in which truncation removed every token that carries loss."""
        return self._counts.get(LOST_TARGETS, 0)

    @property
    def lost_workers(self) -> int:
        """The number of workers that died or hung, and were replaced."""
        return self._counts.get(LOST_WORKERS, 0)

    @property
    def dropped(self) -> dict[str, int]:
        """Records that were left out on request, by node id, or `"last_batch"` for the tail that `"drop"` skips.

        A step with an index gives the number in each epoch. A stream gives those that it has met so far.
        """
        return self._by_node(DROPPED)

    @property
    def truncated(self) -> dict[str, int]:
        """Records that this host has cut short on request so far, by node id."""
        return self._by_node(TRUNCATED)

    def _by_node(self, prefix: str) -> dict[str, int]:
        return {name.removeprefix(prefix): n for name, n in self._counts.items() if n and name.startswith(prefix)}

    def _share(self, part: str, whole: str) -> float | None:
        return self._counts.get(part, 0) / total if (total := self._counts.get(whole)) else None

    def _token_summary(self) -> list[str]:
        shares = {"of the rows filled": self.fill, "of the tokens with loss": self.loss_share}
        parts = [f"{share:.1%} {what}" for what, share in shares.items() if share is not None]
        parts += [f"{self.lost_targets:,} records lost every target"] * bool(self.lost_targets)
        parts += [f"{name} dropped {count:,}" for name, count in self.dropped.items()]
        parts += [f"{name} truncated {count:,}" for name, count in self.truncated.items()]
        return ["; ".join(parts)] * bool(parts)

    @property
    def bottleneck(self) -> str | None:
        """The id of the stage that has taken the most time, or `None` before the first step."""
        return max(self.nodes, key=lambda node_id: self.nodes[node_id].seconds, default=None)

    def __getitem__(self, node_id: str) -> NodeStats:
        return self.nodes[node_id]

    def __iter__(self) -> Iterator[str]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def _repr_html_(self) -> str:
        rows = [
            (name, node.records, node.seconds, node.waiting, "bottleneck" if name == self.bottleneck else "")
            for name, node in self.nodes.items()
        ]
        table = markup.table(("node", "records", "seconds", "waiting", ""), rows, marked=4)
        return markup.card("; ".join([self._summary(), *self._token_summary()]), table)

    def _summary(self) -> str:
        waited = f"waited {self.waiting:.3f} of {self.elapsed:.3f} s"
        lost = f"; {self.lost_workers:,} workers lost" * bool(self.lost_workers)
        advice = f". Bound by the GIL: use processes, with compiled(workers={usable_cores()})" if self.gil_bound else ""
        return f"{self.steps:,} steps; {waited}; {self.bad_records:,} bad records{lost}{advice}"

    def __repr__(self) -> str:
        width = max(map(len, ["node", *self.nodes]))
        lines = [f"{'node':<{width}}  {'records':>11}  {'seconds':>9}  {'waiting':>9}"]
        for node_id, node in self.nodes.items():
            mark = "  <- bottleneck" if node_id == self.bottleneck else ""
            lines.append(f"{node_id:<{width}}  {node.records:>11,}  {node.seconds:>9.3f}  {node.waiting:>9.3f}{mark}")
        return "\n".join([*lines, *self._token_summary(), self._summary()])


class Totals:
    """The running totals behind `Stats`. They outlive `close`."""

    def __init__(self, settings: Settings) -> None:
        self.meter, self.bad_records = Meter(), BadRecords(settings.on_error, settings.max_bad_share)
        self._settings = settings
        self._first = self._latest = 0.0
        self._cpu = 0.0  # The whole process's, while `step` waited.

    def clocks(self) -> tuple[float, float]:
        return perf_counter(), process_time()

    def note_step(self, began: tuple[float, float]) -> None:
        """`began` is from `clocks`."""
        ended, cpu = self.clocks()
        self.meter.add(STEPS, 1, ended - began[0])
        self._first, self._latest, self._cpu = self._first or began[0], ended, self._cpu + cpu - began[1]

    def stats(self, order: list[str], batching: Batching) -> Stats:
        totals = self.meter.totals()
        counts, (count, waiting) = {name: own[0] for name, own in totals.items()}, totals.get(STEPS, (0, 0.0))
        for name, root in batching.nodes.items():
            own = steps(root, name and name + "/")
            counts |= {
                DROPPED + node_id: node.left_out()
                for _, node_id, node in own
                if isinstance(node, Indexed) and node.left_out()
            }
        counts[DROPPED + "last_batch"] = sum(batching.last_sizes(None, 1)) * (batching.policy == "drop")
        totals = {node_id: totals[node_id] for node_id in ("plan", *order, "transform", "deliver") if node_id in totals}
        busy = sum(seconds for _, seconds in totals.values()) or 1
        nodes = {node_id: NodeStats(*total, waiting * total[1] / busy) for node_id, total in totals.items()}
        stats = Stats(nodes, count, self._latest - self._first, waiting, self.bad_records.rows, _counts=counts)
        return replace(stats, gil_bound=self._is_gil_bound(stats))

    def _is_gil_bound(self, stats: Stats) -> bool:
        """Threads that wait for I/O use less than one core, and those that release the GIL use more."""
        settings, cores = self._settings, usable_cores()
        movable = {node_id for _, node_id, node in steps(settings.root) if not node.traits.reads_to_plan}
        return (
            not settings.workers
            and min(cores, settings.threads or cores) > 1
            and stats.bottleneck in movable
            and stats.waiting > max(stats.elapsed / 4, _WORTH_WORKERS * stats.steps)
            and _ONE_CORE[0] < self._cpu / stats.waiting < _ONE_CORE[1]
        )


class BadRecords:
    """Warns of bad records once each, counts them, and stops a run that is mostly garbage."""

    def __init__(self, policy: str, max_share: float) -> None:
        self._verb, self._max_share = "Masked" if policy == "mask" else "Replaced", max_share
        self._warned: set[Origin] = set()
        self._totals = deque([(0, 0)])  # Rows and bad rows so far, at each batch's end within the window.
        self._lock = Lock()

    @property
    def rows(self) -> int:
        return self._totals[-1][1]

    def _forget_until(self, row: int) -> None:
        """Apart from `note`, since on Python 3.13 Ctrl-C in a loop can skip the release of a lock around it."""
        while len(self._totals) > 1 and self._totals[1][0] <= row:
            self._totals.popleft()

    def note(self, rows: int, errors: Sequence[RecordError]) -> None:
        """A batch that is refused leaves no trace, so the same state is refused again in the same words."""
        if not rows:
            return
        with self._lock:
            totals = self._totals
            all_rows, all_bad = totals[-1][0] + rows, totals[-1][1] + len(errors)
            self._forget_until(all_rows - _WINDOW)
            seen, bad = all_rows - totals[0][0], all_bad - totals[0][1]
            if errors and bad > self._max_share * max(seen, _FEWEST_JUDGED):
                raise LoaderError(
                    f"{bad} of the last {seen} rows were bad, past max_bad_share={self._max_share}. The latest was "
                    f"{errors[-1]}. List them with `jax-loader check`, or raise max_bad_share"
                ) from errors[-1]
            totals.append((all_rows, all_bad))
        for error in errors:
            if self._is_new(error.origin):
                last = len(self._warned) == _MOST_WARNINGS
                text = f"{self._verb} a bad record. {error}" + ". Later ones are only counted, in stats()" * last
                warn(text)

    def _is_new(self, origin: Origin) -> bool:
        with self._lock:
            if new := origin not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(origin)
            return new
