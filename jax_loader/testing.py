"""The conformance suite, for proving that a source of your own keeps the loader's guarantees."""

from __future__ import annotations

import contextlib
import pickle
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_loader._base.columns import Record, kind_of
from jax_loader._base.errors import FieldError, RecordError, StateMismatchError
from jax_loader._loader.loader import Loader
from jax_loader._plan.batches import POLICIES, NothingLeft
from jax_loader._source import Source
from jax_loader._state.identity import digest
from jax_loader._state.state import LoaderState

__all__ = ["check_source"]

_Batch = dict[str, np.ndarray]
_LONGEST_EPOCH_LISTED = 50_000


def check_source(
    source: Source, *, transform: Callable[..., Any] | None = None, batch_size: int = 4, steps: int = 6, seed: int = 0
) -> None:
    """Runs `source` through the guarantees under every `last_batch` policy that it allows.

    The state of each step goes through real Orbax into a new loader, and the rest of the run must be bit-identical.
    Without a `transform`, fields that cannot become arrays are compared by their digests.

    Args:
        source: The source to check. It must pickle.
        transform: A DALI transform to check along with it.
        batch_size: Other sizes are compared with this one.
        steps: Steps in each run. Where the length is known, the runs straddle the end of the first epoch.
        seed: The loader's seed.

    Raises:
        AssertionError: Names the guarantee, the step and the field.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "from_iterable.* has one live iterator")  # Going back is the point here.
        try:
            _check(source, transform, batch_size, steps, seed)
        except (FieldError, RecordError):
            if transform is not None:
                raise
            _check(source.map(_digests), None, batch_size, steps, seed)


def _digests(record: Record) -> Record:
    parts: list[Any] = []
    for name, value in sorted(record.items()):
        dense = isinstance(value, np.ndarray) and kind_of(value) == "number"
        parts += [name, value.shape, value.tobytes()] if dense else [name, value]
    return {"digest": np.uint32(digest(*parts))}


def _check(source: Source, transform: Any, size: int, steps: int, seed: int) -> None:
    node, runs = source._node, {}
    for policy in ("fill",) if node.endless else POLICIES:
        with contextlib.suppress(NothingLeft):  # "drop" rightly refuses an epoch that is smaller than a batch.
            runs[policy] = _Run(source, transform, size, policy, steps, seed)
    stored = _through_orbax({policy: run.states for policy, run in runs.items()})
    for policy, run in runs.items():
        run.check_resuming(stored[policy])
    runs["fill"].check_elastic()
    if "pad" in runs:
        runs["pad"].check_complete()


class _Run:
    def __init__(self, source: Source, transform: Any, size: int, policy: Any, steps: int, seed: int) -> None:
        self.source, self.transform, self.size, self.policy = source, transform, size, policy
        with self.compiled() as loader:
            first = loader.init(seed)
            self.states = [loader.seek(first, step=max(0, (loader.steps_per_epoch or 0) - steps // 2 - 1))]
            held = []
            self.batches: list[_Batch] = []
            for batch, state in loader.iterate(self.states[0], steps):
                held.append(batch)
                self.batches.append(_copied(batch))
                self.states.append(state)
            for at in reversed(range(steps)):
                batch, state = loader.step(self.states[at])
                self.expect("G1 pure: stepping the same state again", at, _copied(batch), state)
                self.expect("G8 owned: a batch held during later steps", at, _copied(held[at]), state)
            for start, stop in ((first, self.states[-1]), (self.states[-1], self.states[1])):
                moved = loader.seek(start, step=stop.step)
                _require(moved == stop, f"G4 instant: seek gave {moved}, and stepping {stop}, with {policy!r}")
            length = source._node.length()
            _require(
                all(length is None or state.offset < length for state in self.states),
                "G6 unambiguous: an offset is past its epoch",
            )

    def compiled(self, size: int | None = None, **options: Any) -> Loader:
        return self.source.compiled(size or self.size, transform=self.transform, last_batch=self.policy, **options)

    def expect(self, guarantee: str, at: int, batch: _Batch, state: LoaderState) -> None:
        where = f"{guarantee}, at {self.states[at]} with {self.policy!r},"
        _require_equal(batch, self.batches[at], where)
        _require(state == self.states[at + 1], f"{where} gave another next state")

    def check_resuming(self, stored: Sequence[Any]) -> None:
        with self.compiled() as original:
            pickled = pickle.dumps(original)
        for start, tree in enumerate(stored[:-1]):
            with pickle.loads(pickled) as loader:
                state = loader.restore(tree)
                _require(
                    state == self.states[start], f"G3 plain state: {self.states[start]} came back from Orbax as {state}"
                )
                for at, (batch, after) in enumerate(loader.iterate(state, len(self.batches) - start), start):
                    self.expect("G3 plain state: a new loader, restored through Orbax", at, _copied(batch), after)

    def check_elastic(self) -> None:
        expected = _joined(self.batches)
        rows = self.size * len(self.batches)
        devices = jax.local_devices()[:2] if jax.process_count() == 1 else jax.local_devices()[:1]
        spread = jax.sharding.NamedSharding(
            jax.sharding.Mesh(np.array(devices), ("data",)), jax.sharding.PartitionSpec("data")
        )
        for size, options in (
            (1, {"threads": 1, "prefetch": 0}),
            (2 * self.size + 2, {"threads": 3, "prefetch": 3, "sharding": spread}),
        ):
            with self.compiled(size, **options) as loader:
                found = _joined(
                    [_copied(batch) for batch, _ in loader.iterate(loader.restore(self.states[0]), -(-rows // size))]
                )
            _require_equal(
                {name: column[:rows] for name, column in found.items()}, expected, f"G2 elastic: batch size {size}"
            )
        with self.source.map(dict).compiled(self.size, transform=self.transform) as other:
            try:
                other.step(self.states[0])
            except StateMismatchError:
                return
        raise AssertionError("G7 checked: a loader of another graph took the state")

    def check_complete(self) -> None:
        node = self.source._node
        if not node.indexed or (length := len(self.source)) > _LONGEST_EPOCH_LISTED:
            return
        with self.source.compiled(length + 1, last_batch="pad") as loader:
            *origins, padding = loader.origins(loader.init(self.states[0].seed))
        _require(padding is None and None not in origins, f"G5 complete: an epoch does not have {length} rows")
        _require(len(set(map(repr, origins))) == length, "G5 complete: an epoch repeats a record")


def _through_orbax(states: dict[str, list[LoaderState]]) -> dict[str, list[Any]]:
    import orbax.checkpoint as ocp

    leaves = jax.tree.leaves(states)
    _require(
        all(isinstance(leaf, np.ndarray) and leaf.dtype == np.uint32 for leaf in leaves),
        "G3 plain state: a leaf is not uint32",
    )
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder) / "states", states)
        checkpointer.wait_until_finished()
        return checkpointer.restore(Path(folder) / "states", jax.tree.map(np.zeros_like, states))


def _copied(batch: dict[str, jax.Array]) -> _Batch:
    return {name: np.array(array) for name, array in batch.items()}


def _joined(batches: Sequence[_Batch]) -> _Batch:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def _require_equal(found: _Batch, expected: _Batch, where: str) -> None:
    _require(found.keys() == expected.keys(), f"{where} gave the fields {list(found)}, not {list(expected)}")
    for name, array in expected.items():
        same = (found[name].shape, found[name].dtype, found[name].tobytes()) == (
            array.shape,
            array.dtype,
            array.tobytes(),
        )
        _require(
            same, f"{where} changed the field {name!r}. Look for global random numbers, counters or files that change"
        )


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)
