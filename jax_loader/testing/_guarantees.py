"""`check_source`, and its checks of G1 to G8 on good records."""

import contextlib
import math
import pickle
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_loader._base.errors import FieldError, RecordError, StateMismatchError
from jax_loader._loader.loader import Loader
from jax_loader._plan.batches import POLICIES, NothingLeft
from jax_loader._plan.buckets.node import bucketing_of
from jax_loader._source import Source
from jax_loader._state.state import LoaderState
from jax_loader.testing._comparison import Batch, copied, digests, joined, require, require_equal, without_buckets
from jax_loader.testing._reads import check_bad_records, check_indices, check_read_counts

_LONGEST_EPOCH_LISTED = 50_000


def check_source(
    source: Source,
    *,
    transform: Callable[..., Any] | Mapping[Any, Any] | None = None,
    batch_size: int | Mapping[Any, int] = 4,
    steps: int = 6,
    seed: int = 0,
) -> None:
    """Runs `source` through the guarantees under every `last_batch` policy that it allows.

    The state of each step goes through real Orbax into a new loader, and the rest of the run must be bit-identical.
    Without a `transform`, fields that cannot become arrays are compared by their digests. Readers must give the records
    that they are asked for, a step must read little more than its own rows, and a record that is made to fail must
    affect only the batches that hold it.

    Args:
        source: The source to check. It must pickle.
        transform: A DALI transform to check along with it.
        batch_size: Other sizes are compared with this one. After `bucket`, it and `transform` may be dicts by bucket.
        steps: Steps in each run. Where the length is known, the runs straddle the end of the first epoch.
        seed: The loader's seed.

    Raises:
        AssertionError: Names the guarantee, the step and the field.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "from_iterable.* has one live iterator")  # Going back is the point here.
        check_indices(source)
        try:
            _check(source, transform, batch_size, steps, seed)
        except (FieldError, RecordError):
            if transform is not None:
                raise
            _check(source.map(digests), None, batch_size, steps, seed)


def _check(source: Source, transform: Any, size: Any, steps: int, seed: int) -> None:
    node, runs = source._node, {}
    for policy in ("fill",) if node.endless else POLICIES:
        with contextlib.suppress(NothingLeft):  # "drop" rightly refuses an epoch that is smaller than a batch.
            runs[policy] = _Run(source, transform, size, policy, steps, seed)
    stored = _through_orbax({policy: run.states for policy, run in runs.items()})
    for policy, run in runs.items():
        run.check_resuming(stored[policy])
    if bucketing_of(node):
        runs["fill"].check_elastic_buckets()
    else:
        elastic = without_buckets(source)
        (runs["fill"] if elastic is source else _Run(elastic, transform, size, "fill", steps, seed)).check_elastic()
    runs["fill"].check_other_graph()
    if "pad" in runs:
        runs["pad"].check_complete()
    plain, size = source if transform is None else source.map(digests), max(runs["fill"].sizes)
    check_read_counts(plain, size, steps, seed)
    check_bad_records(plain, size, steps, seed)


class _Run:
    def __init__(self, source: Source, transform: Any, size: Any, policy: Any, steps: int, seed: int) -> None:
        self.source, self.transform, self.size, self.policy = source, transform, size, policy
        self.sizes = list(size.values()) if isinstance(size, Mapping) else [size]
        with self.compiled() as loader:
            first = loader.init(seed)
            self.states = [loader.seek(first, step=max(0, (loader.steps_per_epoch or 0) - steps // 2 - 1))]
            held = []
            self.batches: list[Batch] = []
            for batch, state in loader.iterate(self.states[0], steps):
                held.append(batch)
                self.batches.append(copied(batch))
                self.states.append(state)
            for at in reversed(range(steps)):
                batch, state = loader.step(self.states[at])
                self.expect("G1 pure: stepping the same state again", at, copied(batch), state)
                self.expect("G8 owned: a batch held during later steps", at, copied(held[at]), state)
            for start, stop in ((first, self.states[-1]), (self.states[-1], self.states[1])):
                moved = loader.seek(start, step=stop.step)
                require(moved == stop, f"G4 instant: seek gave {moved}, and stepping {stop}, with {policy!r}")
            length = source._node.length()
            inside = all(length is None or state.offset < length for state in self.states)
            require(inside, "G6 unambiguous: an offset is past its epoch")

    def compiled(self, size: int | None = None, **options: Any) -> Loader:
        return self.source.compiled(
            size or self.size, transform=self.transform, last_batch=self.policy, deterministic=False, **options
        )

    def expect(self, guarantee: str, at: int, batch: Batch, state: LoaderState) -> None:
        where = f"{guarantee}, at {self.states[at]} with {self.policy!r},"
        require_equal(batch, self.batches[at], where)
        require(state == self.states[at + 1], f"{where} gave another next state")

    def check_resuming(self, stored: Sequence[Any]) -> None:
        with self.compiled() as original:
            pickled = pickle.dumps(original)
        for start, tree in enumerate(stored[:-1]):
            with pickle.loads(pickled) as loader:
                state = loader.restore(tree)
                saved = self.states[start]
                require(state == saved, f"G3 plain state: {saved} came back from Orbax as {state}")
                for at, (batch, after) in enumerate(loader.iterate(state, len(self.batches) - start), start):
                    self.expect("G3 plain state: a new loader, restored through Orbax", at, copied(batch), after)

    def check_elastic(self) -> None:
        expected = joined(self.batches)
        rows = self.size * len(self.batches)
        for size, options in (
            (1, {"threads": 1, "prefetch": 0}),
            (2 * self.size + 2, {"threads": 3, "prefetch": 3, "sharding": _spread(2)}),
        ):
            with self.compiled(size, **options) as loader:
                batches = loader.iterate(loader.restore(self.states[0]), -(-rows // size))
                found = joined([copied(batch) for batch, _ in batches])
            found = {name: column[:rows] for name, column in found.items()}
            require_equal(found, expected, f"G2 elastic: batch size {size}")

    def check_elastic_buckets(self) -> None:
        """Batch sizes decide the order of the buckets, so only the rows of one bucket compare across sizes."""
        with self.compiled(threads=3, prefetch=3, sharding=_spread(math.gcd(2, *self.sizes))) as loader:
            for at, (batch, state) in enumerate(loader.iterate(self.states[0], len(self.batches))):
                self.expect("G2 elastic: other threads and devices", at, copied(batch), state)
            bucket, rows = self._bucket(loader, self.states[0]), len(loader.origins(self.states[0]))
        with self.compiled(1, threads=1, prefetch=0) as loader:
            state, found = loader.restore(self.states[0]), list[Batch]()
            while len(found) < rows:
                if self._bucket(loader, state) == bucket:
                    found.append(copied(loader.step(state)[0]))
                state = loader.seek(state, step=state.step + 1)
        if not self.source._node.buckets:  # Padding may follow a batch's longest row.
            require_equal(joined(found), self.batches[0], "G2 elastic: batch size 1")

    def _bucket(self, loader: Loader, state: LoaderState) -> int | None:
        compiled = loader._compiled
        return compiled.batching.plan(compiled.runtime, compiled.place_of(state)[0]).bucket

    def check_other_graph(self) -> None:
        with without_buckets(self.source).map(dict).compiled(self.size, transform=self.transform) as other:
            try:
                other.step(self.states[0])
            except StateMismatchError:
                return
        raise AssertionError("G7 checked: a loader of another graph took the state")

    def check_complete(self) -> None:
        node = self.source._node
        if not (node.indexed or bucketing_of(node)) or (length := len(self.source)) > _LONGEST_EPOCH_LISTED:
            return
        with self.source.compiled(length + 1, last_batch="pad") as loader:
            first = loader.init(self.states[0].seed)
            states = (loader.seek(first, step=step) for step in range(loader.steps_per_epoch or 0))
            origins = [origin for state in states for origin in loader.origins(state) if origin is not None]
        require(len(origins) == length, f"G5 complete: an epoch does not have {length} rows")
        repeats = node.facts().repeats
        require(repeats or len(set(map(repr, origins))) == length, "G5 complete: an epoch repeats a record")


def _spread(most: int) -> jax.sharding.NamedSharding:
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()[: most if jax.process_count() == 1 else 1]), ("data",))
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))


def _through_orbax(states: dict[str, list[LoaderState]]) -> dict[str, list[Any]]:
    import orbax.checkpoint as ocp

    leaves = jax.tree.leaves(states)
    plain = all(isinstance(leaf, np.ndarray) and leaf.dtype == np.uint32 for leaf in leaves)
    require(plain, "G3 plain state: a leaf is not uint32")
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder) / "states", states)
        checkpointer.wait_until_finished()
        return checkpointer.restore(Path(folder) / "states", jax.tree.map(np.zeros_like, states))
