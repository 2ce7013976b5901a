"""The checks that watch what a source reads, or make one of its records fail."""

import contextlib
import functools
import math
import pickle
import warnings
from typing import Any

import numpy as np

from jax_loader._base.columns import Columns, Indices, Wanted, to_records
from jax_loader._base.errors import RecordError, StateMismatchError
from jax_loader._loader.loader import Loader
from jax_loader._nodes.group import Group
from jax_loader._nodes.leaves.leaf import Leaf
from jax_loader._nodes.pack.indexed import IndexedPack
from jax_loader._nodes.pad import Grouped
from jax_loader._nodes.sample import Sample
from jax_loader._nodes.shuffle import Shuffle
from jax_loader._nodes.subset import Subset
from jax_loader._nodes.window.node import Window
from jax_loader._plan.buckets.node import bucketing_of
from jax_loader._plan.graph import has_substitutes, inputs, walk
from jax_loader._plan.node import Node
from jax_loader._plan.probe import fields_of
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._source import Source
from jax_loader._state.state import LoaderState
from jax_loader.testing._comparison import Batch, copied, digests, joined, require, require_equal, without_buckets

_PROBES = 24


def check_indices(source: Source) -> None:
    """Each reader must give the records that it is asked for, in that order."""
    for leaf in map(Leaf.as_opened, _leaves(source._node)):
        if leaf.length() < 2:
            continue
        indices = np.unique(np.linspace(0, leaf.length() - 1, _PROBES, dtype=np.int64))
        indices = np.random.default_rng(0).permutation([*indices, indices[0]])
        with Runtime(1) as runtime, contextlib.suppress(RecordError):

            def read(own: Indices, leaf: Leaf = leaf) -> list[Any]:
                columns = leaf.fetch(Scope(runtime), own, None)
                for name, column in columns.items():
                    given = len(column)
                    require(given == len(own), f"{leaf.label()} gave {given} of {name!r} for {len(own)} indices")
                return [digests(record)["digest"] for record in to_records(columns, len(own))]

            together, alone = read(indices), [read(indices[at : at + 1])[0] for at in range(len(indices))]
            problem = f"G5 complete: {leaf.label()} ignores the indices that it is asked for"
            asked = indices.tolist()
            require(together == alone, f"{problem}, or is not pure (G1): {asked} gave other records one by one")
            varied = len(set(alone)) > 1 or not leaf.traits.calls_user_code
            require(varied, f"{problem}: all of {sorted(set(asked))} gave the same record")


class _Watched:
    """A copy of a source that notes each record it reads, and fails on the one that is `bad`."""

    def __init__(self, source: Source, bad: tuple[int, int] | None = None) -> None:
        self.source, self.bad = pickle.loads(pickle.dumps(source)), bad
        self.reads: list[tuple[int, int]] = []  # The leaf's number, and the record's.
        for number, leaf in enumerate(_leaves(self.source._node)):
            vars(leaf)["fetch"] = functools.partial(self._fetch, number, leaf)

    def _fetch(self, number: int, leaf: Leaf, scope: Scope, indices: Indices, wanted: Wanted) -> Columns:
        self.reads += (asked := [(number, index) for index in indices.tolist()])
        if self.bad and self.bad in asked:
            origin = leaf.origin(scope, self.bad[1])
            raise RecordError(origin[0] if isinstance(origin, list) else origin, "check_source made it fail")
        return type(leaf).fetch(leaf, scope, indices, wanted)

    def compiled(self, size: int, **options: Any) -> Loader:
        return self.source.compiled(size, max_bad_share=1, **options)


def _leaves(node: Node) -> list[Leaf]:
    return list(dict.fromkeys(step for step in walk(node) if isinstance(step, Leaf)))


def check_read_counts(source: Source, size: int, steps: int, seed: int) -> None:
    if not has_substitutes(source._node):  # A stream that plans from the data reads as far as the data makes it.
        return
    watched, most = _Watched(source), _most_reads(source._node, size, scattered=False)
    with watched.compiled(size, prefetch=0) as loader:
        state = loader.seek(loader.init(seed), step=steps)
        require(not watched.reads, f"G4 instant: seek read {len(watched.reads):,} records")
        for _ in range(steps):
            _, after = loader.step(state)
            count = len(watched.reads)
            require(count <= most, f"G4 instant: {state} read {count:,} records for {size} rows")
            state, watched.reads = after, []


def _most_reads(node: Node, rows: int, *, scattered: bool) -> int:
    """A bound on the records that `rows` rows of this node need."""
    if isinstance(node, Grouped):
        window = min(node.window, node.length())
        rows += window * (rows if scattered else math.ceil(rows / window) + 2)
    if isinstance(node, IndexedPack):
        rows *= sum(node.packing.widths)
    if isinstance(node, Window):
        rows *= node.rows_read()
    scattered |= isinstance(node, Shuffle | Subset | Window | Sample | Group)
    return sum(_most_reads(inner, rows, scattered=scattered) for inner in inputs(node)) or rows


def check_bad_records(source: Source, size: int, steps: int, seed: int) -> None:
    watched = _Watched(source)
    with watched.compiled(size, prefetch=0) as loader:
        states = [loader.init(seed)]
        states += [state for _, state in loader.iterate(states[0], steps - 1)]
    if not watched.reads:
        return
    bad = list(dict.fromkeys(watched.reads))[-1]  # Met late, so that a step which reads ahead would meet it early.
    with _Watched(source, bad).compiled(size) as loader:
        failures = [_fails(loader, state) for state in states]
    for state, failed in zip(states, failures, strict=True):
        with _Watched(source, bad).compiled(size, prefetch=0) as fresh:
            alike = _fails(fresh, state) == failed
            require(alike, f"G1 pure: a bad record fails {state} in one loader and not in another")
    if has_substitutes(source._node) and "valid" not in fields_of(source._node):
        masked = [not batch["valid"].all() for batch in _tolerating(source, bad, "mask", size, states[0], steps)]
        require(masked == failures, f"G1 pure: a bad record is in the steps {masked}, and fails the steps {failures}")
        for policy in ("mask", "replace") if all(leaf.length() > 1 for leaf in _leaves(source._node)) else ("mask",):
            _tolerating(source, bad, policy, size, states[0], steps)
            if bucketing_of(source._node):  # The order of buckets follows the batch size.
                continue
            found, expected = (
                joined(_tolerating(without_buckets(source), bad, policy, rows, states[0], size * steps // rows))
                for rows in (size * steps, size)
            )
            require_equal(found, expected, f"G2 elastic: another batch size with on_error={policy!r}")


def _fails(loader: Loader, state: LoaderState) -> bool:
    try:
        loader.step(state)
    except (RecordError, StateMismatchError):  # A bad document has no length, so its window may end before the state.
        return True
    return False


def _tolerating(
    source: Source, bad: tuple[int, int], policy: str, size: int, state: LoaderState, steps: int
) -> list[Batch]:
    with _Watched(source, bad).compiled(size, on_error=policy, prefetch=0) as loader, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Masked|Replaced) a bad record")
        try:
            return [copied(batch) for batch, _ in loader.iterate(state, steps)]
        except RecordError as error:
            raise AssertionError(f"on_error={policy!r} let a bad record stop the run: {error}") from error
